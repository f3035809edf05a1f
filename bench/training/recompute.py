"""Activation checkpointing: a block keeps only its input, and runs again for its gradients."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.training.layers import blocks_of, replaced_forward


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """The losses and gradients stay those of the whole batch."""
    with replaced_forward(blocks_of(model), _forward):
        yield


def _forward(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    own = type(block).forward
    if not torch.is_grad_enabled():
        return own(block, *inputs, **options)

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), _spare_buffers(block)

    return checkpoint(own, block, *inputs, use_reentrant=False, context_fn=contexts, **options)


@contextmanager
def _spare_buffers(block: nn.Module) -> Iterator[None]:
    """So that BatchNorm's statistics move once."""
    kept = [(layer, *named) for layer in block.modules() for named in layer.named_buffers(recurse=False)]
    for layer, name, buffer in kept:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in kept:
            setattr(layer, name, buffer)
