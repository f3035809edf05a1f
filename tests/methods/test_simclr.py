import pytest
import torch
from torch import nn

import toys


@pytest.mark.parametrize(("temperature", "expected"), [(0.1, 1.416537), (0.5, 1.285786)])
def test_loss_oracle(temperature, expected):
    simclr = toys.build("simclr", temperature=temperature)
    simclr.backbone = simclr.head = nn.Identity()
    views = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[0.6, 0.8], [-0.6, 0.8]])
    assert simclr.losses(views, None)["contrast"].item() == pytest.approx(expected, abs=1e-5)


def test_views_stay_between_zero_and_one_and_differ():
    first, second = toys.build("simclr").views(toys.batch())
    assert 0 <= first.min() <= first.max() <= 1 + 1e-6
    assert not any(map(torch.equal, first, second))


def test_rate_for_small_batches():
    optimiser = toys.build("simclr", facts={"batch_size": 128}).optimiser()
    assert optimiser.defaults["lr"] == pytest.approx(0.849, abs=1e-3)


@pytest.mark.parametrize(("shift", "fails"), [(0, False), (1, True)])
def test_a_loss_no_better_than_guessing_is_noted(shift, fails):
    simclr = toys.build("simclr", facts={"batch_size": 4})
    simclr.backbone = simclr.head = nn.Identity()
    simclr.losses((torch.eye(4), torch.eye(4).roll(shift, dims=0)), None)
    assert any("guessing" in note for note in simclr.notes()) == fails


def test_guessing_is_the_loss_of_views_that_all_look_alike():
    simclr = toys.build("simclr", facts={"batch_size": 4})
    simclr.backbone = simclr.head = nn.Identity()
    assert simclr.losses(torch.ones(2, 4, 3), None)["contrast"].item() == pytest.approx(simclr.chance)
