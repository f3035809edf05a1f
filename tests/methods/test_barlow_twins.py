import numpy as np
import pytest
import torch
from torch import nn

import toys


def loss_of(first, second):
    model = toys.build("barlow-twins")
    model.backbone = model.head = nn.Identity()
    return model.losses([first, second], toys.batch())["correlation"].item()


def test_two_outputs_that_say_the_same():
    both = torch.tensor([[1.0, 1], [-1, -1]])
    assert loss_of(both, both) == pytest.approx(0.0100, abs=5e-5)


def test_the_loss_is_of_the_views_cross_correlation():
    first, second = 3 + 2 * torch.randn(2, 32, 5)
    correlation = np.corrcoef(first.T, second.T)[:5, 5:]
    diagonal = np.diag(correlation)
    wanted = ((1 - diagonal) ** 2).sum() + 0.005 * ((correlation**2).sum() - (diagonal**2).sum())
    assert loss_of(first, second) == pytest.approx(wanted, rel=1e-5)


def test_under_lars_biases_have_a_rate_of_their_own():
    groups = toys.build("barlow-twins", facts={"batch_size": 512}).optimiser().param_groups
    rates = {(weight.ndim == 1, round(group["lr"], 6)) for group in groups for weight in group["params"]}
    assert rates == {(False, 0.4), (True, 0.0096)}
