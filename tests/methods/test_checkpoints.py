"""Files in the official layouts, whose tensor names are spelt out here and not taken from our modules."""

import json
from argparse import Namespace
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import bench
import toys
from bench.engine.plan import make_plan
from bench.registry import METHODS
from bench.steps.pretrain import Initialise
from bench.suites.suite import load_suite
from bench.transforms.stain import estimate_stains, stain_images, standardise_brightness

IMAGENET = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
H_AND_E = torchvision.transforms.Normalize(
    (0.6790435, 0.5052883, 0.66902906), (0.19158737, 0.2039779, 0.15648715)
)
TILES = toys.batch(2, side=224).tiles


def under(prefix, network):
    return {prefix + name: tensor for name, tensor in network.state_dict().items()}


def features(name, saved, tiles=TILES, **options):
    torch.save(saved, "file.pth", **options)
    method, suite = METHODS.get(name), load_suite(toys.SUITE)[1]
    config = method.Config(checkpoint="file.pth")
    return toys.context().get(Initialise(method, config, suite.architecture, 0)).encoder()(tiles)


def same(ours, theirs):
    assert_close(ours, theirs, atol=1e-4 * theirs.abs().max().item(), rtol=0)


def toy_vit():
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
    return timm.models.VisionTransformer(**sizes, num_classes=0).eval()


def mae_file(vit):
    extras = {
        name: torch.ones(1) for name in ("mask_token", "decoder_pos_embed", "decoder_blocks.0.norm1.bias")
    }
    return {"model": vit.state_dict() | extras, "optimizer": {}, "epoch": 79, "args": Namespace(lr=1e-3)}


@pytest.mark.slow
def test_mae_at_full_size_in_a_small_suite():
    vit = timm.create_model("vit_base_patch16_224", num_classes=0).eval()
    same(features("mae", mae_file(vit)), vit(IMAGENET(TILES / 255)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcmae", "gcmae-released"])
def test_gcmae(name):
    vit, tiles = toy_vit(), toys.batch().tiles
    saved = mae_file(vit)
    saved["model"] |= {"lemniscate.memory": torch.ones(9, 16), "lemniscate.params": torch.ones(4)}
    same(features(name, saved, tiles), vit(H_AND_E(tiles / 255)))
    with pytest.raises(bench.BenchError, match="unknown lemniscate"):  # its statistics are others
        features("mae", saved, tiles)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moco-v1", "moco-v2"])
def test_moco(name):
    query, key = (torchvision.models.resnet50(num_classes=128).eval() for _ in range(2))
    if name == "moco-v2":
        query.fc = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), query.fc)
    state = under("module._orig_mod.encoder_q.", query) | under("module.encoder_k.", key)
    state |= {"module.queue": torch.ones(128, 8), "module.queue_ptr": torch.zeros(1)}
    saved = {"epoch": 200, "arch": "resnet50", "state_dict": state, "optimizer": {}}
    query.fc = nn.Identity()
    ours = features(name, saved, _use_new_zipfile_serialization=name == "moco-v2")
    same(ours, query(IMAGENET(TILES / 255)))


def test_transpath():
    layers = ["embeddings.patch_embeddings", "embeddings.hybrid_model.root.gn", "encoder.encoder_norm"]
    plain = ["embeddings.hybrid_model.root.conv"]
    for stage, unit in [(1, 1), (2, 1), (3, 1), (3, 2)]:
        at = f"embeddings.hybrid_model.body.block{stage}.unit{unit}."
        plain += [at + name for name in ["conv1", "conv2", "conv3"] + ["downsample"] * (unit == 1)]
        layers += [at + name for name in ["gn1", "gn2", "gn3"] + ["gn_proj"] * (unit == 1)]
    block = [
        "attention_norm",
        "ffn_norm",
        "ffn.fc1",
        "ffn.fc2",
        "attn.query",
        "attn.key",
        "attn.value",
        "attn.out",
    ]
    layers += [f"encoder.layer.0.{name}" for name in block]
    plain += [f"encoder.layer.0.attn.ta_layer.fc.{number}" for number in (0, 2)]
    names = [f"{name}.weight" for name in layers + plain] + [f"{name}.bias" for name in layers]
    names += ["embeddings.cls_token", "embeddings.position_embeddings"]

    made, other = (toys.build("transpath", seed=seed).encoder().eval() for seed in (7, 8))
    saved = {f"module.online_encoder.net.transformer.{n}": made.network.state_dict()[n] for n in names}
    saved |= under("module.target_encoder.net.transformer.", other.network)
    for unused in (
        "online_encoder.net.head",
        "online_encoder.projector.net.0",
        "online_predictor.net.0",
        "net.head",
    ):
        saved[f"module.{unused}.weight"] = torch.ones(1)
    same(features("transpath", saved), made(TILES))


