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


@pytest.mark.parametrize("program", ["asap", "qupath"])
def test_bounds_hold_the_grid_and_are_qupaths_origin(monkeypatch, program):
    bounds = {"openslide.bounds-" + key: "100" for key in "xy"}
    bounds |= {"openslide.bounds-width": "256", "openslide.bounds-height": "128"}
    real = openslide.OpenSlide.properties.fget
    monkeypatch.setattr(openslide.OpenSlide, "properties", property(lambda self: dict(real(self)) | bounds))
    if program == "asap":
        asap("notes/a.xml", ("Tumor", square(164, 100, 228, 164)))
    else:
        qupath("notes/a.geojson", feature("Tumor", square(64, 0, 128, 64)))
    bench.tile_slides(slide("a.tif", paint(512, 512, glass=PINK)), "out", SMALL, annotations="notes")
    assert labels() == dict.fromkeys(grid(100, 100, 356, 228), "normal") | {(164, 100): "tumor"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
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
