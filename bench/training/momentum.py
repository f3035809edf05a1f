"""Moving averages of a network, in runs of any length."""

from copy import deepcopy
from typing import TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)
LONGEST_MEMORY = 0.05


def frozen_copy(network: M) -> M:
    return deepcopy(network).requires_grad_(False)


def momentum_for(momentum: float, steps: int, memory: float = LONGEST_MEMORY) -> float:
    """Lowers it until the average's memory, 1/(1 - momentum) steps, is at most that fraction of the run.

    At 0.999, a run of a thousand steps would end with a copy that is still a third random.
    """
    return min(momentum, 1 - 1 / max(memory * steps, 2))


def momentum_note(wanted: float, used: float) -> list[str]:
    return [f"momentum {wanted:g} is lowered to {used:g} for a run this short"] if used < wanted else []
