import pytest
import torch
from scipy.stats import ks_2samp
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as tv

from bench.transforms import geometry


@pytest.mark.parametrize("size", [12, 48])
def test_crops_agree_with_torchvision(size):
    images, boxes = torch.rand(8, 3, 32, 32), geometry.random_boxes(8, 32, (0.08, 1), torch.device("cpu"))
    theirs = [
        tv.resized_crop(image, *box, [size, size], InterpolationMode.BICUBIC).clamp(0, 1)
        for image, box in zip(images, boxes.int().tolist(), strict=True)
    ]
    assert_close(geometry.resized_crop(images, boxes, size), torch.stack(theirs), atol=1e-4, rtol=0)


def test_boxes_are_distributed_as_torchvision_s():
    ours, image = geometry.random_boxes(3000, 64, (0.2, 1), torch.device("cpu")), torch.zeros(3, 64, 64)
    theirs = torch.tensor(
        [RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    )
    assert min(ks_2samp(ours[:, n], theirs[:, n]).pvalue for n in range(4)) > 0.01


@pytest.mark.parametrize(
    ("flip", "axis"), [(geometry.random_horizontal_flip, -1), (geometry.random_vertical_flip, -2)]
)
def test_half_the_tiles_are_flipped(flip, axis):
    images = torch.rand(1000, 1, 2, 2)
    after = flip(images)
    flipped, kept = ((after == expected).flatten(1).all(dim=1) for expected in (images.flip(axis), images))
    assert (flipped ^ kept).all()
    assert 450 < flipped.sum() < 550


def test_centre_crop_agrees_with_torchvision():
    images = torch.rand(2, 2, 40, 40)
    theirs = tv.resize(tv.center_crop(images, [32]), [40], InterpolationMode.BICUBIC).clamp(0, 1)
    assert_close(geometry.random_centre_crop(images, (0.8, 0.8)), theirs, atol=1e-4, rtol=0)
