from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import toys
from bench.engine.plan import make_plan


def test_colour_histogram_agrees_with_numpy():
    tiles = toys.batch().tiles
    expected = [
        [np.histogram(channel, 16, (0, 256))[0] / 32**2 for channel in tile] for tile in tiles.numpy()
    ]
    assert np.allclose(toys.build("colour-histogram").encoder()(tiles), np.reshape(expected, (8, 48)))


@pytest.mark.parametrize(
    ("floor", "method"), [("vit-random", "gcmae"), ("resnet-random", "simclr"), ("resnet-random", "moco-v2")]
)
def test_a_floor_has_the_weights_that_training_starts_from(floor, method):
    first, second = (toys.build(name).encoder().network.state_dict() for name in (floor, method))
    assert first.keys() == second.keys()
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_the_full_resnet_is_torchvision_s():
    theirs, ours = (
        torchvision.models.resnet50().eval(),
        toys.build("resnet-random", suite=None).backbone.eval(),
    )
    theirs.fc = torch.nn.Identity()
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-2, rtol=1e-3)


def test_the_joint_histogram_agrees_with_numpy():
    tiles = toys.batch(2).tiles
    features = toys.build("colour-histogram", joint_bins=4).encoder()(tiles)
    for ours, tile in zip(features, tiles.flatten(2).numpy(), strict=True):
        joint, _ = np.histogramdd(tile.T, 4, [(0, 256)] * 3)
        counts = np.concatenate(
            [*(np.histogram(channel, 16, (0, 256))[0] for channel in tile), joint.ravel()]
        )
        np.testing.assert_allclose(ours, np.sqrt(counts / 32**2), atol=1e-6)


@pytest.mark.parametrize("stain", ["macenko", "reinhard"])
@pytest.mark.parametrize("floor", ["colour-histogram", "vit-random", "resnet-random"])
def test_a_floor_that_normalises_predicts_as_it_does_on_a_run_s_normalised_tiles(monkeypatch, floor, stain):
    toys.keep_floors(monkeypatch, floor)
    plain, own, run_s = (
        toys.record_of(toys.run(floor, settings=settings), floor)
        for settings in ({}, {"method.stain": stain}, {"stain": stain})
    )
    assert (
        own.floor
        and own.variant == {"stain": stain}
        and own.conditions == plain.conditions != run_s.conditions
    )
    assert own.metrics == run_s.metrics != plain.metrics


def with_stains(*stains):
    Path("variants.toml").write_text(f"extends = '{toys.SUITE}'\nfloor_stains = {list(stains)}")
    return "variants.toml"


def test_a_floor_s_variant_is_the_row_that_its_command_gives_and_shares_the_board(one_floor):
    joined = toys.run(toys.Linear, suite=with_stains("macenko"))
    plain, variant = (record for record in joined if record.floor)
    [asked] = toys.run("colour-histogram", suite="variants.toml", settings={"method.stain": "macenko"})
    assert (plain.variant, variant.variant) == ({}, {"stain": "macenko"})
    assert (variant.identity, variant.provenance.command) == (asked.identity, asked.provenance.command)
    assert variant.metrics == asked.metrics != plain.metrics
    assert variant.conditions == toys.run("colour-histogram", suite=with_stains())[0].conditions


@pytest.mark.parametrize("method", ["simclr", "vit-random", "all"])
def test_small_brings_each_floor_once_in_each_form(method):
    specs = make_plan(method, "transfer", "small", toys.TOY, toys.TOY).methods
    names = ["colour-histogram", "resnet-random", "vit-random"]
    expected = [*names, *(f"{name} (stain=macenko)" for name in names)]
    assert sorted(spec.name for spec in specs if spec.method.floor) == sorted(expected)


def test_no_floor_normalises_tiles_that_are_normalised_already(one_floor):
    suite = with_stains("macenko")
    records = toys.run(toys.Linear, suite=suite, protocol="stain")
    floors = [(record.variant, record.setting["normalisation"]) for record in records if record.floor]
    assert floors == [({}, "none"), ({}, "macenko")]
    plan = make_plan("simclr", "transfer", suite, toys.TOY, toys.TOY, {"stain": "reinhard"})
    assert [spec.name for spec in plan.methods] == ["simclr", "colour-histogram"]
