"""Small views leave a ResNet's last stage a map of one pixel, where most of a kernel meets only padding."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn import functional as F

from bench.training.layers import replaced_forward


@contextmanager
def without_idle_taps(model: nn.Module) -> Iterator[None]:
    """A convolution that gives one pixel becomes a product with the taps that meet its input."""
    plain = (layer for layer in model.modules() if type(layer) is nn.Conv2d and _is_plain(layer))
    with replaced_forward(plain, _forward):
        yield


def _is_plain(layer: nn.Conv2d) -> bool:
    is_padded = layer.padding_mode == "zeros" and layer.padding == (1, 1)
    return is_padded and layer.kernel_size == (3, 3) and layer.dilation == (1, 1) and layer.groups == 1


def _forward(layer: nn.Conv2d, maps: Tensor) -> Tensor:
    height, width = maps.shape[-2:]
    if maps.ndim != 4 or height > min(2, layer.stride[0]) or width > min(2, layer.stride[1]):
        return nn.Conv2d.forward(layer, maps)
    taps = layer.weight[:, :, 1 : 1 + height, 1 : 1 + width]
    outputs = F.linear(maps.movedim(1, -1).flatten(1), taps.movedim(1, -1).flatten(1), layer.bias)
    return outputs.view(len(maps), 1, 1, -1).movedim(-1, 1)  # channels last
