"""Narrow stand-ins with random weights, described as the real models are, against their libraries."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked
from torch import nn
from torchvision import transforms
from torchvision.transforms import InterpolationMode

import bench
import toys
from bench.interfaces.settings import Readout
from bench.methods.known_models import KNOWN
from bench.registry import METHODS
from bench.steps.pretrain import Initialise
from bench.suites.suite import load_suite

PICTURES = [toys.picture(n, n % 2, side=24).resize((150, 150)) for n in range(3)]
TILES = torch.from_numpy(np.stack(PICTURES)).permute(0, 3, 1, 2)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
NARROW = {"depth": 1, "embed_dim": 48}
SCALED = {"img_size": 224, "init_values": 1e-5}
GATED = SCALED | {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
KAIKO = "kaiko_ai_towards_large_pathology_fms"


def inputs(statistics, mode, resize=224, size=224):
    steps = [transforms.Resize(resize, InterpolationMode(mode)), transforms.CenterCrop(size)]
    steps += [transforms.ToTensor(), transforms.Normalize(*statistics)]
    return torch.stack([transforms.Compose(steps)(picture) for picture in PICTURES])


@torch.no_grad()
def shaken(network):
    """As initialised, layer scale and small weights would hide the attention."""
    for parameter in network.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return network.eval()


@torch.no_grad()
def assert_gives(name, wanted, **settings):
    found = toys.build(name, folder=Path("model"), **settings).encoder().eval()(TILES)
    assert found.shape == wanted.shape
    assert (found - wanted).norm() < 0.02 * (wanted - wanted.mean(dim=0)).norm()


def in_timm(architecture, arguments=None, written=NARROW, top=None, **pretrained_cfg):
    """Its config.json has timm's defaults for the architecture, as an upload has."""
    network = shaken(timm.create_model(architecture, num_classes=0, **(arguments or {}) | written))
    Path("model").mkdir(exist_ok=True)
    about = {"architecture": architecture, "num_classes": 0, "model_args": written, **(top or {})}
    about["pretrained_cfg"] = timm.get_pretrained_cfg(architecture).to_dict() | pretrained_cfg
    Path("model/config.json").write_text(json.dumps(about))
    save_file(network.state_dict(), "model/model.safetensors")
    return network


def joined(tokens, first_patch):
    return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(dim=1)], dim=1)


UNI2 = GATED | {"num_heads": 24, "mlp_ratio": 5.33334, "no_embed_class": True, "reg_tokens": 8}
BY_CLS_TOKEN = {
    "MahmoodLab/UNI": ("vit_large_patch16_224", SCALED, IMAGENET, "bilinear"),
    "MahmoodLab/UNI2-h": ("vit_giant_patch14_224", UNI2, IMAGENET, "bilinear"),
    "bioptimus/H-optimus-0": ("vit_giant_patch14_reg4_dinov2", SCALED, OPTIMUS, "bicubic"),
    "prov-gigapath/prov-gigapath": (
        "vit_giant_patch14_dinov2",
        SCALED | {"patch_size": 16, "mlp_ratio": 5.33334},
        IMAGENET,
        "bicubic",
        256,
    ),
    f"1aurent/vit_large_patch14_reg4_224.{KAIKO}": (
        "vit_large_patch14_reg4_dinov2",
        {"dynamic_img_size": True},
        HALF,
        "bilinear",
    ),
    "1aurent/vit_small_patch16_224.transpath_mocov3": (
        "vit_small_patch16_224",
        {"num_heads": 12},
        IMAGENET,
        "bicubic",
    ),
}
for patch in (8, 16):
    small, base = f"vit_small_patch{patch}_224", f"vit_base_patch{patch}_224"
    BY_CLS_TOKEN[f"1aurent/{small}.lunit_dino"] = small, {}, LUNIT, "bicubic"
    BY_CLS_TOKEN[f"1aurent/{small}.{KAIKO}"] = small, {}, HALF, "bilinear"
    BY_CLS_TOKEN[f"1aurent/{base}.{KAIKO}"] = base, {}, HALF, "bilinear"


@pytest.mark.parametrize("name", BY_CLS_TOKEN)
def test_a_timm_vit_gives_its_authors_class_token(name):
    architecture, arguments, *transform = BY_CLS_TOKEN[name]
    assert_gives(f"hf:{name}", in_timm(architecture, arguments)(inputs(*transform)))


@pytest.mark.parametrize(("name", "registers"), [("paige-ai/Virchow", 0), ("PAIGE-AI/virchow2", 4)])
def test_virchow_joins_the_class_token_and_the_mean_patch(name, registers):
    arguments = GATED | {"mlp_ratio": 5.3375, "reg_tokens": registers}
    network = in_timm("vit_huge_patch14_224", arguments, NARROW | {"global_pool": ""})
    tokens = network(inputs(IMAGENET, "bicubic"))
    assert_gives(f"hf:{name}", joined(tokens, 1 + registers))
    assert_gives(f"hf:{name}", tokens[:, 0], pooling="cls")
    assert_gives(f"hf:{name}", tokens[:, 1 + registers :].mean(dim=1), pooling="mean")


