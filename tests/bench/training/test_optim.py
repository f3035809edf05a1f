import pytest
import torch
from torch import nn

from bench.training.optim import LARS
from bench.training.plateau import Plateau


def lars_steps(rates, weight_decay):
    layer = nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[3.0, 4]]), "bias": torch.tensor([1.0])})
    optimiser = LARS(layer, 1, weight_decay)
    for rate in rates:
        optimiser.param_groups[0]["lr"] = rate
        layer.weight.grad, layer.bias.grad = torch.tensor([[0.0, 2]]), torch.tensor([0.5])
        optimiser.step()
    return [*layer.weight[0].tolist(), layer.bias.item()]


def test_lars_oracle():
    assert lars_steps([1], 0)[1] == pytest.approx(3.995, abs=1e-5)
    assert lars_steps([1, 1], 0)[1] == pytest.approx(3.985504, abs=1e-5)


def test_lars_keeps_the_rate_inside_its_momentum():
    assert lars_steps([1, 0], 0)[1] == pytest.approx(4 - 1.9 * 0.005, abs=1e-6)


def test_lars_decays_and_adapts_weights_but_not_biases():
    # g = (0, 2) + (3, 4) is scaled to a length of 0.001 * 5.
    assert lars_steps([1], 1) == pytest.approx([3 - 0.005 / 5**0.5, 4 - 0.01 / 5**0.5, 0.5], abs=1e-6)


def test_plateau_agrees_with_torch_also_when_restored_at_each_step():
    optimiser, ours = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0), Plateau(3, patience=2)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, patience=2)
    for epoch in torch.rand(15, 3):
        for loss in epoch:
            state, ours = ours.state_dict(), Plateau(3, patience=2)
            ours.load_state_dict(state)
            ours.observe(loss)
        theirs.step(epoch.mean())
        assert ours.factor == pytest.approx(optimiser.param_groups[0]["lr"])
    assert ours.factor < 0.1
