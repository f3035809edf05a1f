import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from shapely.geometry import shape

import bench
import scans
import toys
from bench.deployment import predicting
from bench.deployment.bundle import Scale


def scan(name, ill, seed=0, **options):
    """Four by two tiles of 128 px at level 0, of which the first is purple in the ill."""
    areas = [(128, 128, 640, 384, scans.PINK), *[(128, 128, 256, 256, scans.PURPLE)] * ill]
    return scans.slide(
        f"slides/{name}.tif", scans.paint(768, 512, *areas, seed=seed), **{"mpp": 0.25} | options
    )


def test_h5_files_have_trident_s_layout_and_a_second_call_goes_on(cli, model):
    scan("a", True), scan("b", False)
    scans.slide("slides/glass.tif", scans.paint(768, 512))
    command = "embed", model, "slides", "--out", "h5", "--format", "h5", "--size", 64, "--mpp", 0.5
    done = cli(*command)
    assert (done.code, "glass.tif" in done.err) == (2, True)
    whole = bench.embed(model, "slides/a.tif", size=64, mpp=0.5)
    with h5py.File("h5/a.h5") as saved:
        assert (saved["coords"].dtype, saved["features"].dtype) == (np.int64, np.float32)
        assert saved["coords"][:2].tolist() == [[128, 128], [256, 128]]
        np.testing.assert_allclose(saved["features"], whole.features, atol=1e-5)
        sizes = {"patch_size": 64, "patch_size_level0": 128, "level0_width": 768, "level0_height": 512}
        powers = {"level0_magnification": 40, "target_magnification": 20, "overlap": 0, "name": "a"}
        assert dict(saved["coords"].attrs) == sizes | powers
    Path("slides/glass.tif").unlink()
    scan("b", True)
    done = cli(*command)
    assert (done.code, "Reading a" in done.err, "Reading b" in done.err) == (0, False, True)


def test_a_folder_of_slides_gets_maps_and_ends_with_a_summary(cli, model, monkeypatch):
    monkeypatch.setattr(predicting, "png", lambda figure: b"")
    scan("a", True), scan("b", False)
    done = cli("predict", model, "slides", "--out", "said.csv")
    summary = pd.read_csv("said-slides.csv")
    assert summary[["slide", "tiles", "fraction_purple"]].values.tolist() == [["a", 8, 1 / 8], ["b", 8, 0]]
    assert done.out.splitlines()[-1].split()[:2] == ["b", "8"]
    assert {file.name for file in Path("said-maps").glob("a*")} == {"a.png", "a-tiles.geojson"}


def test_geojson_counts_from_the_bounds_as_qupath_does_and_spares_the_outlines(model, monkeypatch):
    reader = pytest.importorskip("bench.slides.reader", exc_type=ImportError)
    opened = reader.Slide.__init__

    def with_bounds(self, path):
        opened(self, path)
        self.bounds = reader.Box(128, 0, 640, 512)

    monkeypatch.setattr(reader.Slide, "__init__", with_bounds)
    monkeypatch.setattr(predicting, "png", lambda figure: b"")
    Path("a.geojson").write_text("outlines")
    table = bench.predict(model, scan("a", True), "a.csv")
    features = json.loads(Path("a-tiles.geojson").read_text())["features"]
    [purple] = [one for one in features if one["properties"]["classification"]["name"] == "purple"]
    assert (shape(purple["geometry"]).bounds, len(features)) == ((0, 128, 128, 256), 8)
    assert purple["properties"]["measurements"]["p_purple"] == pytest.approx(
        table["p_purple"].max(), abs=1e-5
    )
    assert Path("a.geojson").read_text() == "outlines"


def test_a_table_keeps_its_columns_and_training_tiles_are_marked(export):
    model, listed = export("colour-histogram", target=toys.TOY), toys.samples()[12:36]
    for number, sample in enumerate(listed):
        sample.image().save(f"{number}.png")
    rows = (f"{n}.png;{one.group};{one.label};x" for n, one in enumerate(listed))
    Path("tiles.csv").write_text("\n".join(["File;Slide ID;label;predicted", *rows]))
    table = bench.predict(model, "tiles.csv", "said.csv")
    assert table["trained_on"].tolist() == [sample.split == "train" for sample in listed]
    assert table[["label", "table_predicted"]].values.tolist() == [[one.label, "x"] for one in listed]
    assert bench.summarise_slides(table)["tiles_trained_on"].tolist() == [0, 12]
    with pytest.raises(bench.BenchError, match="is an input"):
        bench.predict(model, "tiles.csv", "tiles.csv", overwrite=True)


@pytest.mark.usefixtures("one_floor")
def test_from_slides_and_diagnoses_to_a_score_a_verdict_and_an_attention_map(cli):
    for number in range(10):
        scan(f"S{number}", number % 2, seed=number)
    rows = (f"S{n}.tif,{['well', 'ill'][n % 2]}" for n in range(10))
    Path("diagnoses.csv").write_text("\n".join(["slide,diagnosis", *rows]))
    model = ["--method", "colour-histogram", "--suite", toys.SUITE, "--target", "mine", "--eval", "mil"]
    model += ["--set", "repeats=1", "--set", "folds=2", "--set", "mil.least_steps=40"]
    assert cli("tile", "slides", "--out", "tiles", "--size", 32, "--mpp", 1, "--workers", 1).code == 0
    assert cli("data", "add", "mine", "tiles", "--patients", "diagnoses.csv").code == 0
    records = json.loads(cli("run", *model, "--protocol", "transfer", "--json").out)
    assert [record["metrics"]["auc"]["mean"] for record in records] == [1, 1]

    assert cli("export", *model, "--out", "model").code == 0
    table = bench.predict("model", scan("new", True, seed=99), "new.csv")
    assert pd.read_csv("new-slides.csv")[["predicted", "tiles_trained_on"]].values.tolist() == [["ill", 0]]
    assert table["attention"].sum() == pytest.approx(1)
    assert Path("new.png").exists()
    cut = bench.summarise_slides(bench.predict("model", "tiles"))
    assert cut["predicted"].tolist() == ["well", "ill"] * 5
    assert sorted(set(cut["tiles_trained_on"])) == [0, 8]
    unscaled = bench.load_model("model")
    unscaled = replace(unscaled, about=unscaled.about.model_copy(update={"scale": Scale(size=32)}))
    with pytest.raises(bench.BenchError, match="--mpp"):
        bench.predict(unscaled, "slides/new.tif")
    toys.picture(0).save("one.png")
    assert "whole slides" in cli("predict", "model", "one.png", "--out", "one.csv").err
    Path("model/pooling.safetensors").unlink()
    with pytest.raises(bench.BenchError, match="damaged"):
        bench.load_model("model")


def test_a_summary_too_wide_for_the_terminal_keeps_every_class_s_name(cli, model, monkeypatch):
    monkeypatch.setattr(predicting, "png", lambda figure: b"")
    monkeypatch.setattr("bench.cli.models.stdout", lambda: Console(width=30))
    printed = cli("predict", model, scan("a", True), "--out", "said.csv").out.split()
    assert {"fraction_=pink", "fraction_purple"} <= set(printed)
