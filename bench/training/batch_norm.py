"""BatchNorm over the whole batch when processes share it.

torch's SyncBatchNorm refuses the CPU, and on a GPU it waits for the device in every layer.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from bench.training.sharing import mean_over_processes, processes, whole_batch


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in model.modules())


def share_batch_norm(model: nn.Module) -> None:
    """Subclasses of torch's layers compute something of their own, and stay as they are."""
    for layer in model.modules():
        if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            vars(layer)["forward"] = MethodType(_forward, layer)  # its class may pick an optimiser's group


def _forward(layer: _BatchNorm, inputs: Tensor) -> Tensor:
    if not layer.training:
        return _BatchNorm.forward(layer, inputs)
    local = torch.var_mean(inputs.detach().float(), dim=_all_but_channels(inputs), correction=0)
    variances, means = whole_batch(torch.stack(local)[None]).unbind(dim=1)  # (processes, C) each
    mean, variance = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
    if layer.running_mean is not None:
        assert layer.running_var is not None and layer.num_batches_tracked is not None
        count = processes() * inputs.numel() // layer.num_features
        layer.num_batches_tracked += 1
        momentum = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
        layer.running_mean.lerp_(mean, momentum)
        layer.running_var.lerp_(variance * count / (count - 1), momentum)
    outputs: Tensor = _Normalise.apply(inputs, layer.weight, layer.bias, mean, variance, layer.eps)
    return outputs


class _Normalise(torch.autograd.Function):
    """Its gradient knows that the mean and the variance came from the inputs of all processes."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, mean, (variance + eps).rsqrt())
        return F.batch_norm(inputs, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, mean, scale = ctx.saved_tensors
        shape, others = (-1, *[1] * (inputs.ndim - 2)), _all_but_channels(inputs)
        standard = (inputs - mean.view(shape)).mul_(scale.view(shape))
        sums = torch.stack([(gradient * standard).sum(others), gradient.sum(others, dtype=standard.dtype)])
        along, offset = mean_over_processes(sums) * (len(mean) / inputs.numel())
        scale = scale if weight is None else scale * weight
        inward = (gradient - offset.view(shape)).addcmul_(standard, along.view(shape), value=-1)
        affine = [
            total if needed else None for total, needed in zip(sums, ctx.needs_input_grad[1:3], strict=True)
        ]
        return inward.mul_(scale.view(shape)).to(inputs.dtype), *affine, None, None, None


def _all_but_channels(inputs: Tensor) -> list[int]:
    return [0, *range(2, inputs.ndim)]
