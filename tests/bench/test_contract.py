"""Each clause of the contract, broken once."""

import pytest
import torch
from lightly.loss import NTXentLoss
from torch import nn
from torchvision.transforms import v2

import bench
import toys
from toys import Linear


class Unreached(Linear):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.spare = nn.Linear(1, 1)


class LeftOut(Linear):
    def optimiser(self):
        return torch.optim.SGD([self.network[2].weight], 0.1)


class UnsavedQueue(Linear):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.loss = NTXentLoss(memory_bank_size=(64, 3))

    def losses(self, views, batch):
        return {"contrast": self.loss(self.network(views[0]), self.network(views[0]))}


class SharedCrop(Linear):
    def views(self, batch):
        return [v2.RandomResizedCrop(32)(batch.tiles / 255)]


class Neighbourly(Linear):
    def encoder(self):
        return bench.Encoder(
            nn.Sequential(self.network, nn.BatchNorm1d(3, affine=False, track_running_stats=False)),
            self.preprocess,
        )


class NotFinite(Linear):
    def encoder(self):
        return bench.Encoder(nn.Sequential(self.network, nn.Threshold(1e9, torch.nan)), self.preprocess)


class StaleEncoder(Linear):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.copy = nn.Conv2d(3, 3, 32).requires_grad_(False)

    def encoder(self):
        return bench.Encoder(nn.Sequential(self.copy, nn.Flatten()), self.preprocess)


class IgnoresLabels(Linear):
    supervised = True


class ComparesTiles(Linear):
    @bench.per_tile
    def losses(self, views, batch):
        return {"spread": -self.network(views[0]).square().std()}


class JoinsViews(Linear):
    def views(self, batch):
        return [torch.cat(2 * super().views(batch))]

    @bench.gathering
    def losses(self, views, batch):
        return super().losses(views, batch)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (ComparesTiles, "do not add up to the batch's"),
        (JoinsViews, "lacks one row for each tile"),
        (Unreached, r"no gradient reaches spare\.weight"),
        (LeftOut, r"network\.2\.bias, which the optimiser does not hold"),
        (UnsavedQueue, "restored from the state dict goes on differently"),
        (SharedCrop, "share one augmentation"),
        (Neighbourly, "on the rest of its batch"),
        (NotFinite, "features are not finite"),
        (StaleEncoder, "changed no weight of the encoder"),
        (IgnoresLabels, "ignore the labels"),
    ],
)
def test_a_breach_is_named(method, message):
    with pytest.raises(AssertionError, match=message):
        bench.check_method(bench.register("faulty")(method), suite=toys.SUITE)


def test_the_method_that_they_change_passes_and_gets_no_labels():
    method, seen = toys.spy()
    bench.check_method(method, suite=toys.SUITE)
    assert {batch.labels for batch in seen} == {None}
