"""Tensors that have a shape, a type and a device but no values, so that a GPU's step can run without one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.training.hardware import DTYPES, Hardware

M = TypeVar("M", bound=nn.Module)


class _RealOnHost(TorchDispatchMode):
    """Draws that are made on the host keep their values, which colour jitter and RandAugment read."""

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_fake = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs)))
        if is_fake or getattr(kwargs.get("device"), "type", "") == "cuda":
            return func(*args, **kwargs)
        with unset_fake_temporarily():
            return func(*args, **kwargs)


class _FusedAttention(TorchFunctionMode):
    """Without a GPU to ask, torch takes the plain attention, which holds far more than a GPU's."""

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention and len(args) == 3 and args[0].is_cuda:
            inputs = [part.to(args[2].dtype) for part in args]
            return torch.ops.aten._scaled_dot_product_efficient_attention(*inputs, None, True)[0]
        return func(*args, **kwargs or {})


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Within it, whatever is put on a GPU is fake. The random generator is left as it was."""
    on_host = _RealOnHost()  # type: ignore[no-untyped-call]
    with (
        torch.random.fork_rng(devices=[]),
        FakeTensorMode(allow_non_fake_inputs=True),
        on_host,
        _FusedAttention(),
    ):
        yield


def fake_like(tensor: Tensor, device: str) -> Tensor:
    """Call it within `fake_tensors`."""
    mode = torch._guards.detect_fake_mode()
    assert mode
    with unset_fake_temporarily():
        shape = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(mode, shape, torch.device(device, 0) if device == "cuda" else torch.device(device))


def fake_copy(module: M, device: str) -> M:
    """Call it within `fake_tensors`."""
    fakes: dict[int, object] = {}
    for layer in module.modules():
        for weight in layer.parameters(recurse=False):
            fakes[id(weight)] = nn.Parameter(fake_like(weight, device), weight.requires_grad)
        for tensor in (*layer.buffers(recurse=False), *vars(layer).values()):
            if isinstance(tensor, Tensor):
                fakes[id(tensor)] = fake_like(tensor, device)
    return deepcopy(module, fakes)


@contextmanager
def fake_autocast(hardware: Hardware) -> Iterator[None]:
    """`torch.autocast` turns itself off where it finds no GPU."""
    device = hardware.device
    with torch.autocast(device, enabled=False):  # which restores both switches
        if hardware.precision != "fp32":
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, DTYPES[hardware.precision])
        yield
