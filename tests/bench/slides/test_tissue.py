import numpy as np
import openslide
import pytest
from PIL import Image
from PIL.ImageColor import getrgb

import bench
from bench.slides.overview import GLASS_AREA, INK_AREA
from bench.slides.survey import MOST_INK
from bench.slides.tissue import HIGHEST_THRESHOLD, colours
from scans import GLASS, PALE, PINK, PURPLE, grid, labels, paint, rows, slide

SMALL = bench.Tiling(size=64)
TISSUE = (128, 128, 384, 256)
TINTS = [(226, 219, 227), (232, 220, 232), (245, 222, 230), (218, 205, 238), (245, 208, 235), (200, 180, 200)]
PENS = [
    (215, 40, 45),
    (200, 60, 90),
    (240, 90, 170),
    (110, 50, 160),
    (128, 0, 128),
    (70, 30, 100),
    (110, 30, 50),
]


def tile(pixels, **options):
    [result] = bench.tile_slides(slide("a.tif", pixels, **options), "out", SMALL)
    return result


@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (205, 205, 205), (240, 238, 225), *TINTS])
def test_tissue_is_kept_and_blank_glass_is_listed_with_the_reason(glass):
    tile(paint(512, 512, (*TISSUE, PINK), glass=glass))
    assert labels().keys() == grid(*TISSUE)
    blank = tile(paint(512, 512, glass=glass))
    assert (blank.tiles, blank.failed, labels()) == (0, False, {})
    assert "only glass" in blank.error


@pytest.mark.parametrize("beside", [GLASS, PURPLE])
def test_pale_tissue_is_kept_also_beside_dark(beside):
    tile(paint(512, 512, (*TISSUE, PALE), (0, 320, 512, 512, beside)))
    assert labels().keys() == grid(*TISSUE) | (grid(0, 320, 512, 512) if beside == PURPLE else set())


def test_a_slide_that_is_all_tissue_is_all_kept():
    assert tile(paint(512, 512, (0, 0, 512, 256, PINK), (0, 256, 512, 512, PURPLE))).tiles == 64


@pytest.mark.parametrize(
    "ink",
    [(0, 0, 0), (60, 56, 64), (30, 60, 180), (20, 20, 130), (170, 190, 235), (20, 140, 90), *PENS],
)
def test_pen_marks_and_borders_give_no_tiles(ink):
    across_tissue = (128, 128, 152, 256, ink)
    tile(paint(512, 512, (*TISSUE, PINK), (0, 320, 512, 512, ink), across_tissue))
    assert labels().keys() == grid(192, 128, 384, 256)


@pytest.mark.parametrize("ink", PENS)
def test_a_pen_of_uneven_density_gives_no_tiles(ink):
    pixels = paint(512, 512, (*TISSUE, PINK))
    thickness = 1 + 0.15 * np.sin(np.arange(512) / 5)[:, None]
    pixels[320:] = 245 * (np.maximum(ink, 8) / 245) ** thickness
    tile(pixels)
    assert labels().keys() == grid(*TISSUE)


def test_the_overview_paints_over_glass_and_ink_and_leaves_tissue_as_it_is():
    tile(paint(512, 512, (*TISSUE, PINK), (0, 320, 512, 512, (0, 0, 0))))
    picture = np.asarray(Image.open("out/overviews/a.jpg"), float)
    assert picture[160, 160] == pytest.approx(PINK, abs=8)
    for place, below, colour in [((30, 30), GLASS, GLASS_AREA), ((420, 250), (0, 0, 0), INK_AREA)]:
        assert picture[place] == pytest.approx(np.add(below, 2 * np.array(getrgb(colour))) / 3, abs=8)