class Stem(nn.Module):
    grid_size = 56, 56

    def __init__(self, **_):
        super().__init__()
        first = nn.Conv2d(3, 12, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(12), nn.ReLU()
        second = nn.Conv2d(12, 24, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(24), nn.ReLU()
        self.proj, self.norm = nn.Sequential(*first, *second, nn.Conv2d(24, 96, 1)), nn.LayerNorm(96)

    def forward(self, images):
        return self.norm(self.proj(images).movedim(1, -1))


def test_ctranspath_has_its_stem():
    architecture = "swin_tiny_patch4_window7_224"
    network = in_timm(architecture, {"embed_layer": Stem}, {"depths": [2, 1], "num_heads": [3, 6]})
    assert_gives(f"hf:1aurent/{architecture}.CTransPath", network(inputs(IMAGENET, "bilinear")))


def in_transformers(kind, **sizes):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14} | sizes
    network = shaken(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)))
    network.save_pretrained("model")
    return network


def with_own_code():
    about = json.loads(Path("model/config.json").read_text())
    about |= {
        "model_type": "dinov2",
        "auto_map": {"AutoModel": "theirs.Model", "AutoConfig": "theirs.Config"},
    }
    Path("model/config.json").write_text(json.dumps(about))
    Path("model/theirs.py").write_text("raise SystemExit('the code of the repository ran')")


@pytest.mark.parametrize("name", ["histai/hibou-b", "histai/hibou-L"])
def test_hibou_loads_without_its_code(name):
    network = in_transformers("dinov2_with_registers", num_register_tokens=4, use_swiglu_ffn=True)
    with_own_code()
    assert_gives(f"hf:{name}", network(inputs(HIBOU, "bicubic")).pooler_output)


def test_midnight_needs_no_processor():
    network = in_transformers("dinov2", image_size=518, use_swiglu_ffn=True)
    assert_gives("hf:kaiko-ai/midnight", joined(network(inputs(HALF, "bilinear")).last_hidden_state, 1))


@pytest.mark.parametrize(
    ("name", "kind", "mode"), [("owkin/phikon", "vit", "bilinear"), ("owkin/phikon-v2", "dinov2", "bicubic")]
)
def test_phikon(name, kind, mode):
    network = in_transformers(kind, patch_size=16, intermediate_size=32)
    transformers.BitImageProcessor().save_pretrained("model")
    assert_gives(f"hf:{name}", network(inputs(IMAGENET, mode)).last_hidden_state[:, 0])


@torch.no_grad()
def assert_read_as(pooling_used, name, wanted, **settings):
    """In a suite that joins the mean patch token."""
    readout = Readout(vit="cls+mean", resnet_stages=3)
    method, sizes = METHODS.get(name), load_suite(toys.SUITE)[1].architecture
    config = method.Config(folder=Path("model"), **settings)
    weights = toys.context().get(Initialise(method, config, sizes.model_copy(update={"readout": readout}), 0))
    found = weights.encoder()(TILES)
    assert found.shape == wanted.shape
    assert (found - wanted).norm() < 0.02 * (wanted - wanted.mean(dim=0)).norm()
    assert (weights.config.model_dump() | weights.outcome.settings)["pooling"] == pooling_used


def test_a_timm_vit_follows_the_suite_s_readout_unless_its_pooling_is_set():
    network = in_timm("vit_giant_patch14_reg4_dinov2", SCALED)
    name, tokens = "hf:bioptimus/H-optimus-0", network.forward_features(inputs(OPTIMUS, "bicubic"))
    assert_read_as("cls+mean", name, joined(tokens, 5))
    assert_read_as("cls", name, tokens[:, 0], pooling="cls")
    assert_read_as("cls", name, tokens[:, 0], pooling="own")


def test_a_transformers_vit_follows_the_suite_s_readout_and_is_not_doubled():
    network = in_transformers("dinov2_with_registers", num_register_tokens=4)
    tokens = network(inputs(HIBOU, "bicubic")).last_hidden_state
    assert_read_as("cls+mean", "hf:histai/hibou-b", joined(tokens, 5))
    assert_read_as("cls", "hf:histai/hibou-b", tokens[:, 0], pooling="cls")
    tokens = network(inputs(HALF, "bilinear")).last_hidden_state
    assert_read_as("cls+mean", "hf:kaiko-ai/midnight", joined(tokens, 5))


