import numpy as np
import pytest
import torch
import torchvision

import toys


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