def test_unscanned_areas_are_white_and_do_not_move_the_threshold():
    faint = (239, 232, 239)
    tile(paint(1024, 256, (0, 0, 128, 256, faint)), downsamples=(), unscanned=lambda x, y: x >= 256)
    assert labels().keys() == grid(0, 0, 128, 256)
    cut = slide("b.tif", paint(256, 256, glass=PINK), downsamples=(), unscanned=lambda x, y: x and y)
    bench.tile_slides(cut, "edge", bench.Tiling(size=192))
    picture = np.asarray(Image.open("edge/" + rows("edge")[0]["path"]))
    assert picture[128:, 128:].min() == 255
    assert np.allclose(picture[:128].mean(axis=(0, 1)), PINK, atol=1)


def test_fat_is_tissue_and_the_glass_beside_it_is_not():
    pixels = paint(1024, 512, (0, 0, 256, 512, PINK))
    y, x = np.mgrid[:512, :1024]
    pixels[(x <= 644) & ((x % 128 < 5) | (y % 127 < 5))] = PINK  # cells of 64 um
    pixels[(x > 700) & (x % 100 < 8) & (y % 100 < 8)] = PURPLE  # dust
    tile(pixels)
    assert labels().keys() == grid(0, 0, 640, 512)


MOSAICS = {
    "blocks": np.arange(8).reshape(2, 4).repeat(8, axis=0).repeat(8, axis=1),
    "shuffled": np.random.default_rng(0).permutation(np.arange(40 * 40) % 8).reshape(40, 40),
}


@pytest.mark.parametrize("layout", ["blocks", pytest.param("shuffled", marks=pytest.mark.slow)])
def test_a_mosaic_of_real_tiles_keeps_each_tissue_class_and_not_the_empty_one(real_data, layout):
    kinds, random = MOSAICS[layout], np.random.default_rng(0)
    folders = sorted((real_data / "kather2016").iterdir())
    files = [iter(random.permutation(sorted(folder.iterdir()))) for folder in folders]
    pixels = np.vstack([np.hstack([Image.open(next(files[kind])) for kind in row]) for row in kinds])
    bench.tile_slides(slide("a.tif", pixels), "out", bench.Tiling(size=150))
    kept = np.bincount([kinds[y // 150, x // 150] for x, y in labels()], minlength=8)
    print(dict(zip((folder.name for folder in folders), kept.tolist(), strict=True)), "of", kinds.size // 8)
    assert kept[:7].min() >= 0.9 * kinds.size / 8
    assert kept[7] <= 0.05 * kinds.size / 8


def test_the_real_slide_gives_tissue_and_no_glass(real_data):
    [path] = (real_data / "slides").glob("*.svs")
    [result] = bench.tile_slides(path, "out")
    whole = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (2220, 2967)).convert("RGB"))
    dark = {
        (x, y): (whole[y : y + 224, x : x + 224].min(axis=2) < 220).mean()
        for x, y in grid(0, 0, 1997, 2744, 224)
    }
    assert min(dark[corner] for corner in labels()) > 0.3
    solid = {corner for corner, share in dark.items() if share > 0.75}
    assert len(solid - labels().keys()) <= min(result.skipped["with ink"], len(solid) / 5)
    for row in rows():
        x, y = int(row["x"]), int(row["y"])
        assert np.array_equal(Image.open("out/" + row["path"]), whole[y : y + 224, x : x + 224])


def test_no_real_tissue_type_passes_for_ink_or_glass_but_fat(real_data):
    for folder in (real_data / "kather2016").iterdir():
        small = [
            Image.open(file).resize((16, 16), Image.Resampling.BOX) for file in sorted(folder.iterdir())[::5]
        ]
        found = [colours(np.asarray(image)) for image in small]
        kept = np.mean(
            [f.tissue(HIGHEST_THRESHOLD).mean() >= 0.5 and f.ink.mean() <= MOST_INK for f in found]
        )
        if folder.name != "07_ADIPOSE":
            assert kept == pytest.approx(int(folder.name != "08_EMPTY"), abs=0.04), folder.name