@pytest.mark.parametrize(
    ("architecture", "written"),
    [
        ("vit_small_patch16_224", NARROW | {"global_pool": "map"}),
        ("deit_tiny_distilled_patch16_224", NARROW),
        ("pit_ti_224", {"depth": [1, 1, 1]}),
        ("test_resnet", {}),
    ],
)
def test_a_model_whose_output_is_more_than_a_class_token_or_has_none_keeps_it(architecture, written):
    stated = {"input_size": [3, 224, 224], "mean": LUNIT[0], "std": LUNIT[1], "crop_pct": 1.0}
    network = in_timm(architecture, written=written, interpolation="bilinear", **stated)
    assert_read_as("own", "hf:lab/other", network(inputs(LUNIT, "bilinear")))


def test_the_manual_lists_every_known_model():
    page = (Path(__file__).parents[2] / "docs/methods.md").read_text("utf-8")
    assert [model for model in KNOWN.values() if f"`{model.name}` | `{model.repository}`" not in page] == []


OWN = {"input_size": 64, "mean": LUNIT[0], "std": LUNIT[1], "crop": 0.8, "interpolation": "bilinear"}


def test_settings_replace_a_timm_model_s_own():
    network = in_timm("vit_small_patch16_224", {"dynamic_img_size": True})
    wanted = network(inputs(LUNIT, "bilinear", 80, 64))
    assert_gives("hf:lab/vit", wanted, **OWN)
    assert_gives(f"hf:1aurent/vit_small_patch16_224.{KAIKO}", wanted, **OWN)


def test_settings_reach_a_model_of_timm_s_list():
    network = shaken(timm.create_model("test_vit", dynamic_img_size=True))
    Path("model").mkdir()
    save_file(network.state_dict(), "model/model.safetensors")
    tokens = network.forward_features(inputs(LUNIT, "bilinear", 80, 64))
    assert_gives("timm:test_vit", joined(tokens, 1), pooling="cls+mean", **OWN)


def test_settings_stand_in_for_a_missing_processor():
    network = in_transformers("deit", patch_size=16, intermediate_size=32)
    tokens = network(inputs(LUNIT, "bilinear", 80, 64), interpolate_pos_encoding=True).last_hidden_state
    assert_gives("hf:lab/deit", joined(tokens, 2), pooling="cls+mean", **OWN)


def test_an_unknown_model_is_built_at_the_size_that_it_states():
    stated = {"input_size": [3, 224, 224], "mean": OPTIMUS[0], "std": OPTIMUS[1]}
    network = in_timm("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, **stated)
    assert_gives("hf:lab/optimus", network(inputs(OPTIMUS, "bicubic")))


@pytest.mark.parametrize(
    ("name", "top"),
    [("timm/a", {}), ("lab/vit_small_patch16_224.augreg_in21k_ft_in1k", {}), ("lab/a", {"num_classes": 2})],
)
def test_timm_s_preprocessing_holds_for_its_own_weights_and_for_classifiers(name, top):
    network = in_timm("vit_small_patch16_224", top=top, tag="augreg_in21k_ft_in1k")
    assert_gives(f"hf:{name}", network(inputs(HALF, "bicubic", 248)))


def flips_channels():
    in_transformers("dinov2")
    transformers.MobileViTImageProcessor(do_normalize=False).save_pretrained("model")


def has_own_code():
    in_transformers("dinov2")
    transformers.BitImageProcessor().save_pretrained("model")
    with_own_code()


VIT = "vit_small_patch16_224"
UNKNOWABLE = {
    "no statistics": lambda: in_timm(VIT, mean=None, std=None),
    "no size": lambda: in_timm(VIT, input_size=None),
    "timm's defaults on a backbone": lambda: in_timm(VIT, tag="augreg_in21k_ft_in1k"),
    "no pooling": lambda: in_timm(VIT, written=NARROW | {"global_pool": ""}, mean=LUNIT[0]),
    "no processor": lambda: in_transformers("dinov2"),
    "a processor that does more": flips_channels,
    "code of its own": has_own_code,
}


@pytest.mark.parametrize("case", UNKNOWABLE)
def test_what_cannot_be_known_is_not_guessed(case):
    UNKNOWABLE[case]()
    with pytest.raises(bench.BenchError):
        toys.build("hf:lab/new", folder=Path("model"))


@pytest.mark.parametrize("settings", [{"input_size": 100}, {"pooling": "cls"}])
def test_a_setting_that_the_network_cannot_follow_is_refused(settings):
    in_timm(
        VIT, written=NARROW | {"class_token": False, "reg_tokens": 1, "global_pool": "avg"}, mean=LUNIT[0]
    )
    toys.build("hf:lab/new", folder=Path("model"))
    with pytest.raises(bench.BenchError):
        toys.build("hf:lab/new", folder=Path("model"), **settings)


def test_conch_is_refused_before_any_download(monkeypatch):
    monkeypatch.setattr("bench.methods.hub_model.fetch", None)
    with pytest.raises(bench.BenchError):
        toys.build("hf:MahmoodLab/CONCH")
