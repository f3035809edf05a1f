"""What a pretraining costs in arithmetic, which is the same on any machine."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench.interfaces.method import Batch, Method
from bench.training.loop import stage_steps


def training_flops(method: Method, batch: Batch) -> int:
    """Of the products and convolutions in all its losses and their gradients, scaled up from `batch`."""
    total = 0
    for stage, steps in stage_steps(method.stages, method.setup.steps):
        method.start_stage(stage)
        with torch.no_grad():
            views = method.train().views(batch)
        # The counter does not know the CPU's flash attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            torch.stack(list(method(batch, views).values())).sum().backward()
        total += counter.get_total_flops() * len(steps)
    return total * method.setup.batch_size // len(batch.tiles)
