import errno
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import bench
from bench.slides.regions import filled, read_regions
from scans import PINK, asap, feature, grid, labels, paint, qupath, rows, slide, square

EVERYWHERE = grid(0, 0, 512, 512)


@pytest.fixture
def tile():
    path = slide("a.tif", paint(512, 512, glass=PINK))

    def call(options=None, **settings):
        tiling = bench.Tiling(size=64, **settings)
        return bench.tile_slides(path, "out", tiling, annotations="notes", **options or {})[0]

    return call


def having(label):
    return {corner for corner, found in labels().items() if found == label}


@pytest.mark.parametrize("program", ["asap", "qupath"])
def test_labels_match_a_raster_of_the_outline(tile, program):
    points = [(30, 50), (470, 110), (260, 250), (410, 480), (75, 380)]
    asap("notes/A.XML", ("Tumor", points)) if program == "asap" else qupath(
        "notes/a.tif.geojson", feature("Tumor", points)
    )
    result = tile()
    raster = Image.new("1", (2048, 2048))
    ImageDraw.Draw(raster).polygon([(4 * x, 4 * y) for x, y in points], fill=1)
    shares = {
        (x, y): np.asarray(raster)[4 * y : 4 * y + 256, 4 * x : 4 * x + 256].mean() for x, y in EVERYWHERE
    }
    assert having("tumor") == {corner for corner, share in shares.items() if share >= 0.5}
    assert having("normal") == {corner for corner, share in shares.items() if share == 0}
    assert result.skipped == {"at a tumour's edge": 64 - result.tiles}


@pytest.mark.parametrize("groups", [("Tumor", "Exclusion", "Tumor"), ("_0", "_2", "_1")])
@pytest.mark.parametrize("order", [1, -1])
def test_an_island_within_an_exclusion_is_tumour(tile, groups, order):
    boxes = [(0, 0, 448, 448), (64, 64, 384, 384), (128, 128, 256, 256)]
    asap("notes/a.xml", *[(group, square(*box)) for group, box in zip(groups, boxes, strict=True)][::order])
    tile()
    assert having("tumor") == grid(*boxes[0]) - grid(*boxes[1]) | grid(*boxes[2])
    assert having("normal") == EVERYWHERE - having("tumor")


def test_a_self_crossing_outline_is_filled_by_nonzero_winding(tile):
    twice_round_the_middle = [
        (0, 0),
        (256, 0),
        (256, 256),
        (128, 256),
        (128, 128),
        (384, 128),
        (384, 384),
        (0, 384),
    ]
    asap("notes/a.xml", ("Tumor", twice_round_the_middle))
    tile()
    assert having("tumor") == grid(0, 0, 384, 384) - grid(256, 0, 384, 128)
    bow_tie = asap("bow.xml", ("Tumor", [(0, 0), (100, 100), (100, 0), (0, 100)]))
    assert read_regions(bow_tie, bench.Tiling()).tumor.area == pytest.approx(5000)


def test_a_partly_annotated_slide_gives_normal_tiles_only_where_outlined(tile):
    asap("notes/a.xml", ("Tumor", square(0, 0, 128, 64)), ("normal", square(256, 256, 330, 330)))
    tile({"partial": ["A.tif"]})
    assert labels() == {(0, 0): "tumor", (64, 0): "tumor", (256, 256): "normal"}


def test_a_dot_keeps_its_tile_from_being_normal(tile):
    asap("notes/a.xml", ("Tumor", [("70,5", "10,25")]))
    tile()
    assert having("normal") == EVERYWHERE - {(64, 0)}


def test_qupath_holes_cells_and_ignored_areas(tile):
    features = [
        feature("Tumor", square(0, 0, 192, 192), square(64, 64, 128, 128)),
        feature("Tumor", square(300, 300, 310, 310), kind="cell"),
        feature("Ignore*", square(450, 450, 460, 460)),
    ]
    Path("notes").mkdir()
    Path("notes/a.json").write_text(json.dumps(features))
    tile()
    assert having("tumor") == grid(0, 0, 192, 192) - {(64, 64)}
    assert having("normal") == EVERYWHERE - having("tumor") - {(448, 448)}


