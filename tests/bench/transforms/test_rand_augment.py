import random

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment
from timm.data.random_erasing import RandomErasing

import toys
from bench.transforms.rand_augment import OPERATIONS, rand_augment, random_erase

FILL = (170, 120, 160)
OPTIONS = {"img_mean": FILL, "interpolation": Image.Resampling.BICUBIC}


def picture():
    return toys.picture(0, side=12).resize((64, 64), Image.Resampling.BICUBIC)


def levels(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()


def test_the_operations_are_timm_s():
    theirs = auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", dict(OPTIONS))
    assert [operation.name for operation in theirs.ops] == list(OPERATIONS)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("strength", [0.9, -0.9, 0.4])
def test_each_operation_agrees_with_timm(monkeypatch, name, strength):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: value if strength > 0 else -value)
    theirs = levels(auto_augment.AugmentOp(name, 1, 10 * abs(strength), dict(OPTIONS))(picture()))
    ours = OPERATIONS[name](
        levels(picture()), torch.full((1, 1, 1, 1), strength), torch.tensor(FILL).view(3, 1, 1)
    )
    assert (ours.round().clamp(0, 255) - theirs).abs().flatten().quantile(0.98) <= 1 + (
        name == "Rotate"
    )  # another cubic


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tiles_draw_their_own_changes_as_often_and_as_far_as_in_timm(device):
    random.seed(0)
    np.random.seed(0)
    small = picture().resize((32, 32))
    transform = auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", dict(OPTIONS))
    theirs = torch.cat([levels(transform(small)) for _ in range(2000)])
    fill = torch.tensor(FILL, device=device).view(3, 1, 1).float()
    ours = rand_augment(levels(small).expand(2000, -1, -1, -1).to(device), 9, fill).cpu()
    ours, theirs = ((images - levels(small)).abs().mean(dim=(1, 2, 3)) for images in (ours, theirs))
    assert (ours == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert ours.mean() == pytest.approx(theirs.mean().item(), rel=0.1)


def test_erasing_covers_as_much_as_in_timm():
    random.seed(0)
    blank = torch.zeros(3000, 3, 32, 32)
    theirs = RandomErasing(0.25, mode="pixel", device="cpu")(blank.clone()) != 0
    ours = random_erase(blank, 0.25, torch.tensor(100), torch.tensor(10))
    assert (ours != 0).flatten(1).any(dim=1).float().mean() == pytest.approx(0.25, abs=0.03)
    assert (ours != 0).float().mean() == pytest.approx(theirs.float().mean().item(), rel=0.15)
    assert (ours[ours != 0].mean(), ours[ours != 0].std()) == pytest.approx((100, 10), abs=0.1)
