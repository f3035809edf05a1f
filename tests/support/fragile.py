"""GCMAE with a checkpoint after every step. A file named `signal` makes its last process get that, once."""

import os
import sys
from pathlib import Path

import bench
from bench.methods.gcmae import GCMAE
from bench.training import loop, sharing


@bench.register("fragile")
class Fragile(GCMAE):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        if "pytest" not in sys.modules:
            loop.SECONDS_BETWEEN_CHECKPOINTS, loop.STEPS_BETWEEN_LOGS = 0, 1

    def after_step(self, progress):
        super().after_step(progress)
        if (
            progress > 0.5
            and sharing.rank() == sharing.processes() - 1
            and (order := Path("signal")).exists()
        ):
            number = int(order.read_text())
            order.unlink()
            os.kill(os.getpid(), number)
