"""fp32 matrix products by oneDNN. torch sends them to MKL, which leaves AVX-512 unused on AMD's chips."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
IS_QUICKER = HAS_BOTH and torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without gradients."""
    is_plain = type(input) is Tensor and input.is_cpu and input.dtype == weight.dtype == torch.float32
    if not (IS_QUICKER and is_plain and input.ndim > 1 and weight.ndim == 2 and input.numel()):
        return F.linear(input, weight, bias)
    if not weight.T.is_contiguous():
        weight = weight.contiguous()  # any other layout would get oneDNN's slow reference kernel
    if bias is not None:
        bias = bias.contiguous()  # its strides would be ignored
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return outputs


class QuickLinearLayers(TorchFunctionMode):
    """For a network that runs without gradients."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is F.linear and not (torch.is_autocast_enabled("cpu") or torch.is_grad_enabled()):
            func = linear
        return func(*args, **kwargs or {})
