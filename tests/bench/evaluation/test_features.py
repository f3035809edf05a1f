import numpy as np
import pytest
import torch
from torch import nn

import bench
import toys
from bench.evaluation.features import extract_features
from bench.training.hardware import Hardware
from bench.transforms.preprocess import IMAGENET, Preprocess


@pytest.mark.parametrize(("offset", "exact"), [(0, False), (100, True)])
def test_features_that_16_bits_would_blur_are_computed_in_fp32(offset, exact):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 8))
    torch.nn.init.constant_(network[2].bias, offset)
    encoder, tiles = bench.Encoder(network, Preprocess(32, *IMAGENET)), toys.batch(20).tiles.numpy()
    rounded, full = (extract_features(encoder, tiles, Hardware("cpu", bits), "") for bits in ("bf16", "fp32"))
    assert np.array_equal(rounded, full) == exact
    assert np.abs(rounded - full).max() < 0.01
