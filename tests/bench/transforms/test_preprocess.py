import numpy as np
import pytest
import torch
from PIL import Image

import toys
from bench.transforms.preprocess import UNCHANGED, Preprocess, resize


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [20, 75])
def test_resize_agrees_with_pillow(mode, side):
    theirs = np.asarray(toys.picture(0).resize((side, side), Image.Resampling[mode.upper()]), dtype=int)
    ours = resize(toys.batch(1).tiles, side, mode)[0].permute(1, 2, 0).numpy()
    assert np.abs(ours - theirs).max() <= 2
    assert (ours == theirs).mean() > 0.95  # Pillow rounds its weights, so exact ties fall either way


@pytest.mark.parametrize("side", [8, 16])
def test_floats_are_refused(side):
    with pytest.raises(TypeError, match="uint8"):
        Preprocess(8, *UNCHANGED)(torch.rand(1, 3, side, side))
