"""NuCLS's nuclei and fields, on miniature layouts and on the real one."""

import shutil
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import bench
import toys
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset
from bench.tiles.images import load

HEADER = ",raw_classification,main_classification,super_classification,type,xmin,ymin,xmax,ymax,coords_x"
LABELS = {"tumor_any": "tumor", "sTIL": "lymphocyte", "nonTIL_stromal": "stroma"}
THREE = [(60, 50, "tumor_any"), (150, 60, "sTIL"), (70, 140, "nonTIL_stromal")]


def field(root, nuclei, patient="TCGA-A2-A04P", left=1000, side=200, suffix="png"):
    """The picture has two pixels for each of the slide's. Returns its table."""
    stem = f"{patient}-DX1_id-5ea4_left-{left}_top-500_bottom-{500 + side // 2}_right-{left + side // 2}"
    for folder in ("rgb", "mask", "visualization", "csv"):
        Path(root, folder).mkdir(parents=True, exist_ok=True)
    toys.picture([left, *patient.encode()], side=side).save(Path(root, "rgb", f"{stem}.{suffix}"))
    for folder in ("mask", "visualization"):
        Image.new("RGB", (8, 8)).save(Path(root, folder, f"{stem}.png"))
    Path(root, "csv/ALL_FOV_LOCATIONS.csv").write_text(",fovname\n0,any\n")
    rows = [
        f'{n},raw,main,{kind},polyline,{x - 9},{y - 5},{x + 9},{y + 5},"1,2,3"'
        for n, (x, y, kind) in enumerate(nuclei)
    ]
    (table := Path(root, "csv", f"{stem}.csv")).write_text("\n".join([HEADER, *rows]))
    return table


def listed(name, root="nucls"):
    return list(DATASETS.get(name)().samples(Path(root)))


def test_tiles_are_centred_on_their_nuclei_in_the_original_layout():
    others = [(150, 150, "AMBIGUOUS"), (110, 100, "other_nucleus"), (47, 100, "sTIL"), (153, 152, "sTIL")]
    table = field("nucls/NuCLS/QC", THREE + others)
    bench.add_dataset("nucls", "nucls")
    store, picture = toys.stored("nucls", 96), np.asarray(Image.open(next(Path().rglob("rgb/*.png"))))
    manifest = store.manifest
    tiles = {manifest.classes[label]: tile for label, tile in zip(manifest.labels, store.tiles, strict=True)}
    assert len(manifest) == 3
    for x, y, kind in THREE:
        assert np.array_equal(
            tiles[LABELS[kind]].transpose(1, 2, 0), picture[y - 48 : y + 48, x - 48 : x + 48]
        )
    ids = zip(manifest.groups, manifest.slides, manifest.column("hospital"), manifest.splits, strict=True)
    assert set(ids) == {("TCGA-A2-A04P", table.name[:16], "A2", "")}


def test_a_nucleus_in_two_overlapping_fields_is_taken_once():
    field("nucls", [(140, 60, "sTIL"), (140, 140, "tumor_any")])
    field("nucls", [(60, 60, "sTIL"), (108, 140, "tumor_any")], left=1040)  # 80 px further right
    field("nucls", [(140, 60, "sTIL")], patient="TCGA-A7-A0DA")
    assert Counter((one.group[-4:], one.label) for one in listed("nucls")) == {
        ("A04P", "lymphocyte"): 1,
        ("A04P", "tumor"): 2,
        ("A0DA", "lymphocyte"): 1,
    }


def test_the_choice_is_capped_and_depends_on_no_order_or_format(monkeypatch):
    grid = [(x, y, "sTIL") for x in range(48, 300, 48) for y in range(48, 300, 48)]
    chosen = []
    for root, nuclei, suffix in [("a", grid, "png"), ("b", grid[::-1], "jpg")]:
        field(root, [*nuclei, (340, 340, "tumor_any")], side=400, suffix=suffix)
        samples = listed("nucls", root)
        assert Counter(one.label for one in samples) == {"lymphocyte": 30, "tumor": 1}
        assert ("re-encoded" in DATASETS.get("nucls")().caveats(samples)[0]) == (suffix == "jpg")
        chosen.append({one.origin.partition("#")[2] for one in samples})
    assert chosen[0] == chosen[1]
    opened, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or real(path))
    assert len({load(one).tobytes() for one in samples}) == 31
    assert len(opened) == 1


