from itertools import permutations

import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.v2 import functional as tv

from bench.transforms import colour
from bench.transforms.blur import blur, random_blur

CHANGES = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue)


def test_jitter_agrees_with_torchvision_in_every_order():
    order = torch.tensor(list(permutations(range(4))))
    images, amounts = torch.rand(24, 3, 8, 8), torch.rand(24, 4) * torch.tensor([2, 2, 2, 1])
    amounts[:, 3] -= 0.5
    images[:, :, 0, :3] = torch.tensor([0, 0.5, 1])  # pixels without a hue
    for image, ours, turns, amount in zip(
        images, colour.jitter(images, amounts, order), order, amounts, strict=True
    ):
        for change in turns:
            image = CHANGES[change](image, amount[change].item())
        assert_close(ours, image, atol=1e-4, rtol=0)


def test_each_tile_draws_its_own_amount_within_the_range():
    factors = (
        colour.random_jitter(torch.full((2000, 3, 1, 1), 0.5), colour.Jitter(0.4, 0, 0, 0), 0.8)[:, 0] / 0.5
    )
    assert [factors.min(), factors.max()] == pytest.approx([0.6, 1.4], abs=0.01)
    assert (factors == 1).float().mean() == pytest.approx(0.2, abs=0.03)


def test_grey_and_solarise_agree_with_torchvision():
    images = torch.rand(2, 3, 8, 8)
    assert_close(colour.random_grey(images, 1), tv.rgb_to_grayscale(images, 3))
    assert_close(colour.random_solarise(images, 1), tv.solarize(images, 0.5))
    assert torch.equal(colour.random_grey(images, 0), images)


def test_blur_agrees_with_torchvision():
    images, down, across = torch.rand(3, 3, 20, 24), torch.tensor([0.1, 1, 2]), torch.tensor([2, 1.5, 0.3])
    theirs = [tv.gaussian_blur(images[n], [23, 23], [across[n].item(), down[n].item()]) for n in range(3)]
    assert_close(blur(images, 11, down, across), torch.stack(theirs))


def test_blur_shrinks_with_the_tile():
    images = torch.rand(64, 1, 32, 32)
    assert images.std() > random_blur(images, 1, scale=0.3).std() > 1.5 * random_blur(images, 1).std()