def test_an_unknown_group_is_refused_until_it_is_given_a_meaning(tile):
    qupath("notes/a.geojson", feature(None, square(0, 0, 64, 64)), feature("Region*", square(0, 0, 99, 99)))
    assert "has the groups 'None', 'Region*'. Give each to one of --tumor-group" in tile().error
    tile(tumor_groups=("none",), skipped_groups=("Region*",))
    assert having("tumor") == {(0, 0)}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.xml", "<Annotations><Annotation/></Annotations>", "its root is <Annotations>"),
        ("a.xml", "<ASAP_Annotations><Annotations>", "no element found"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><ASAP_Annotations>&b;</ASAP_Annotations>', "DOCTYPE"),
        (
            "a.json",
            json.dumps([feature("Tumor", square(0, 0, 9, 9), kind="detection")]),
            "but no annotations",
        ),
        ("a.json", '{"positive": []}', "it lacks 'type'"),
        ("a.json", json.dumps(feature("Tumor", square(0, 0, float("nan"), 9))), "no position"),
        ("a.json", json.dumps(feature("Tumor", square(900, 900, 999, 999))), "outside the slide"),
        (
            "a.json",
            json.dumps(feature("Tumor", square(0, 0, 9, 9))).replace("Polygon", "LineString"),
            "a line",
        ),
    ],
)
def test_a_bad_annotation_fails_its_slide(tile, name, text, cause):
    Path("notes").mkdir()
    Path("notes", name).write_text(text)
    result = tile()
    assert result.failed
    assert cause in result.error


def test_a_slide_without_a_file_is_normal_only_if_the_user_says_so(tile):
    asap("notes/a.xml")
    slides = ["a.tif", slide("b.tif", paint(64, 64, glass=PINK))]
    for told, label in [(False, ""), (True, "normal")]:
        bench.tile_slides(slides, "out", bench.Tiling(size=64), annotations="notes", unannotated_normal=told)
        assert {(row["slide"], row["label"]) for row in rows()} == {("a", "normal"), ("b", label)}


@pytest.mark.parametrize("name", ["B.ome_annotations.xml", "b.geojson", "b.ome.qpdata"])
def test_a_misnamed_annotation_does_not_make_its_slide_normal(name):
    asap(f"notes/{name}")
    with pytest.raises(bench.BenchError, match=f"{name} may annotate b.ome.tif"):
        bench.tile_slides("b.ome.tif", "out", annotations="notes", unannotated_normal=True)


def test_old_labels_do_not_outlive_their_annotation(tile):
    asap("notes/a.xml", ("Tumor", square(0, 0, 64, 64)))
    tile()
    Path("out/copy.csv").write_bytes(Path("out/manifest.csv").read_bytes())
    asap("notes/a.xml", ("Tumor", square(0, 0, 128, 64)))
    tile()
    with pytest.raises(bench.BenchError, match=r"not there: tiles/a/a_64_0_normal\.png"):
        bench.add_dataset("lab", "out/copy.csv")
    asap("notes/a.xml", ("Stroma", square(0, 0, 128, 64)))
    assert (tile().failed, labels()) == (True, {})


def test_the_real_asap_file(real_data):
    [path] = (real_data / "camelyon").glob("*.xml")
    areas = []
    for block in path.read_text().split("<Annotation ")[1:]:
        x, y = (
            np.array([float(part.split('"')[0]) for part in block.split(f' {axis}="')[1:]]) for axis in "XY"
        )
        areas.append(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)
    assert len(areas) == 3
    assert read_regions(path, bench.Tiling()).tumor.area == pytest.approx(sum(areas))


def test_an_outline_that_retraces_its_edges_is_filled():
    random = np.random.default_rng(0)
    for _ in range(300):
        ring = random.uniform(0, 1000, (6, 2))
        on_the_first_edge = ring[0] + random.uniform(0, 1, (2, 1)) * (ring[1] - ring[0])
        assert filled(np.vstack([ring, on_the_first_edge]), "").is_valid


def test_a_stroke_drawn_there_and_back_covers_only_itself():
    stroke = asap("a.xml", ("Tumor", [(0, 0), (0, 1000), (1000, 1000), (0, 1000)]))
    assert read_regions(stroke, bench.Tiling()).tumor.area == pytest.approx(2000, rel=0.01)


def test_a_full_disk_is_named(cli, monkeypatch):
    def full(self, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    path, write = slide("a.tif", paint(512, 512, glass=PINK)), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda p, data: (full if p.suffix == ".png" else write)(p, data))
    done = cli("tile", path, "--out", "out")
    assert (done.code, "Cannot write in out: No space" in done.err) == (2, True)
