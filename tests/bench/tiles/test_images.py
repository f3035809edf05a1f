import numpy as np
import pytest
import tifffile
from PIL import Image

import bench
from bench.tiles.images import decode_all, load

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)


def saved(image, path):
    image.save(path)
    return bench.Sample(path.name, path)


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "CMYK", "I;16"])
def test_every_mode_gives_the_picture_of_its_rgb_twin(mode, tmp_path):
    image = (
        Image.fromarray(GREY.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(GREY).convert(mode)
    )
    assert np.array_equal(load(saved(image, tmp_path / "tile.tif")), np.dstack([GREY] * 3))


def test_16_bit_colour_is_its_twin_unless_it_may_have_12_bits(tmp_path):
    colour, sample = np.dstack([GREY, GREY.T, 255 - GREY]), bench.Sample("deep.tif", tmp_path / "deep.tif")
    tifffile.imwrite(sample.image, colour.astype(np.uint16) * 257)
    assert np.array_equal(load(sample), colour)
    tifffile.imwrite(sample.image, colour.astype(np.uint16) * 16)
    with pytest.raises(ValueError, match="12 bits"):
        load(sample)


def test_transparent_black_is_glass(tmp_path):
    assert np.min(load(saved(Image.new("RGBA", (2, 2)), tmp_path / "tile.png"))) == 255


def test_unreadable_and_ambiguous_files_are_all_named(tmp_path):
    images = {
        "good.png": GREY,
        "cut.jpg": GREY,
        "deep.tif": GREY.astype(np.uint16) * 16,
        "real.tif": GREY / 255,
    }
    samples = [saved(Image.fromarray(values), tmp_path / name) for name, values in images.items()]
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-20])
    with pytest.raises(bench.BenchError, match=r"cut\.jpg .*deep\.tif .*12 bits.*real\.tif") as refusal:
        list(decode_all("", samples, np.asarray))
    assert "good" not in str(refusal.value)
