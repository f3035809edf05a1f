import pytest
import torch
from torch import nn
from torch.testing import assert_close

from bench.evaluation import products
from bench.evaluation.products import QuickLinearLayers, linear


@pytest.fixture(autouse=True)
def on_any_chip(monkeypatch):
    monkeypatch.setattr(products, "IS_QUICKER", products.HAS_BOTH)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("outputs", [1, 7])
def test_any_layout_gives_the_product(dtype, outputs):
    wide, square = torch.randn(3, 5, 40, dtype=dtype), torch.randn(40, 40, dtype=dtype)
    bias = torch.randn(2 * outputs, dtype=dtype)[::2]
    for inputs in (wide[..., :20], wide[0, :, ::2], wide.mT[:, :, :4].repeat(1, 1, 5), wide[0, 0, :20]):
        for weight in (square[:outputs, :20], square[:20, :outputs].T, square[:20, :outputs].contiguous().T):
            wanted = inputs.double() @ weight.double().T + bias
            assert_close(linear(inputs, weight, bias), wanted.to(dtype))


def test_a_layer_keeps_its_gradients_and_its_precision():
    layer, inputs = nn.Linear(8, 4), torch.randn(2, 8)
    with QuickLinearLayers():
        assert layer(inputs).requires_grad
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            assert layer(inputs).dtype == torch.bfloat16
