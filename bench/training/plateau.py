"""A learning rate that drops when the training loss stalls."""

import torch
from torch import Tensor, nn


class Plateau(nn.Module):
    """`factor` falls tenfold whenever more than `patience` epochs in a row bring no lower mean loss.

    Unlike torch's scheduler it is part of the state dict, and it reads the device once in an epoch.
    """

    total: Tensor

    def __init__(self, steps_per_epoch: int, patience: int) -> None:
        super().__init__()
        self.steps_per_epoch, self.patience = steps_per_epoch, patience
        self.register_buffer("total", torch.tensor(0.0))
        self.steps, self.stalled, self.best, self.factor = 0.0, 0.0, torch.finfo().max, 1.0

    def observe(self, loss: Tensor) -> None:
        self.total += loss
        self.steps += 1
        if self.steps % self.steps_per_epoch:
            return
        total = self.total.item()
        self.total.zero_()
        self.stalled, self.best = (
            (0, total) if total < self.best * (1 - 1e-4) else (self.stalled + 1, self.best)
        )
        if self.stalled > self.patience:
            self.stalled, self.factor = 0, self.factor / 10

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.steps, self.stalled, self.best, self.factor], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.steps, self.stalled, self.best, self.factor = state.tolist()
