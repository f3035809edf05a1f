"""Linear layers as 1 x 1 convolutions, which torch sends to oneDNN and not to MKL, with both gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn import functional as F

from bench.training.layers import replaced_forward


@contextmanager
def linear_as_convolution(model: nn.Module) -> Iterator[None]:
    with replaced_forward((layer for layer in model.modules() if type(layer) is nn.Linear), _forward):
        yield


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    if type(layer) is not nn.Linear or not input.numel():  # an adapter may change its class while training
        return type(layer).forward(layer, input)
    column = input.reshape(1, -1, 1, input.shape[-1]).movedim(-1, 1)  # channels last
    outputs = F.conv2d(column, layer.weight[:, :, None, None], layer.bias)
    return outputs.movedim(1, -1).reshape(*input.shape[:-1], -1)
