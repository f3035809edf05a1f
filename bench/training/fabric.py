"""Lightning Fabric, set up for this process."""

from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins import MixedPrecision, Precision
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from lightning_fabric.strategies.ddp import DDPStrategy

from bench.training.hardware import Hardware


class _Autocast(MixedPrecision):
    def convert_input(self, data: Any) -> Any:
        """Fabric would round the views to 16 bits, and with them the targets of a reconstruction."""
        return data


def fabric_for(hardware: Hardware, processes: int = 1, local_rank: int = 0) -> Fabric:
    """With several `processes`, it joins those that NODE_RANK, MASTER_ADDR and MASTER_PORT describe.

    They have been started already, so to Fabric each is a node with one device.
    """
    precision = Precision()
    if hardware.precision != "fp32":
        precision = _Autocast("bf16-mixed" if hardware.precision == "bf16" else "16-mixed", hardware.device)
    # Named, or Fabric would take a surrounding SLURM or MPI job for a request to run in several processes.
    plugins: list[Any] = [precision, LightningEnvironment()]
    if processes == 1:
        return Fabric(accelerator=hardware.device, devices=1, plugins=plugins)
    # Copying the first process's buffers to the others would cost a whole bank in each step, and hide a
    # method that fails to keep them alike.
    strategy = DDPStrategy(broadcast_buffers=False)
    # A scheduler may show each process its own GPU alone.
    devices = [local_rank % torch.cuda.device_count()] if hardware.device == "cuda" else 1
    fabric = Fabric(
        accelerator=hardware.device, devices=devices, num_nodes=processes, strategy=strategy, plugins=plugins
    )
    fabric.launch()
    return fabric
