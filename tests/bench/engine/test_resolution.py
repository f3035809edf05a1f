"""Encoders that the suite did not train get tiles at their own resolution."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F

import bench
import toys
from bench.registry import METHODS
from bench.results.pooling import pool_seeds
from bench.steps.resolution import native_side
from bench.transforms.preprocess import UNCHANGED, Preprocess


def stripes(seed, across):
    """96 px. The class shows in lines of one pixel, which the suite's 32 px blur away."""
    lines = np.tile([[-40], [40]], (48, 96))
    noise = np.asarray(toys.picture(seed, side=12).resize((96, 96), Image.Resampling.BICUBIC)) / 2 + 64
    return Image.fromarray((noise + (lines.T if across else lines)[..., None]).astype(np.uint8))


FINE = toys.dataset(
    "fine",
    [
        bench.Sample(s.origin, partial(stripes, n, n % 2), s.label, s.group, s.split)
        for n, s in enumerate(toys.samples())
    ],
)


@pytest.fixture(autouse=True)
def one_floor(monkeypatch):
    toys.keep_floors(monkeypatch, "vit-random")


class Edges(nn.Module):
    def forward(self, images):
        return torch.stack([images.diff(dim=side).abs().mean(dim=(1, 2, 3)) for side in (2, 3)], dim=1)


class OwnResize(nn.Module):
    def forward(self, tiles):
        return F.interpolate(tiles / 255, 96)


class AsFloat(nn.Module):
    def forward(self, tiles):
        return tiles / 255


def adapter(preprocess, *first, outside_data=None):
    def encoder(self):
        unchanged = nn.Conv2d(3, 3, 1, bias=False)
        nn.init.dirac_(unchanged.weight)
        return bench.Encoder(nn.Sequential(*first, unchanged, Edges()), preprocess)

    body = {"stages": (), "encoder": encoder, "outside_data": outside_data}
    return bench.register("edges")(type("Adapter", (bench.Method,), body))


@pytest.mark.parametrize(
    "method",
    [
        adapter(Preprocess(96, *UNCHANGED)),
        adapter(OwnResize()),
        adapter(nn.Identity(), OwnResize()),
        adapter(AsFloat(), outside_data="slides"),
    ],
    ids=["Preprocess", "its own resizing", "resizing in the network", "outside weights for any size"],
)
def test_an_encoder_for_larger_tiles_sees_their_detail_and_its_row_says_so(method):
    results = toys.run(method, target=FINE)
    record = toys.record_of(results, "edges")
    assert record.metrics["balanced_accuracy"].mean == 1
    assert record.variant == {"tiles": "native"}
    assert record.provenance.config["method"]["native_tile_size"] == 96
    floor = toys.record_of(results, "vit-random")
    assert (floor.variant, floor.conditions, floor.data) == ({}, record.conditions, record.data)
    earlier = record.model_copy(update={"variant": {}})
    assert len(pool_seeds([record, earlier])) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"evaluation": "knn,finetune"},
        {"protocol": "corruption", "settings": {"protocol.kinds": "brightness", "stain": "reinhard"}},
        {"protocol": "fp16"},
    ],
)
def test_every_evaluation_gets_them(options, monkeypatch):
    sides, forward = set(), Preprocess.forward

    def watched(self, tiles):
        if tiles.any():  # blank ones only try the encoder
            sides.add(tiles.shape[-1])
        return forward(self, tiles)

    monkeypatch.setattr(METHODS.get("vit-random"), "floor", False)
    monkeypatch.setattr(Preprocess, "forward", watched)
    toys.run(adapter(Preprocess(128, *UNCHANGED)), target=FINE, **options)
    assert sides == {96}


def test_an_encoder_that_does_not_resize_keeps_the_suite_s_tiles():
    assert toys.record_of(toys.run("colour-histogram", target=FINE), "colour-histogram").variant == {}


def test_a_checkpoint_of_a_larger_size_gets_them(monkeypatch):
    sizes = {"tile_size": 96, "vit": {"patch": 16, "width": 8, "depth": 1, "heads": 2}}
    sizes["decoder"] = {"width": 8, "depth": 1, "heads": 2}
    monkeypatch.setattr(METHODS.get("mae"), "checkpoint_sizes", (bench.Setup(**sizes),))
    vit = timm.models.VisionTransformer(96, 16, embed_dim=8, depth=1, num_heads=2, num_classes=0)
    torch.save(vit.state_dict(), "mae.pth")
    results = toys.run("mae", target=FINE, settings={"method.checkpoint": "mae.pth"})
    assert toys.record_of(results, "mae").provenance.config["method"]["native_tile_size"] == 96


@pytest.fixture
def resnet():
    Path("copy").mkdir()
    save_file(timm.create_model("test_resnet").state_dict(), "copy/model.safetensors")
    return "timm:test_resnet"


def test_the_record_holds_the_values_that_were_used(resnet):
    settings = {"method.folder": "copy", f"{resnet}.std": "0.1,0.2,0.3"}
    record = toys.record_of(toys.run(resnet, target=FINE, settings=settings), resnet)
    used = record.provenance.config["method"]
    assert used | {"folder": None} == {
        "folder": None,
        "prefix": None,
        "input_size": 160,
        "mean": [0.5, 0.5, 0.5],
        "std": [0.1, 0.2, 0.3],
        "crop": 0.95,
        "interpolation": "bilinear",
        "pooling": "own",
        "native_tile_size": 96,
    }
    assert "--set method.std=0.1,0.2,0.3" in record.provenance.command


@pytest.mark.parametrize(("target", "side"), [(FINE, 96), (None, 168)])
def test_an_export_gets_them_too(resnet, target, side):
    bench.export_model(resnet, "out", suite=toys.SUITE, target=target, settings={"method.folder": "copy"})
    assert json.loads(Path("out/config.json").read_text())["gcmae_bench"]["tile_size"] == side


def test_large_images_are_stored_no_larger_than_is_useful():
    manifest = replace(toys.manifest([0, 1]), sizes=np.array([[2048, 1536]] * 2))
    assert [native_side("large", manifest, size, 64) for size in (224, 1024)] == [512, 1024]


def test_it_stops_where_only_the_suite_s_small_tiles_are_left():
    with pytest.raises(bench.BenchError):
        native_side("old", toys.manifest([0, 1]), 224, 64)
    assert native_side("old", toys.manifest([0, 1]), 224, 224) == 224
