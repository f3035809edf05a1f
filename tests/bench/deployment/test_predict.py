import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import bench
import scans
import toys
from bench.deployment import predicting

PINK, PURPLE = (64, 64, 448, 320, scans.PINK), (512, 320, 704, 576, scans.PURPLE)


def test_a_slide_is_cut_at_the_model_s_scale_and_names_stay_text(cli, model, slide):
    done = cli("predict", model, slide, "--out", "out/said.csv")
    assert (done.code, "SYNTHETIC" in done.err) == (0, True)
    with Path("out/said.csv").open() as file:
        said = {(int(row["x"]), int(row["y"])): row["predicted"] for row in csv.DictReader(file)}
    assert said == dict.fromkeys(scans.grid(*PINK[:4]), "'=pink") | dict.fromkeys(
        scans.grid(*PURPLE[:4]), "purple"
    )
    assert Image.open("out/said.png").width > 1000


@pytest.mark.parametrize("origin", [(0, 0), (64, 32)])
def test_the_heat_map_lies_on_the_thumbnail(model, monkeypatch, origin):
    areas = (
        [(64, 96, 448, 352, scans.PINK), (512, 352, 704, 608, scans.PURPLE)] if origin[0] else [PINK, PURPLE]
    )
    reader = pytest.importorskip("bench.slides.reader", exc_type=ImportError)
    opened = reader.Slide.__init__

    def with_bounds(self, path):
        opened(self, path)
        self.bounds = reader.Box(*origin, 900, 650)

    figures = []
    monkeypatch.setattr(reader.Slide, "__init__", with_bounds)
    monkeypatch.setattr(predicting, "png", lambda figure: figures.append(figure) or b"")
    bench.predict(model, scans.slide("slide.tif", scans.paint(2100, 700, *areas)), "said.csv")
    (canvas := FigureCanvasAgg(figures[0])).draw()
    page = np.asarray(canvas.buffer_rgba())[::-1, :, :3].astype(int)
    points = np.mgrid[origin[0] + 24 : 880 : 16, origin[1] + 24 : 630 : 16].reshape(2, -1).T

    def colours(axes):
        x, y = axes.transData.transform(points).astype(int).T
        return page[y, x]

    thumbnail, purple = colours(figures[0].axes[0]), colours(figures[0].axes[4])
    is_purple, is_pink = (
        np.abs(thumbnail - colour).max(axis=1) < 20 for colour in (scans.PURPLE, scans.PINK)
    )
    assert is_purple.sum() == 12 * 16
    assert np.array_equal(purple[:, 0] - purple[:, 2] > 50, is_purple)  # the yellow of a probability of 1
    assert np.array_equal(purple[:, 2] - purple[:, 1] > 20, is_pink)
    is_painted_over = np.abs(colours(figures[0].axes[1]) - thumbnail).max(axis=1) > 20
    assert (is_painted_over == (~is_purple & ~is_pink)).mean() > 0.95  # the legend covers a few
    assert figures[0].axes[0].yaxis_inverted()


def test_a_slide_gives_the_features_of_its_cut_tiles(model, slide):
    bench.tile_slides(slide, "cut", bench.Tiling(size=32, mpp=1), workers=1)
    whole, cut = bench.embed(model, slide), bench.embed(model, "cut")
    names = [f"tiles/slide/slide_{x}_{y}.png" for x, y in whole.tiles[["x", "y"]].to_numpy()]
    assert sorted(names) == cut.tiles["path"].tolist()
    np.testing.assert_allclose(whole.features[np.argsort(names)], cut.features, atol=1e-5)


def test_the_scale_of_a_lab_s_own_tiles_goes_with_the_model(export, slide):
    scans.asap("outlines/slide.xml", ("tumor", scans.square(*PURPLE[:4])))
    bench.tile_slides(slide, "cut", bench.Tiling(size=16, mpp=2), annotations="outlines", workers=1)
    bench.add_dataset("mine", "cut")
    scale = bench.load_model(export("mae", source="mine", target=None, settings={"epochs": 0})).about.scale
    assert (scale.size, scale.mpp) == (16, 2)


def test_mistakes_come_with_a_hint(cli, export, model, slide, tested):
    Path("empty").mkdir()
    scans.slide("glass.tif", scans.paint(2100, 300))
    unscaled, encoder = export("vit-random", "unscaled", target=toys.TOY), export("vit-random", "encoder")
    for arguments, message in [
        ((unscaled, slide), "--mpp"),
        ((encoder, tested), "--target"),
        ((tested, tested), "--out folder of `bench export`"),
        ((model, "empty"), "has no images"),
        ((model, "."), "holds the slides"),
        ((model, "glass.tif"), "no tile of H&E tissue"),
        ((model, tested, "--min-tissue", "1"), "is for slides"),
        ((model, tested, "--mpp", "1"), "--slide-mpp"),
        ((model, slide, "--size", "0"), "size = 0"),
    ]:
        done = cli("predict", *arguments, "--out", "said.csv")
        assert (done.code, message in done.err, Path("said.csv").exists()) == (2, True, False), done.err
    assert ".csv" in cli("predict", model, slide, "--out", "slide.tif").err
    assert "Warning" in cli("predict", model, slide, "--out", "said.csv", "--mpp", "2").err
    toys.picture(0, side=64).save("large.png")
    assert "differ in size" in cli("predict", model, "large.png", "--out", "large.csv").err


def test_a_user_s_picture_is_not_replaced_by_a_heat_map(cli, model, slide):
    toys.picture(0).save("said.png")
    assert "said.png" in cli("predict", model, slide, "--out", "said.csv").err
    assert Image.open("said.png").size == (32, 32)
    assert [cli("predict", model, slide, "--out", "other.csv").code for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_the_real_slide_gives_the_tiles_of_bench_tile(model, real_data):
    [slide] = (real_data / "slides").glob("*.svs")
    bench.tile_slides(slide, "cut", workers=1)
    bench.predict(model, slide, "said.csv", size=224, mpp=0.5)
    table = pd.read_csv("said.csv")
    assert set(zip(table["x"], table["y"], strict=True)) == scans.labels("cut").keys()
    assert table[["p_=pink", "p_purple"]].sum(axis=1).tolist() == pytest.approx([1] * len(table), abs=1e-5)


@pytest.mark.cuda
def test_a_gpu_gives_the_same_features(model, tested):
    ours, theirs = (bench.embed(model, tested, device=device).features for device in ("cuda", "cpu"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
