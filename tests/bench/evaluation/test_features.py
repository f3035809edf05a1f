import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bench
import toys
from bench.backbones import resnet
from bench.evaluation.features import extract_features, folded
from bench.interfaces.settings import Architecture, ResNetSize
from bench.transforms.corruptions import Brightness
from bench.transforms.preprocess import IMAGENET, Preprocess


def test_the_precision_of_training_does_not_reach_the_features(monkeypatch):
    @bench.register("unchanged")
    class Unchanged(bench.Protocol):
        version = 1

        def run(self, study):
            for model, target in study.pairs():
                yield study.record(model, target, study.probe(model, target))
                retested = study.probe(model, target, Brightness(amount=0))
                yield study.record(model, target, retested, {"retested": True})

    toys.keep_floors(monkeypatch)
    target = toys.dataset("redrawn", toys.samples(tested=0))
    rounded = toys.run("vit-random", target=target, protocol=Unchanged, precision="bf16")
    monkeypatch.setenv("BENCH_HOME", "other")
    [exact] = toys.run("vit-random", target=target)
    for record in rounded:
        assert abs(record.metrics["calibration_error"].mean - exact.metrics["calibration_error"].mean) < 1e-6


def tiles(count=70):
    return toys.batch(count).tiles.numpy()


@pytest.mark.parametrize("block", ["basic", "bottleneck"])
def test_folded_batch_norms_give_the_plain_network_s_features_and_leave_it_whole(block):
    network = resnet(Architecture(resnet=ResNetSize(block=block, depths=(1, 1, 1, 1), width=8)))
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]
    for tensor in (
        t for norm in norms for t in (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    ):
        tensor.data.uniform_(0.5, 1.5)
    encoder = bench.Encoder(network, Preprocess(32, *IMAGENET))
    found = extract_features(encoder, tiles(), "cpu", None)
    assert_close(torch.from_numpy(found), encoder.eval()(torch.from_numpy(tiles())), rtol=1e-4, atol=1e-4)
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in folded(encoder).modules()) == 1  # the stem's
    assert norms == [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]


def test_a_batch_norm_that_may_not_follow_its_convolution_is_left():
    class Backwards(nn.Sequential):
        def forward(self, images):
            return self[0](self[1](images))

    twice = nn.Conv2d(3, 3, 1)
    for network in (
        Backwards(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)),
        nn.Sequential(twice, twice, nn.BatchNorm2d(3)),
    ):
        assert folded(network) is network


def test_tiles_that_were_read_ahead_keep_their_order():
    stored, rows = tiles(300), np.random.default_rng(0).permutation(300)
    found = extract_features(lambda_encoder(lambda images: images.flatten(1)), stored, "cpu", None, rows)
    np.testing.assert_allclose(255 * found, stored[rows].reshape(300, -1), atol=1e-3)


def lambda_encoder(function):
    network = type("Network", (nn.Module,), {"forward": lambda self, images: function(images)})
    return bench.Encoder(network(), Preprocess(32, (0, 0, 0), (1, 1, 1)))


@pytest.mark.parametrize(("offset", "rounded"), [(0, True), (100, False)])
def test_bf16_features_give_way_to_fp32_where_they_turn_too_far(offset, rounded, capsys):
    encoder = lambda_encoder(lambda images: (images.flatten(1)[:, :64] + offset) @ torch.eye(64) - offset)
    quick, exact = (extract_features(encoder, tiles(), "cpu", None, precision=p) for p in ("bf16", "fp32"))
    assert (not np.array_equal(quick, exact), "using fp32" not in capsys.readouterr().err) == (rounded,) * 2


def test_every_pass_over_a_store_has_one_precision():
    stored = tiles(72)
    stored[9] = 1  # too faint for bf16 beside the offset
    encoder = lambda_encoder(lambda images: (images.flatten(1)[:, :64] + 2) @ torch.eye(64) - 2)
    rows = np.arange(20, 40)
    whole, part = (extract_features(encoder, stored, "cpu", None, r, precision="bf16") for r in (None, rows))
    np.testing.assert_array_equal(whole[rows], part)


def test_a_batch_that_does_not_fit_goes_through_in_parts():
    def network(images):
        if len(images) > 5:
            raise torch.OutOfMemoryError
        return images.flatten(1)

    found = extract_features(lambda_encoder(network), tiles(), "cpu", None)
    np.testing.assert_allclose(255 * found, tiles().reshape(70, -1), atol=1e-3)


@pytest.mark.parametrize("native", ["bf16", "fp32"])
def test_fast_features_have_their_own_board_and_are_never_emulated(native, monkeypatch):
    toys.keep_floors(monkeypatch)
    monkeypatch.setattr("bench.engine.step.fastest_precision", lambda device: native)
    [quick], [exact] = toys.run("vit-random", settings={"fast_features": True}), toys.run("vit-random")
    assert quick.conditions != exact.conditions
    assert (quick.metrics == exact.metrics) == (native == "fp32")
