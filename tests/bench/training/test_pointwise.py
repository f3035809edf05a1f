from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import toys
from bench.training.hardware import Hardware
from bench.training.pointwise import linear_as_convolution


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(6,), (1, 6), (4, 6), (4, 3, 6), (2, 4, 3, 6), (0, 6)])
def test_a_linear_layer_as_a_convolution_is_torch_s(shape, bias):
    layer = torch.nn.Linear(6, 5, bias)
    wide = torch.randn(*shape, 2, requires_grad=True)

    def results():
        outputs = layer(wide[..., 0])  # not contiguous
        return outputs, torch.autograd.grad(outputs.square().sum(), [wide, *layer.parameters()])

    with linear_as_convolution(layer):
        ours = results()
    assert_close(ours, results())
    assert "forward" not in vars(layer)


def test_an_input_of_another_width_is_still_refused():
    layer = torch.nn.Linear(6, 5)
    with linear_as_convolution(layer), pytest.raises(RuntimeError):
        layer(torch.randn(4, 12))


def test_a_layer_whose_class_changes_computes_as_its_new_class():
    class Doubled(torch.nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    layer, inputs = torch.nn.Linear(6, 5), torch.randn(4, 6)
    plain = layer(inputs)
    with linear_as_convolution(layer):
        layer.__class__ = Doubled
        assert_close(layer(inputs), 2 * plain)


@pytest.mark.parametrize("name", ["mae", "gcmae", "simclr", "dino", "lejepa", "transpath"])
def test_a_method_keeps_its_gradients(name):
    def gradients(manner):
        torch.manual_seed(0)
        method = toys.build(name, "small", facts={"batch_size": 8}).train()
        method.start_stage(method.stages[-1])
        with manner(method):
            sum(method(toys.batch(8, 64)).values()).backward()
        return torch.cat([weight.grad.flatten() for weight in method.parameters() if weight.grad is not None])

    ours, plain = gradients(linear_as_convolution), gradients(nullcontext)
    assert (ours - plain).norm() < 1e-3 * plain.norm()


@pytest.mark.parametrize(
    ("chip", "vectors", "precision", "threads", "is_slow"),
    [
        ("AMD EPYC", "AVX512", "fp32", 2, True),
        ("AMD EPYC", "AVX512", "fp32", 1, False),
        ("AMD EPYC", "AVX512", "bf16", 2, False),
        ("AMD EPYC", "AVX2", "fp32", 2, False),
        ("Intel Xeon", "AVX512", "fp32", 2, False),
    ],
)
def test_it_takes_the_compiler_s_place_only_where_mkl_is_slow(
    monkeypatch, chip, vectors, precision, threads, is_slow
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": chip}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    hardware = Hardware("cpu", precision)
    assert hardware.mkl_is_slow == is_slow
    assert hardware.compiles(5000, is_convolutional=False) != is_slow
