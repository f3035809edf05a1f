import pytest
import timm
import torch
import torchvision
from timm.layers import DropPath
from torch import nn

import toys
from bench.backbones import resnet, vit
from bench.interfaces.settings import Architecture
from bench.training.layers import decayed_groups, depth_below_head, set_drop_path


def settings_by_name(network):
    head = nn.Linear(2, 2)
    groups = decayed_groups(network, head, 1.0, 0.75, 0.05)
    found = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    return {name: found[p] for name, p in (*network.named_parameters(), *head.named_parameters("head"))}


def test_a_vit_s_multipliers_match_the_reference():
    with torch.device("meta"):
        found = settings_by_name(vit(Architecture()))
    for name, (multiplier, decay) in found.items():
        first, second = [*name.split("."), ""][:2]
        layer = int(second) + 1 if first == "blocks" else 13 if first in ("norm", "head") else 0
        assert multiplier == pytest.approx(0.75 ** (13 - layer)), name
        assert decay == 0.05 * (name.endswith("weight") and "norm" not in name), name
    assert found["pos_embed"][0] == pytest.approx(0.02375726)


def test_a_resnet_decays_by_stage():
    with torch.device("meta"):
        found = settings_by_name(resnet(Architecture()))
    depths = {"conv1": 5, "bn1": 5, "layer1": 4, "layer2": 3, "layer3": 2, "layer4": 1, "head": 0}
    assert {(name.partition(".")[0], rate) for name, (rate, _) in found.items()} == {
        (part, 0.75**depth) for part, depth in depths.items()
    }


@pytest.mark.parametrize(
    ("name", "depths"), [("transpath", [2, 1, 0]), ("cs-co", [5, 4, 3, 2, 1] * 2), ("dino", [2, 1, 0])]
)
def test_other_networks_are_taken_from_input_to_head(name, depths):
    network = toys.build(name).encoder().network
    assert torch.tensor(list(depth_below_head(network).values())).unique_consecutive().tolist() == depths
    assert set_drop_path(network, 0.1)


def test_what_follows_any_resnet_counts_with_the_head():
    network = nn.Sequential(torchvision.models.resnet18(), nn.Linear(1000, 2))
    assert torch.tensor([*depth_below_head(network).values()]).unique_consecutive().tolist() == [
        5,
        4,
        3,
        2,
        1,
        0,
    ]


def test_a_network_without_blocks_is_one_layer():
    network = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    assert set(depth_below_head(network).values()) == {1}
    assert not set_drop_path(network, 0.1)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet18"])
def test_drop_path_is_as_timm_would_have_built_it(name):
    ours, theirs = (timm.create_model(name, drop_path_rate=rate) for rate in (0, 0.1))
    set_drop_path(ours, 0.1)
    ours, theirs = (
        {
            place: part.drop_prob
            for place, part in network.named_modules()
            if isinstance(part, DropPath) and part.drop_prob
        }
        for network in (ours, theirs)
    )
    assert ours == pytest.approx(theirs)
