import pytest
import torch
from lightly.loss import NTXentLoss
from torch import nn

import toys
from bench.methods.simclr import nt_xent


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


def test_the_loss_agrees_with_lightly():
    first, second = torch.randn(2, 9, 5)
    torch.testing.assert_close(nt_xent(first, second, 0.3), 2 * NTXentLoss(0.3)(first, second))


def test_guessing_is_the_loss_of_views_that_all_look_alike():
    simclr = toys.build("simclr", facts={"batch_size": 4})
    simclr.backbone = simclr.head = nn.Identity()
    assert simclr.losses(torch.ones(2, 4, 3), None)["contrast"].item() == pytest.approx(simclr.chance())
