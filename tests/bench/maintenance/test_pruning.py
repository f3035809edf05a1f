import json
import os
import re
import time

import pytest

import bench
import toys
from bench.cache import cached, lock_of


def entry(step, name, days=0):
    folder = cached(
        step, {"name": name}, lambda folder: (folder / "out").write_bytes(bytes(5000)), subject=name
    )
    os.utime(folder / "entry.json", (time.time() - days * 86400,) * 2)
    return folder


def left():
    return {entry.subject for entry in bench.cache_entries()}


def test_the_listing_names_what_a_run_left_and_adds_up(cli, home):
    toys.run("mae")
    assert re.search(r"pretraining .* mae on toy", cli("cache", "list").out)
    listed = json.loads(cli("cache", "--json").out)
    assert sum(e["bytes"] for e in listed) == sum(file.stat().st_size for file in home.glob("cache/*/*/*"))
    assert {e["folder"] for e in listed} == set(map(str, home.glob("cache/*/*/")))
    assert f"{len(listed)} entries" in cli("cache").out


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        ([], {"old features"}),
        (["--dry-run", "--step", "all"], set()),
        (["--older-than", 0, "--of", "New"], {"new features"}),
        (["--older-than", 0], {"old features", "new features"}),
        (["--step", "Pretraining,tiles"], {"weights", "tiles"}),
        (["--step", "all", "--older-than", 45], {"tiles"}),
    ],
)
def test_what_is_pruned(cli, options, gone):
    entry("features", "old features", 40)
    entry("features", "new features", 1)
    entry("pretraining", "weights", 40)
    entry("tiles", "tiles", 50)
    before = left()
    assert cli("cache", "prune", *options).code == 0
    assert before - left() == gone


def test_use_keeps_an_entry():
    entry("probe", "used", 40)
    cached("probe", {"name": "used"}, None)
    assert bench.prune_cache() == []


def test_a_damaged_entry_goes_and_one_being_built_stays():
    (entry("probe", "damaged") / "out").write_text("")
    busy = entry("features", "busy", 40)
    with lock_of(busy):
        assert [(e.step, e.state) for e in bench.prune_cache()] == [("probe", "damaged")]
    assert left() == {"busy"}


@pytest.mark.parametrize("options", [["--step", "feature"], ["--older-than", "-1"], ["--older-than", "nan"]])
def test_a_mistake_removes_nothing(cli, options):
    entry("features", "old", 40)
    assert (cli("cache", "prune", *options).code, left()) == (2, {"old"})


@pytest.mark.parametrize(
    "place", ["features/uni_v1", "probe/uni.partial", "tiles/" + "0123abcd" * 4, "knn/v1.2/deep", None]
)
def test_files_that_bench_did_not_write_stay(cli, home, place):
    ours, other = entry("features", "ours"), entry("features", "other")
    (ours / ".DS_Store").touch()
    (entry("probe", "lost its list") / "entry.json").unlink()
    (home / "cache/knn" / f"{ours.name}.partial").mkdir(parents=True)
    mine = (home / "cache" / place if place else other) / "slide1.pt"
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    assert cli("cache", "prune", "--step", "all", "--older-than", 0).code == 0
    assert mine.read_text() == "mine"
    assert [e.subject for e in bench.cache_entries()] == ([] if place else ["other"])
