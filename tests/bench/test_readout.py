"""The suite's readout, against the tokens and maps that leave each network's own layers."""

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import bench
import toys
from bench.backbones import resnet, vit
from bench.evaluation.features import extract_features, folded
from bench.interfaces.settings import Architecture, Readout, VitSize
from bench.readout import read_out, readout_notes
from bench.registry import METHODS
from bench.steps.pretrain import Initialise
from bench.suites.suite import load_suite
from bench.training.layers import depth_below_head, set_drop_path
from bench.transforms.preprocess import IMAGENET, Preprocess

JOINED = Readout(vit="cls+mean", resnet_stages=3)
PLAIN = load_suite(toys.SUITE)[1].architecture
SIZES = PLAIN.model_copy(update={"readout": JOINED})
TILES = toys.batch().tiles
PREPROCESS = Preprocess(32, *IMAGENET)
TINY = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2, "num_classes": 0}
ON_BACKBONES = [name for name in toys.LOCAL if name != "colour-histogram"]


def built(name, sizes):
    model = toys.build(name)
    return type(model)(model.config, model.setup.model_copy(update=dict(sizes)))


@torch.no_grad()
def wanted(encoder, stages=("layer2", "layer3", "layer4"), first_patch=1):
    """From what the layers put out as the encoder runs."""
    seen = []
    for key, layer in encoder.named_modules():
        if key.endswith((*stages, "network.norm", "encoder_norm")):
            layer.register_forward_hook(lambda _, inputs, output: seen.append(output))
    encoder.eval()(TILES)
    if seen[0].ndim == 4:
        return torch.cat([maps.mean(dim=(2, 3)) for maps in seen], dim=1)
    return torch.cat([seen[0][:, 0], seen[0][:, first_patch:].mean(dim=1)], dim=1)


@pytest.mark.parametrize("name", ON_BACKBONES)
def test_every_method_is_read_as_its_floor(name):
    model = built(name, SIZES)
    found = extract_features(read_out(model.encoder(), model.setup), TILES.numpy(), "cpu", None)
    np.testing.assert_allclose(found, wanted(model.encoder()), atol=1e-5)
    assert readout_notes(model.encoder(), model.setup) == []


@pytest.mark.parametrize("name", ["vit-random", "resnet-random"])
def test_the_default_is_the_encoder_itself(name):
    encoder = built(name, PLAIN).encoder()
    assert read_out(encoder, PLAIN) is encoder


def test_cs_co_s_default_is_what_it_trains_on():
    encoder = built("cs-co", PLAIN).encoder().eval()
    maps = encoder.network.maps(encoder.preprocess(TILES))
    assert torch.equal(encoder(TILES), torch.cat([part.mean(dim=(2, 3)) for part in maps], dim=1))


@pytest.mark.parametrize("stages", [2, 4])
def test_any_number_of_stages(stages):
    encoder = bench.Encoder(resnet(PLAIN), PREPROCESS)
    sizes = PLAIN.model_copy(update={"readout": Readout(resnet_stages=stages)})
    layers = ("layer1", "layer2", "layer3", "layer4")[-stages:]
    assert_close(read_out(encoder, sizes)(TILES), wanted(encoder, layers))


def test_an_adapter_s_vit_is_read_without_its_registers():
    encoder = bench.Encoder(timm.create_model("vit_tiny_patch16_224", reg_tokens=2, **TINY), PREPROCESS)
    assert_close(read_out(encoder, SIZES)(TILES), wanted(encoder, first_patch=3))


def with_layer(network, name):
    setattr(network, name, nn.Linear(network.num_features, network.num_features))
    return bench.Encoder(network, PREPROCESS)


class Doubled(bench.Encoder):
    def forward(self, tiles):
        return 2 * super().forward(tiles)


OWN_OUTPUT = {
    "a projection": (lambda: with_layer(vit(SIZES), "head"), True),
    "a ResNet's projection": (lambda: with_layer(resnet(SIZES), "fc"), True),
    "mean pooling": (lambda: bench.Encoder(vit(SIZES, global_pool="avg"), PREPROCESS), True),
    "a wrapper": (lambda: bench.Encoder(nn.Sequential(vit(SIZES), nn.Tanh()), PREPROCESS), True),
    "another forward": (lambda: Doubled(vit(SIZES), PREPROCESS), True),
    "its author's wish": (lambda: bench.Encoder(vit(SIZES), PREPROCESS, own_output=True), True),
    "an attention pool": (
        lambda: bench.Encoder(timm.models.VisionTransformer(global_pool="map", **TINY), PREPROCESS),
        False,
    ),
    "another ResNet": (
        lambda: bench.Encoder(timm.create_model("test_resnet", num_classes=0), PREPROCESS),
        False,
    ),
}


@pytest.mark.parametrize("case", OWN_OUTPUT)
def test_other_outputs_are_kept_and_noted_where_the_floor_differs(case):
    build, is_noted = OWN_OUTPUT[case]
    encoder = build()
    assert read_out(encoder, SIZES) is encoder
    assert len(readout_notes(encoder, SIZES)) == is_noted
    assert readout_notes(encoder, PLAIN) == []


@pytest.mark.parametrize("backbone", [vit, resnet])
def test_fine_tuning_and_folding_still_find_the_layers(backbone):
    plain = bench.Encoder(backbone(SIZES), PREPROCESS)
    extended = read_out(plain, SIZES)
    assert list(depth_below_head(extended).values()) == list(depth_below_head(plain).values())
    assert set_drop_path(extended, 0.1)
    assert len(folded(extended).state_dict()) == len(folded(plain).state_dict())


def test_a_checkpoint_of_another_size_keeps_the_suite_s_readout(monkeypatch):
    method, wider = METHODS.get("mae"), VitSize(patch=8, width=24, depth=1, heads=2)
    sizes = Architecture(tile_size=32, vit=wider, decoder=PLAIN.decoder)
    monkeypatch.setattr(method, "checkpoint_sizes", (sizes,))
    torch.save({"model": vit(sizes).state_dict()}, "file.pth")
    weights = toys.context().get(Initialise(method, method.Config(checkpoint="file.pth"), SIZES, 0))
    assert_close(weights.encoder()(TILES), wanted(weights.load().encoder()))
    assert weights.encoder()(TILES).shape == (8, 48)


def test_the_fp16_protocol_runs_on_it_and_the_record_names_it(monkeypatch):
    toys.keep_floors(monkeypatch)
    results = toys.run("vit-random", protocol="fp16", settings={"readout.vit": "cls+mean"})
    assert all(record.rounding.cosine > 0.999 for record in results)
    assert {record.provenance.config["suite"]["readout"]["vit"] for record in results} == {"cls+mean"}
