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


def test_16_bit_colour_is_its_twin_or_is_refused(tmp_path):
    colour, sample = np.dstack([GREY, GREY.T, 255 - GREY]), bench.Sample("deep.tif", tmp_path / "deep.tif")
    tifffile.imwrite(sample.image, colour.astype(np.uint16) * 257)
    assert np.array_equal(load(sample), colour)
    planes = colour.transpose(2, 0, 1)
    for values, options, cause in [
        *((colour.astype(np.uint16) * factor, {}, "14 bits") for factor in (1, 16, 64)),
        (
            planes.astype(np.uint16) * 257,
            {"planarconfig": "separate", "photometric": "rgb"},
            "a plane for each",
        ),
        (planes, {"photometric": "minisblack"}, "several grey pages"),
    ]:
        tifffile.imwrite(sample.image, values, **options)
        with pytest.raises(ValueError, match=cause):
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
    with pytest.raises(bench.BenchError, match=r"cut\.jpg .*deep\.tif .*14 bits.*real\.tif") as refusal:
        list(decode_all("", samples, np.asarray))
    assert "good" not in str(refusal.value)


def test_a_16_bit_png_is_its_twin(tmp_path):
    deep = saved(Image.fromarray(GREY.astype(np.uint16) * 257), tmp_path / "tile.png")
    assert np.array_equal(load(deep), np.dstack([GREY] * 3))


def test_a_truncated_image_is_named_when_the_data_is_added(cli, tmp_path):
    (tmp_path / "pool").mkdir()
    _, cut = (saved(Image.fromarray(GREY), tmp_path / "pool" / name).image for name in ("a.jpg", "cut.jpg"))
    cut.write_bytes(cut.read_bytes()[:-20])
    done = cli("data", "add", "mine", "pool")
    assert (done.code, "cut.jpg" in done.err) == (2, True)
    assert cli("data", "info", "mine").code == 2
