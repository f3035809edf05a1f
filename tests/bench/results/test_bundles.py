import gzip
import json
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

import bench
from bench import limits
from bench.results.files import write_bundle
from made_up import TILES, record, saved, scoring

BUNDLE, PUBLISHED = Path("all.records.zip"), Path("leaderboard/records")
SWEPT = {"setting": {"share": 1}, "sweep": bench.Sweep(across="share")}
STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    monkeypatch.setattr("bench.publishing.adding.write_leaderboard", lambda **options: None)


def rewrite(member, change):
    with ZipFile(BUNDLE) as bundle:
        members = {name: bundle.read(name) for name in bundle.namelist()}
    with ZipFile(BUNDLE, "w") as bundle:
        for name, content in members.items():
            bundle.writestr(name, change(content) if name.endswith(member) else content)


def held(folder=PUBLISHED):
    return sorted(
        (one.method, one.provenance.seed, one.metrics["accuracy"].mean, bool(one.predictions))
        for one in bench.read_results(folder)
    )


def test_every_column_comes_back_whole():
    wide = np.array([-1, 127, 128, 255, 32_768, 2**31 - 1])
    said = replace(
        scoring(0.5),
        group=wide[np.arange(2 * TILES) % TILES % 6],
        links={"other": np.arange(TILES)[::-1] - 1},
        probabilities=np.random.default_rng(0).random((2 * TILES, 2)),
        hospital=np.zeros(2 * TILES, np.int64),
    )
    write_bundle(BUNDLE, [record("x", 0.5).with_predictions(said)])
    [read] = bench.read_results(".")
    for name in ("repeat", "tile", "group", "label", "predicted", "probabilities", "hospital"):
        assert np.array_equal(getattr(read.predictions, name), getattr(said, name)), name
    assert np.array_equal(read.predictions.links["other"], said.links["other"])


def test_shared_columns_are_stored_once_and_the_bytes_do_not_vary():
    records, members = [record("x", 0.5 + seed / 10, seed=seed) for seed in range(4)], []
    for count in (1, 4):
        write_bundle(BUNDLE, records[:count])
        members.append(len(ZipFile(BUNDLE).namelist()))
    assert members[1] - members[0] == 3
    before = BUNDLE.read_bytes()
    write_bundle(BUNDLE, bench.read_results(".")[::-1])
    assert BUNDLE.read_bytes() == before


def swapped(lines):
    return b"".join(lines.splitlines(keepends=True)[::-1])


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        (".jsonl", swapped, "line 1, has scores that the predictions"),
        (".jsonl", lambda lines: lines.partition(b"\n")[2], "is damaged"),
        (
            ".jsonl",
            lambda lines: lines.partition(b"\n")[0] + b'\n{"schema": 99}',
            "line 2, has format version",
        ),
        (".json", lambda text: text.replace(b'"format": 2', b'"format": 99', 1), "has format version 99"),
        (".json", lambda text: text.replace(b'"label"', b'"other"'), "line 1, is damaged"),
        (".npy", lambda array: array[:-1], "is damaged"),
    ],
)
def test_a_bundle_that_was_edited_is_named(member, change, message):
    write_bundle(BUNDLE, [record("x", 0.5), record("x", 0.6, seed=1)])
    rewrite(member, change)
    with pytest.raises(bench.BenchError, match=f"{BUNDLE}.*{message}"):
        bench.read_results(".")


def test_a_bundle_that_is_cut_short_or_unfolds_past_the_limit_is_refused(monkeypatch):
    write_bundle(BUNDLE, [record("x", 0.5, seed=seed) for seed in range(9)])
    once = sum(member.file_size for member in ZipFile(BUNDLE).infolist())
    monkeypatch.setattr(limits, "RECORD_BYTES", limits.RECORD_BYTES._replace(most=once))
    with pytest.raises(bench.BenchError, match="more than the limit"):
        bench.read_results(".")
    with pytest.raises(bench.BenchError, match="more than the limit"):
        write_bundle(Path("other.records.zip"), [record("x", 0.5, seed=seed) for seed in range(9)])
    BUNDLE.write_bytes(BUNDLE.read_bytes()[:-30])
    with pytest.raises(bench.BenchError, match="is damaged"):
        bench.read_results(".")


def test_each_row_has_one_file_which_takes_its_new_seeds():
    saved([record("x", 0.5), record("x", 0.7, variant={"k": 1})])
    bench.add_to_leaderboard("results")
    saved([record("x", 0.6, seed=1, provenance={"device": "another"})], "later")
    bench.add_to_leaderboard("later")
    assert held() == [("x", 0, 0.5, True), ("x", 0, 0.7, True), ("x", 1, 0.6, True)]
    assert [file.suffix for file in PUBLISHED.iterdir()] == [".zip", ".zip"]


def test_replacing_one_record_of_a_version_1_bundle_loses_no_other():
    [old] = STORED.glob("v1/results/*.json")
    swept = [record("x", 0.5, seed=seed, **SWEPT) for seed in (0, 1)]
    lines = [json.loads(old.read_bytes()), *(one.to_json() for one in swept)]
    PUBLISHED.mkdir(parents=True)
    (PUBLISHED / "s_p_x.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, lines)).encode()))
    before = [one.to_json() for one in bench.read_results(PUBLISHED)]
    saved([new := record("x", 0.7, seed=1, **SWEPT)])
    bench.add_to_leaderboard("results")
    after = [one.to_json() for one in bench.read_results(PUBLISHED)]
    assert (len(after), [one in after for one in (*before, new.to_json())]) == (3, [True, True, False, True])
    assert [file.parts[2] for file in PUBLISHED.rglob("*.gz")] == [".replaced"]


def test_predictions_that_a_successor_lacks_are_kept_aside():
    swept = record("x", 0.5, **SWEPT)
    saved([swept], PUBLISHED), saved([swept.with_predictions(None)])
    bench.add_to_leaderboard("results")
    assert held() == [("x", 0, 0.5, False)]
    assert held(next(PUBLISHED.glob(".replaced/*"))) == [("x", 0, 0.5, True)]


def test_only_a_large_sweep_goes_without_its_predictions(monkeypatch):
    monkeypatch.setattr("bench.publishing.adding.SWEEP_PREDICTIONS", TILES)
    noise = {"protocol": "noise", "sweep": bench.Sweep(across="severity", baseline=0)}
    evidence = record("mae", 0.7, setting={"evaluation": "probe", "severity": 2}, **noise)
    saved([record("ranked", 0.5), record("swept", 0.6, **SWEPT), evidence])
    bench.add_to_leaderboard("results")
    assert held() == [("mae", 0, 0.7, True), ("ranked", 0, 0.5, True), ("swept", 0, 0.6, False)]


def test_a_bare_twin_does_not_take_the_place_of_a_record_with_predictions():
    whole, other = record("x", 0.5), record("y", 0.6)
    saved([whole])
    bench.add_to_leaderboard("results")
    lines = "\n".join(json.dumps(one.to_json()) for one in (whole, other))
    (PUBLISHED / "both.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    saved([other], "later")
    bench.add_to_leaderboard("later")
    assert held() == [("x", 0, 0.5, True), ("y", 0, 0.6, True)]
