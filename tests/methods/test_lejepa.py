import pytest
import torch
from torch import nn

import toys


def losses_of(projections, **settings):
    """(views, tiles, D), as if the network gave them."""
    model = toys.build("lejepa", views=len(projections), **settings)
    model.backbone = model.head = nn.Identity()
    return {name: loss.item() for name, loss in model.losses(list(projections), toys.batch()).items()}


def test_sigreg_of_collapsed_and_of_gaussian_projections():
    collapsed = losses_of(torch.zeros(4, 64, 16))
    assert collapsed == pytest.approx({"invariance": 0, "sigreg": 0.02 * 25.731}, abs=1e-5)
    assert losses_of(torch.randn(4, 512, 16), sigreg_weight=0.5)["sigreg"] == pytest.approx(0.5, abs=0.1)


def test_invariance_is_the_mean_squared_gap_from_the_mean_view():
    views = torch.tensor([0.0, 1, 5])[:, None, None].expand(3, 4, 2)
    assert losses_of(views, sigreg_weight=0.05)["invariance"] == pytest.approx(0.95 * (4 + 1 + 9) / 3)
