"""For methods whose batch is divided among processes or into micro-batches.

Outside such a run, each of these leaves its tensor as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch import distributed as dist

_is_alone = False


def processes() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _is_alone else 1


@contextmanager
def alone() -> Iterator[None]:
    """As if there were no other process, for a pass that only counts."""
    global _is_alone
    _is_alone = True
    try:
        yield
    finally:
        _is_alone = False


def rank() -> int:
    return dist.get_rank() if processes() > 1 else 0


def local_batch(rows: Tensor) -> Tensor:
    """This process's rows of the whole batch."""
    return rows.chunk(processes())[rank()]


def whole_batch(rows: Tensor) -> Tensor:
    """The rows of all processes, in the batch's order. Gradients flow back to each."""
    if processes() == 1:
        return rows
    from lightly.utils.dist import gather

    return torch.cat(gather(rows.contiguous()))


def mean_over_processes(values: Tensor) -> Tensor:
    """Without gradients."""
    if processes() == 1:
        return values.detach()
    total = values.detach().clone()
    dist.all_reduce(total)
    return total / processes()


class Collector(nn.Module):
    """Carries rows from `losses`, which may see a micro-batch, to `after_step`, which needs all."""

    def __init__(self) -> None:
        super().__init__()
        self.micro_batches: list[list[Tensor]] = []

    # `torch.compiler.disable` would import the compiler now, which takes seconds.
    @torch._disable_dynamo  # type: ignore[attr-defined]
    def add(self, *rows: Tensor) -> None:
        self.micro_batches.append([tensor.detach() for tensor in rows])

    def take(self) -> list[Tensor]:
        """For each tensor that was added, the rows of the whole batch."""
        micro_batches, self.micro_batches = self.micro_batches, []
        return [whole_batch(torch.cat(alike)) for alike in zip(*micro_batches, strict=True)]


def differing_state(model: nn.Module, device: torch.device) -> list[str]:
    """The names of the tensors that are not the same in all processes."""
    state = model.state_dict()
    sums = torch.stack([tensor.to(device).sum(dtype=torch.float64) for tensor in state.values()])
    theirs = whole_batch(sums[None])
    differs = (theirs != theirs[0]).any(dim=0).tolist()
    return [name for name, found in zip(state, differs, strict=True) if found]
