import json
import sys
from pathlib import Path

import pytest

import bench
import toys


@pytest.fixture
def added():
    for number in range(4):
        Path("tiles", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        toys.picture(number).save(f"tiles/{'ab'[number % 2]}/{number}.png")
    bench.add_dataset("mine", "tiles")


def test_it_reports_each_subject_and_a_dataset_that_has_moved(cli, added):
    done = cli("doctor")
    assert done.code == 0
    for text in ("training precision", "OpenSlide", "free", "mine: 4 tiles", "Not added", "pcam"):
        assert text in done.out
    Path("tiles").rename("elsewhere")
    assert any("is gone" in finding.text for finding in bench.doctor())


def test_each_fault_is_found_beside_the_others(cli, added, home, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    (home / "datasets/mine.json").write_text("{")
    done = cli("doctor", "--json")
    faults = {finding["subject"] for finding in json.loads(done.out) if finding["state"] == "fault"}
    assert (done.code, faults) == (1, {"OpenSlide", "Datasets"})


def test_a_home_that_cannot_be_made_is_a_fault(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("BENCH_HOME", "file/home")
    assert any(f.state == "fault" and "Set BENCH_HOME" in f.text for f in bench.doctor())


def test_a_removed_dataset_is_forgotten_and_keeps_its_images(cli, added):
    assert "Did you mean 'mine'" in cli("data", "remove", "mien").err
    assert cli("data", "remove", "../own/mine").code == 2
    assert cli("data", "remove", "Mine").code == 0
    assert "mine" not in cli("list", "datasets").out.split()
    assert cli("data", "info", "mine").code == 2
    assert len(list(Path("tiles").rglob("*.png"))) == 4


def test_adding_again_keeps_the_patients_until_the_dataset_is_removed(cli, added):
    Path("patients.csv").write_text("slide,patient\n0,A\n1,A\n2,B\n3,B\n")
    bench.add_dataset("mine", "tiles", group=r"(\d)\.png", patients="patients.csv", cohort="trial")
    assert "Keeping --group" in cli("data", "add", "mine", "tiles").err
    summary = bench.describe_dataset("mine")
    assert (summary.groups, summary.info.group_kind, summary.info.cohort) == (2, "patient", "trial")
    bench.remove_dataset("mine")
    bench.add_dataset("mine", "tiles")
    assert not bench.describe_dataset("mine").groups


def test_the_empty_folder_of_an_unmounted_drive_counts_as_gone(cli, added):
    Path("tiles").rename("elsewhere")
    Path("tiles").mkdir()
    done = cli("data", "info", "mine")
    assert (done.code, "is gone" in done.err) == (0, True)