def test_a_field_is_labelled_where_one_class_has_70_percent():
    for left, kinds in enumerate(
        [
            ["sTIL"] * 7 + ["tumor_any"] * 3 + ["AMBIGUOUS"] * 5,
            ["tumor_any"] * 9 + ["sTIL"] * 4,
            ["AMBIGUOUS"],
        ]
    ):
        field("nucls", [(10 + 10 * n, 10, kind) for n, kind in enumerate(kinds)], left=1000 * left)
    bench.add_dataset("nucls-fields", "nucls")
    summary = bench.describe_dataset("nucls-fields")
    assert summary.classes == {"tumor": 0, "lymphocyte": 1, "stroma": 0}
    assert "derived" in summary.caveats[0]


@pytest.mark.parametrize("name", ["nucls", "nucls-fields"])
@pytest.mark.parametrize("edit", ["class", "picture"])
def test_an_edit_is_noticed(name, edit):
    table = field("nucls", THREE[:1])
    bench.add_dataset(name, "nucls")
    if edit == "class":
        table.write_text(table.read_text().replace("tumor_any", "sTIL"))
    else:
        toys.picture(1, side=200).save(f"nucls/rgb/{table.stem}.png")
    with pytest.raises(bench.BenchError, match="has changed"):
        open_dataset(DATASETS.get(name))


def test_a_moved_nucleus_is_noticed():
    field("nucls", THREE[:1])
    bench.add_dataset("nucls", "nucls")
    field("nucls", [(61, 50, "tumor_any")])
    with pytest.raises(bench.BenchError, match="has changed"):
        open_dataset(DATASETS.get("nucls"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda table, image: table.unlink(), "has no table"),
        (lambda table, image: table.write_text(HEADER), "lists no nucleus"),
        (lambda table, image: image.unlink(), "has no picture"),
        (lambda table, image: image.write_text("?"), "Cannot read"),
        (lambda table, image: image.rename(image.with_stem("1")), "Restore its name"),
        (lambda table, image: shutil.copy(image, image.with_suffix(".jpg")), "of one field"),
        (lambda table, image: Image.new("RGB", (100, 100)).save(image), "original size"),
        (lambda table, image: table.write_text(table.read_text().replace("sTIL", "TIL")), "line 3: 'TIL'"),
        (lambda table, image: table.write_text(table.read_text().replace(",51,", ",NA,")), "line 2: xmin"),
        (lambda table, image: shutil.copytree("nucls/QC", "nucls/noQC"), "Give one of them"),
        (lambda table, image: shutil.rmtree("nucls/QC/csv"), "should hold rgb/ and csv/"),
    ],
)
def test_a_damaged_copy_is_refused(damage, cause):
    table = field("nucls/QC", THREE)
    damage(table, Path(f"nucls/QC/rgb/{table.stem}.png"))
    with pytest.raises(bench.BenchError, match=cause):
        bench.add_dataset("nucls", "nucls")


def test_a_fetch_says_where_to_get_it(cli):
    done = cli("data", "fetch", "nucls")
    assert done.code == 2
    assert "10.1093/gigascience/giac037" in done.err
    assert "bench data add nucls PATH" in done.err


@pytest.mark.slow
def test_the_real_nuclei_and_fields_against_pandas(real_data):
    root = real_data / "nucls"
    tables = {file.stem: pd.read_csv(file, usecols=range(9)) for file in root.glob("csv/*.csv")}
    nuclei = pd.concat(tables, names=["field", "row"]).reset_index()
    nuclei["label"] = nuclei.super_classification.map(LABELS)
    fractions = pd.crosstab(nuclei.field, nuclei.label, normalize="index")
    expected = fractions[fractions.max(axis=1) > 0.7 - 1e-9].idxmax(axis=1).to_dict()
    assert {one.image.stem: one.label for one in listed("nucls-fields", root)} == expected
    assert len(expected) == 1240

    centres = (nuclei.xmin + nuclei.xmax) // 2, (nuclei.ymin + nuclei.ymax) // 2
    annotated = set(zip(nuclei.field, *centres, nuclei.label, strict=True))
    samples, places = listed("nucls", root), {}
    for one in samples:
        name, (x, y) = one.container.stem, map(int, one.origin.partition("#")[2].split(","))
        assert (name, x, y, one.label) in annotated
        assert (one.group, one.columns["hospital"]) == (name[:12], name[5:7])
        left, top, bottom, _ = (int(part.partition("-")[2]) for part in name.split("_")[2:])
        with Image.open(one.container) as image:
            scale = image.height / (bottom - top)
        places.setdefault(one.group, []).append((left + x / scale, top + y / scale, scale))
    for a, b in (pair for own in places.values() for pair in combinations(own, 2)):
        assert max(abs(a[0] - b[0]), abs(a[1] - b[1])) * a[2] > 46  # the sizes are rounded to whole pixels
    assert max(Counter((one.group, one.label) for one in samples).values()) == 30
    assert (len(samples), len(places)) == (7598, 124)
