import subprocess
import sys
import zlib

import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

import bench
from scans import GLASS, PINK, PURPLE, asap, feature, grid, labels, paint, qupath, rows, slide, square

SMALL = bench.Tiling(size=64)


@pytest.mark.parametrize("mpp", [None, 25400 / 72, 25400 / 300])
def test_a_missing_or_print_resolution_stops_that_slide_alone(cli, mpp):
    pixels = paint(256, 256, glass=PINK)
    command = (
        "tile",
        slide("bare.tif", pixels, mpp),
        slide("good.tif", pixels),
        "--out",
        "out",
        "--size",
        64,
    )
    done = cli(*command)
    assert done.code == 2
    assert "Error: bare: It states no plausible um/px" in done.err
    assert "--slide-mpp" in done.err
    assert {row["slide"] for row in rows()} == {"good"}

    done = cli(*command, "--slide-mpp", 0.25)
    assert done.code == 0
    assert "good: Its own 0.500 um/px was used" in done.err
    assert [row["slide"] for row in rows()] == ["bare"] * 4 + ["good"] * 16
    cli(*command, "--slide-mpp", 0.25, "--override-mpp")
    assert len(rows()) == 8


@pytest.mark.parametrize(("mpp", "cause"), [(1.0, "cannot give 0.5"), ((0.25, 0.5), "not square")])
def test_a_scan_that_cannot_give_the_scale_is_refused(mpp, cause):
    [result] = bench.tile_slides(slide("a.tif", paint(256, 256, glass=PINK), mpp), "out", SMALL)
    assert result.failed
    assert cause in result.error


@pytest.mark.parametrize("mpp", [0.243, 0.226, 0.5])
def test_100_micrometres_are_the_same_size_from_every_scanner(mpp):
    bar = (round(5 / mpp), 0, round(105 / mpp), 512, PURPLE)
    bench.tile_slides(slide("a.tif", paint(512, 512, bar, glass=PINK), mpp, (2,)), "out")
    picture = np.asarray(Image.open("out/" + rows()[0]["path"]))
    assert picture.shape == (224, 224, 3)
    assert (picture[100, :, 0] < 170).sum() == pytest.approx(200, abs=1)


def test_a_level_of_4_0117_serves_for_4_and_positions_stay_level_0():
    small = paint(342, 342, (128, 64, 256, 192, PURPLE))  # another colour shows which level is read
    levels = [paint(1372, 1372, (512, 256, 1024, 768, PINK)), small]
    path = slide("a.tif", levels, 0.25)
    assert openslide.OpenSlide(path).level_downsamples[1] == pytest.approx(4.0117, abs=1e-4)
    bench.tile_slides(path, "out", bench.Tiling(size=64, mpp=1))
    assert labels().keys() == grid(512, 256, 1024, 768, 256)
    assert np.allclose(np.median(Image.open("out/" + rows()[0]["path"]), axis=(0, 1)), PURPLE, atol=2)


@pytest.fixture
def bounded(monkeypatch):
    """Every slide is scanned from (100, 100) to (356, 228)."""
    bounds = {"openslide.bounds-" + key: "100" for key in "xy"}
    bounds |= {"openslide.bounds-width": "256", "openslide.bounds-height": "128"}
    real = openslide.OpenSlide.properties.fget
    monkeypatch.setattr(openslide.OpenSlide, "properties", property(lambda self: dict(real(self)) | bounds))


def test_outlines_that_fit_either_origin_need_it_said(cli, bounded):
    qupath("notes/a.geojson", feature("Tumor", square(100, 100, 228, 128)))
    command = ["tile", slide("a.tif", paint(512, 512, glass=PINK)), "--out", "out", "--annotations", "notes"]
    command += ["--size", 64, "--min-tumor", 0.4]
    assert (cli(*command).code, rows()) == (2, [])
    for origin, tumor in [("level0", {(100, 100), (164, 100)}), ("bounds", {(228, 164)})]:
        done = cli(*command, "--origin", origin)
        assert (done.code, origin in done.err) == (0, True)
        assert {corner for corner, label in labels().items() if label == "tumor"} == tumor


@pytest.mark.parametrize(("mpp", "power"), [(0.05, None), (0.025, None), (0.1, None), (0.2, 5)])
def test_a_tenth_of_the_true_scale_counts_as_missing_and_the_scale_is_printed(cli, mpp, power):
    about = power and f"Aperio Image Library\n|AppMag = {power}|MPP = {mpp}"
    command = ["tile", slide("a.tif", paint(1024, 1024, glass=PINK), mpp, description=about), "--out", "out"]
    assert (cli(*command, "--size", 16, "--mpp", 2).code, rows()) == (2, [])
    done = cli(*command, "--size", 256, "--mpp", 10 * mpp, "--slide-mpp", 10 * mpp)
    assert (f"{10 * mpp:.3f}" in done.out, len(rows())) == (True, 16)


@pytest.mark.parametrize("program", ["asap", "qupath", "script"])
def test_bounds_hold_the_grid_and_outlines_that_fit_one_origin_take_it(bounded, program):
    if program == "asap":
        asap("notes/a.xml", ("Tumor", square(164, 100, 228, 164)))
    elif program == "script":
        qupath("notes/a.geojson", feature("Tumor", square(164, 100, 228, 164)))
    else:
        qupath("notes/a.geojson", feature("Tumor", square(64, 0, 128, 64)))
    bench.tile_slides(slide("a.tif", paint(512, 512, glass=PINK)), "out", SMALL, annotations="notes")
    assert labels() == dict.fromkeys(grid(100, 100, 356, 228), "normal") | {(164, 100): "tumor"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_a_slide_of_40000_px_takes_under_2_gb():
    glass, tissue = (zlib.compress(bytes(colour) * 512**2) for colour in (GLASS, PINK))
    with tifffile.TiffWriter("big.tif", bigtiff=True) as file:
        for side in (40_000, 5_000):
            blocks = (tissue if n < side / 5000 else glass for n in range((-(-side // 512)) ** 2))
            options = {"tile": (512, 512), "compression": "zlib", "subfiletype": int(side < 40_000)}
            file.write(blocks, shape=(side, side, 3), dtype=np.uint8, **options)
    script = (
        "import bench; [result] = bench.tile_slides('big.tif', 'out', bench.Tiling(slide_mpp=0.5));"
        "print(result.tiles, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    tiles, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert tiles == (4096 // 224) * (512 // 224)
    assert kilobytes < 2e6


def test_the_objective_s_power_decides_nothing():
    for power, mpp in [(20, 0.243), (40, 0.226)]:
        about = f"Aperio Image Library\n|AppMag = {power}|MPP = {mpp}"
        path = slide(f"{power}.svs", paint(512, 256, glass=PINK), mpp=None, description=about)
        assert openslide.OpenSlide(path).properties["openslide.objective-power"] == str(power)
        bench.tile_slides(path, f"out{power}", SMALL)
        assert sorted({int(row["x"]) for row in rows(f"out{power}")})[1] * mpp == pytest.approx(32, abs=0.25)