@pytest.mark.slow
def test_cs_co_with_resnet_18():
    saved, networks = {"he_decoder.H2E_decoder.up1.conv.double_conv.0.weight": torch.ones(1)}, []
    for name in ("H2E", "E2H"):
        network = torchvision.models.resnet18().eval()
        network.conv1, network.fc = nn.Conv2d(1, 64, 7, 2, 3, bias=False), nn.Identity()
        saved |= under(f"online_he_encoder.{name}_encoder.backbone.", network)
        networks.append(network)
    levels = standardise_brightness(TILES)
    haematoxylin, eosin = stain_images(levels, estimate_stains(levels).vectors).chunk(2, dim=1)
    same(features("cs-co", saved), torch.cat([networks[0](haematoxylin), networks[1](eosin)], dim=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("blocks.0.attn.qkv.bias"), r"lacks blocks\.0\.attn\.qkv\.bias\. "),
        (
            lambda state: state.update({"blocks.1.norm1.bias": torch.ones(16)}),
            r"unknown blocks\.1\.norm1\.bias",
        ),
        (
            lambda state: state.update({"norm.bias": torch.ones(3)}),
            r"shape in norm\.bias \(\[3\], not \[16\]",
        ),
        (lambda state: state["norm.bias"].fill_(torch.nan), r"not finite in norm\.bias"),
        (lambda state: [state.update({f"other.{n}": state.pop(n)}) for n in list(state)], "lacks cls_token"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(change, message, monkeypatch):
    monkeypatch.setattr(METHODS.get("mae"), "checkpoint_sizes", ())
    saved = mae_file(toy_vit())
    change(saved["model"])
    with pytest.raises(bench.BenchError, match=message):
        features("mae", saved)


def test_a_checkpoint_of_another_width_needs_its_heads():
    torch.save(mae_file(toy_vit()), "file.pth")
    settings = {"mae.checkpoint": "file.pth", "vit.width": 16}
    with pytest.raises(bench.BenchError):
        make_plan("mae", "transfer", "demo", None, None, settings, 0)
    assert (
        make_plan("mae", "transfer", "demo", None, None, settings | {"vit.heads": 2}, 0).suite.vit.heads == 2
    )


class Foreign:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_foreign_object_is_refused_by_name_and_not_run():
    with pytest.raises(bench.BenchError, match=r"holds the object \S*(getattr|pathlib)"):
        features("mae", mae_file(toy_vit()) | {"extra": Foreign()})
    assert not Path("ran").exists()


def test_a_run_skips_pretraining_follows_the_content_and_records_no_path(tmp_path):
    records = []
    for _ in range(2):
        torch.save(mae_file(toy_vit()), tmp_path / "mine.pth")
        results = toys.run("mae", settings={"method.checkpoint": str(tmp_path / "mine.pth")})
        records.append(toys.record_of(results, "mae"))
    first, second = records
    assert (first.source, first.cost.steps, first.outside_data) == (None, 0, "a checkpoint")
    assert first.variant["checkpoint"].startswith("mine.pth@")
    assert first.provenance.weights != second.provenance.weights
    assert first.identity != second.identity
    assert str(tmp_path) not in json.dumps(first.to_json())


@pytest.mark.parametrize(
    ("content", "message"), [(None, "no such file"), (b"<html>", "damaged or is no checkpoint")]
)
def test_a_missing_or_damaged_file(content, message):
    if content:
        Path("file.pth").write_bytes(content)
    with pytest.raises((bench.BenchError, bench.RunFailed), match=message):
        toys.run("mae", settings={"method.checkpoint": "file.pth"})
