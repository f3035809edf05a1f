"""The `model` was trained on tiles of 32 px at 1 um/px."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import bench
import scans
import toys

STORED = Path(__file__).parents[2] / "stored"


def features(model, path, **options):
    return bench.embed(model, path, **options).features


def cut(slide, out, size, mpp):
    bench.tile_slides(slide, out, bench.Tiling(size=size, mpp=mpp), workers=1)
    return Path(out)


@pytest.mark.parametrize(("size", "mpp"), [(32, 4), (16, 2), (32, 0.5), (32, None), (192, 1)])
def test_tiles_that_cannot_give_the_model_s_scale_are_refused(cli, model, size, mpp):
    folder = cut(scans.slide("a.tif", scans.paint(384, 384, glass=scans.PINK)), "all/cut", size, mpp)
    tile = next(folder.glob("tiles/a/*.png"))
    for path in (folder, folder.parent, tile.parent, tile):
        assert cli("predict", model, path, "--out", "out.csv").code == 2
    assert cli("predict", model, folder, "--out", "out.csv", "--size", size, "--mpp", mpp or 0.5).code == 0


def test_a_larger_tile_gives_the_mean_of_its_crops_at_the_model_s_scale(model):
    pixels = scans.paint(128, 128, (0, 0, 64, 64, scans.PURPLE), glass=scans.PINK)
    slide = scans.slide("a.tif", pixels, downsamples=())
    quarters = features(model, cut(slide, "quarters", 64, 0.5))
    assert len(quarters) == 4
    Image.fromarray(pixels).save("tagged.png", dpi=(50_800, 50_800))
    Image.fromarray(pixels).save("bare.png", dpi=(300, 300))
    for found in (
        features(model, cut(slide, "whole", 128, 0.5)),
        features(model, "tagged.png"),
        features(model, "bare.png", slide_mpp=0.5),
    ):
        np.testing.assert_allclose(found, quarters.mean(axis=0, keepdims=True), atol=1e-5)
    assert not np.allclose(features(model, "bare.png"), found, atol=1e-2)


def ome(across, down=None, unit=None, **options):
    metadata = {"PhysicalSizeX": across, "PhysicalSizeY": down or across}
    if unit:
        metadata |= {"PhysicalSizeXUnit": unit, "PhysicalSizeYUnit": unit}
    return {"ome": True, "metadata": metadata, **options}


def imagej(size, unit):
    return {"imagej": True, "resolution": (1 / size, 1 / size), "metadata": {"unit": unit}}


def described(options, side=128):
    pixels = scans.paint(side, side, (0, 0, side // 2, side // 2, scans.PURPLE), glass=scans.PINK)
    Image.fromarray(pixels).save("bare.png")
    tifffile.imwrite("a.tif", pixels, photometric="rgb", **options)
    return "a.tif"


@pytest.mark.parametrize(
    "options",
    [
        ome(0.5),
        ome(0.5, unit="\u00b5m"),
        ome(500, unit="nm"),
        ome(0.5, resolution=(1e4, 1e4), resolutionunit="CENTIMETER"),
        imagej(0.5, "micron"),
        imagej(0.5, "\\u00B5m"),
        imagej(0.0005, "mm"),
    ],
)
def test_the_scale_in_a_tiff_s_description_is_used(model, options):
    assert np.array_equal(features(model, described(options)), features(model, "bare.png", slide_mpp=0.5))


def test_a_described_tile_that_is_saved_as_a_tiled_tiff_is_a_tile(model):
    tile = described(ome(0.5, tile=(16, 16)), side=96)
    assert np.array_equal(features(model, tile), features(model, "bare.png", slide_mpp=0.5))


@pytest.mark.parametrize("options", [ome(0.25), ome(8), ome(1, 2), imagej(4, "um")])
def test_a_described_scale_that_cannot_give_the_model_s_is_refused(cli, model, options):
    tile = described(options, side=32)
    assert cli("predict", model, tile, "--out", "out.csv").code == 2
    assert cli("predict", model, tile, "--out", "out.csv", "--slide-mpp", 1).code == 0


@pytest.mark.parametrize(
    "options",
    [{"ome": True}, ome(352.8), imagej(1, "pixel"), {"description": "<?xml <OME></OME>", "metadata": None}],
)
def test_a_description_without_a_usable_scale_states_none(model, options):
    assert np.array_equal(features(model, described(options)), features(model, "bare.png"))


def test_an_image_with_transparency_keeps_its_resolution(model):
    Image.open(described({})).convert("RGBA").save("clear.png", dpi=(50_800, 50_800))
    assert np.array_equal(features(model, "clear.png"), features(model, "bare.png", slide_mpp=0.5))


def test_an_added_dataset_tells_the_scale_of_its_images(model, real_data):
    Path("kather").mkdir()
    for folder in (real_data / "kather2016").iterdir():
        Path("kather", folder.name).mkdir()
        for file in sorted(folder.iterdir())[:3]:
            shutil.copy(file, Path("kather", folder.name))
    tile = next(Path("kather").glob("*/*.jpg"))
    unknown, told = features(model, tile), features(model, tile, slide_mpp=0.495)
    bench.add_dataset("kather2016", "kather")
    assert np.array_equal(features(model, tile), told)
    assert not np.allclose(unknown, told, atol=1e-3)


@pytest.mark.parametrize("downsamples", [(), (4,)])
def test_a_small_slide_is_cut(model, downsamples):
    slide = scans.slide("in/a.tif", scans.paint(256, 128, glass=scans.PINK), downsamples=downsamples)
    table = bench.predict(model, slide)
    assert set(zip(table["x"], table["y"], strict=True)) == scans.grid(0, 0, 256, 128)
    assert bench.predict(model, "in").equals(table)
    Image.new("RGB", (32, 32)).save("in/tile.png")
    with pytest.raises(bench.BenchError, match="holds the slides"):
        bench.predict(model, "in")


def test_a_dicom_slide_is_given_by_its_folder_or_by_any_file(model):
    files = scans.dicom("case", scans.paint(256, 256, glass=scans.PINK))
    for path in ("case", files[2]):
        assert bench.predict(model, path, slide_mpp=0.5)["slide"].tolist() == ["case"] * 16


def test_a_cut_tile_keeps_its_scale_when_it_is_copied(model):
    folder = cut(scans.slide("a.tif", scans.paint(256, 256, glass=scans.PINK)), "cut", 32, 4)
    with pytest.raises(bench.BenchError, match="too coarse"):
        bench.predict(model, shutil.copy(folder / "tiles/a/a_0_0.png", "copy.png"))


def test_a_tile_that_is_saved_as_a_tiled_tiff_is_a_tile(model):
    scans.slide("in/a.tif", scans.paint(64, 64), downsamples=())
    assert [bench.predict(model, path)["path"].tolist() for path in ("in", "in/a.tif")] == [["a.tif"]] * 2


def test_an_oblong_image_gives_its_central_square_and_version_1_squashes_it(export):
    wide = Image.new("RGB", (96, 32), "green")
    wide.paste(toys.picture(0), (32, 0))
    wide.save("wide.png")
    toys.picture(0).save("centre.png")
    model = export("vit-random")
    assert np.array_equal(features(model, "wide.png"), features(model, "centre.png"))
    wide.resize((16, 16), Image.Resampling.BILINEAR).save("squashed.png")
    assert np.array_equal(*(features(STORED / "v1/model", name) for name in ("wide.png", "squashed.png")))


def test_a_stored_export_of_version_2_predicts_as_it_did():
    table = bench.predict(STORED / "v2/model", STORED / "v1/images")
    expected = json.loads((STORED / "v2/model-predictions.json").read_bytes())
    assert table.select_dtypes(float).to_numpy() == pytest.approx(np.array(expected), abs=1e-3)
