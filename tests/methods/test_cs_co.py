import pytest
import torch
from torch import nn

import toys
from bench.methods.cs_co import CONTRASTIVE, CROSS_STAIN, augment, cross_stain_error
from bench.training.recipe import TwoViewRecipe


class Says(nn.Module):
    def __init__(self, *answers):
        super().__init__()
        self.answers = [torch.tensor(answer) for answer in answers]

    def forward(self, _):
        return self.answers.pop(0)


def test_loss_oracle():
    model = toys.build("cs-co")
    model.start_stage(CONTRASTIVE)
    stains = torch.tensor([[0.2, 0.4, 0.6, 0.8], [0.9, 0.7, 0.5, 0.3]]).view(1, 2, 2, 2)
    model.encoders.eval()
    # The first network reads haematoxylin and predicts eosin.
    model.decoders = nn.ModuleList([Says([[[[1, 0.5], [0.5, 0]]]]), Says([[[[0.5, 0.5], [0.5, 0.5]]]])])
    model.projector = Says([[4.0, 3], [1, 0]], [[1.0, 0], [0, 5]])
    model.predictor = Says([[3.0, 4], [1, 0]], [[0.0, 2], [1, 1]])
    losses = {name: loss.item() for name, loss in model.losses([stains, stains], None).items()}
    assert losses == pytest.approx({"cross-stain": 10 * 0.085, "contrast": 1.046447}, abs=1e-5)
    assert sum(losses.values()) == pytest.approx(1.896447, abs=1e-5)
    assert cross_stain_error(stains, stains) == 0


def test_each_network_reads_one_stain():
    encoders, stains = toys.build("cs-co").encoders.eval(), torch.rand(2, 2, 32, 32)
    other = torch.cat([stains[:, :1], torch.rand(2, 1, 32, 32)], dim=1)
    same = (encoders(stains) == encoders(other)).all(dim=0).chunk(2)
    assert (same[0].all(), same[1].all()) == (True, False)


def test_what_trains_in_each_stage():
    model = toys.build("cs-co")
    for stage, expected in [(CROSS_STAIN, {"decoders"}), (CONTRASTIVE, {"projector", "predictor"})]:
        model.zero_grad()
        model.start_stage(stage)
        sum(model(toys.batch()).values()).backward()
        reached = {name.split(".")[0] for name, value in model.named_parameters() if value.grad is not None}
        assert reached == {"encoders", *expected}


def test_a_tile_keeps_its_perturbation(monkeypatch):
    monkeypatch.setattr("bench.methods.cs_co.augment", lambda stains, recipe: stains)
    model, batch = toys.build("cs-co"), toys.batch()
    model.start_stage(CONTRASTIVE)
    plain, perturbed = model.views(batch)
    assert not torch.equal(plain, perturbed)
    assert torch.equal(perturbed, model.views(batch)[1])
    assert torch.equal(plain, model.encoder().preprocess(batch.tiles))


def test_both_stains_share_a_view_s_transform():
    views = augment(torch.rand(32, 1, 16, 16).repeat(1, 2, 1, 1), TwoViewRecipe())
    assert torch.allclose(views[:, 0], views[:, 1], atol=1e-6)


def test_blank_tiles_are_counted():
    model, batch = toys.build("cs-co"), toys.batch()
    batch.tiles[:3] = 255
    assert all(loss.isfinite() for loss in model(batch).values())
    assert model.notes()[0].startswith("3 tiles")
