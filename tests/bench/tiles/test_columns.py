"""The manifest keeps a dataset's other columns."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bench
import toys
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset
from layouts import save

SITES = ["St Mary", "st  mary", "ST MARY", "St Mary", "Oslo", "NA", "", "#N/A"]
PATIENTS = ["7", "007", "patient_7", "7", "8", "8", "9", "9"]
DOSES = ["1", "1.0", "1", "2", "2", "2.5", "2.50", "2"]


def write_table(**columns):
    columns = {"path": [f"tiles/{name}.png" for name in "abcdefgh"], "label": "xyxyxyxy"} | columns
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path("lab.csv").write_text("\n".join(map(",".join, rows)))


def add_table(**columns):
    for number, name in enumerate("abcdefgh"):
        save(f"tiles/{name}.png", number, side=8)
    write_table(**columns)
    bench.add_dataset("lab", "lab.csv")
    return manifest()


def manifest():
    return open_dataset(DATASETS.get("lab")).manifest


def in_order(found, name):
    return found.column(name)[np.argsort(found.origins)].tolist()


def test_a_table_keeps_its_other_columns_with_one_spelling_of_each_value():
    found = add_table(**{"Sending Site": SITES}, patient=PATIENTS, dose=DOSES)
    assert list(found.columns) == ["sending_site", "patient", "dose"]
    assert in_order(found, " sending  SITE") == [*["St Mary"] * 4, "Oslo", "", "", ""]
    assert in_order(found, "dose") == ["1", "1", "1", "2", "2", "2.5", "2.5", "2"]
    assert in_order(found, "Group") == in_order(found, "patient") == list("77778899")
    assert in_order(found.take(found.groups == "8"), "sending_site") == ["Oslo", ""]
    with pytest.raises(bench.BenchError, match="Did you mean 'dose'"):
        found.column("doses")


@pytest.mark.parametrize("others", [{}, {"patient": PATIENTS}])
def test_slides_are_a_column_whether_or_not_they_are_the_groups(others):
    found = add_table(wsi=["1", "slide_1", "2", "2", "3", "3", "4", "4.svs"], **others)
    assert in_order(found, "slide") == list("11223344")


def test_editing_a_column_needs_no_new_add_and_moves_no_fingerprint(home):
    before = add_table(patient=PATIENTS)
    registration = (home / "datasets/lab.json").read_bytes()
    write_table(patient=PATIENTS, site="uuuuvvvv")
    assert in_order(manifest(), "site") == list("uuuuvvvv")
    assert (manifest().fingerprint, manifest().to_json()) == (before.fingerprint, before.to_json())
    assert (home / "datasets/lab.json").read_bytes() == registration


def test_the_fields_of_a_template_are_columns_while_the_folder_is_there():
    for number, path in enumerate(["oslo/x/a.png", "oslo/y/b.png", "rome/x/c.png"]):
        save(f"lab/{path}", number, side=8)
    bench.add_dataset("lab", "lab", template="{Hospital}/{label}/*")
    assert list(manifest().columns) == ["hospital"]
    assert in_order(manifest(), "hospital") == ["oslo", "oslo", "rome"]
    shutil.rmtree("lab")
    assert (len(manifest()), manifest().columns) == (3, {})


def test_a_plug_in_may_give_a_column_for_some_samples():
    plain = toys.samples()
    listed = [replace(one, columns={"Scanner": "A"}) if one.label == "red" else one for one in plain]
    found = open_dataset(toys.dataset("toy", listed)).manifest
    assert np.array_equal(
        found.column("scanner"), np.where(found.labels == found.classes.index("red"), "A", "")
    )
    assert found.fingerprint == open_dataset(toys.dataset("toy", plain)).manifest.fingerprint
    assert len(set(listed)) == len(listed)


def test_info_lists_the_columns(cli):
    add_table(site=SITES, patient=PATIENTS)
    assert json.loads(cli("data", "info", "lab", "--json").out)["columns"] == {
        "site": 2,
        "patient": 3,
        "hospital": 2,
    }
    assert "site (2), patient (3)" in cli("data", "info", "lab").out
