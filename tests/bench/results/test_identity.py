"""What shares a board as suites gain keys and evaluations, and what a record's main metric decides."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.evaluation.recipes import ProbeRecipe
from bench.results.boards import boards, titled
from bench.results.plots import plot
from bench.results.record import Metric, Record, bearing_on
from bench.results.tables import lay_out
from bench.suites.suite import Budget
from made_up import TILES, predictions, record, saved

V1 = Path(__file__).parents[2] / "stored" / "v1" / "results"


class LaterProbe(ProbeRecipe):
    centre: bool = True


class LaterBudget(Budget):
    flips: int = 2
    probe: LaterProbe = LaterProbe()


def with_suite(made, **keys):
    config = made.provenance.config | {"suite": made.provenance.config["suite"] | keys}
    return made.model_copy(update={"provenance": made.provenance.model_copy(update={"config": config})})


def test_a_new_suite_key_at_its_default_changes_no_identity(monkeypatch):
    [old] = bench.read_results(V1)
    before = old.identity
    monkeypatch.setattr("bench.results.record.Budget", LaterBudget)
    new = with_suite(old, **LaterBudget(**old.provenance.config["suite"]).model_dump(mode="json"))
    assert {"flips", "stain", "fast_features"} <= new.provenance.config["suite"].keys()
    assert old.identity == new.identity == before
    assert len(boards([old, new])) == 1


@pytest.mark.parametrize("budget", [Budget, LaterBudget])
@pytest.mark.parametrize("keys", [{"flips": 3}, {"stain": "macenko"}, {"probe": {"centre": False}}])
def test_a_key_at_another_value_has_its_own_board(monkeypatch, budget, keys):
    """Also for a release that does not know the key."""
    monkeypatch.setattr("bench.results.record.Budget", budget)
    old = record("x", 0.8)
    new = with_suite(old, **keys)
    assert new.identity != old.identity
    assert len(titled([old, new])) == 2


def test_a_record_of_version_1_is_written_back_as_it_was_and_counts_once():
    shutil.copytree(V1, "results")
    [old], [file] = bench.read_results("results"), V1.glob("*.json")
    assert (old.main_metric, old.validation) == ("balanced_accuracy", None)
    assert not {"main_metric", "validation"} & old.to_json().keys()
    assert {key: old.to_json()[key] for key in ("schema", "metrics")} == {
        "schema": 1,
        "metrics": json.loads(file.read_bytes())["metrics"],
    }
    [path] = saved([Record(**old.model_dump(exclude={"schema_version"})).with_predictions(old.predictions)])
    assert json.loads(path.read_bytes())["schema"] == 6
    assert [one.identity for one in bench.read_results("results")] == [old.identity]


def outside(method, score, name="vote", table=None, **changes):
    made = record(method, score, setting={"evaluation": name}, **changes)
    return with_suite(made, **{name: table or {"heads": 1, "code": "abc"}})


def test_an_outside_evaluation_is_bound_by_its_own_table_alone():
    vote, probe = outside("x", 0.7), record("x", 0.8)
    assert len(boards([vote, probe, outside("x", 0.6, "centroid")])) == 1
    assert with_suite(vote, knn={"ks": [3]}, finetune={"epochs": 1}).identity == vote.identity
    assert len(boards([probe, with_suite(vote, epochs=9)])) == 2
    for table in (
        {"heads": 2, "code": "abc"},
        {"heads": 1, "code": "new"},
        {"heads": 1, "code": "abc", "k": 1},
    ):
        found = boards([probe, vote, outside("y", 0.7, table=table)])
        assert sorted(map(len, found)) == [1, 2]


def test_what_bears_on_an_evaluation():
    keys = dict.fromkeys(["epochs", "vit.depth", "protocol.k", "probe.cs", "knn.ks", "vote.heads", "other.k"])
    common = {"epochs", "vit.depth", "protocol.k"}
    assert bearing_on("vote", keys, {}).keys() == common | {"vote.heads"}
    assert bearing_on("probe", keys, {}).keys() == common | {"probe.cs"}


def test_a_protocol_s_own_name_for_an_evaluation_is_bound_by_every_table():
    made = record("x", 0.8, setting={"evaluation": "linear"})
    assert with_suite(made, probe={"cs": [1.0]}).identity != made.identity


@pytest.fixture
def by_accuracy():
    """Nine tiles in ten are of one class. x gets only those right, and y 70% of each class."""
    labels = (np.arange(TILES) >= 0.9 * TILES).astype(int)
    right = {"x": labels == 0, "y": np.arange(TILES) % 10 < 7}
    board = [outside(n, predictions(labels, [right[n]] * 2), main_metric="accuracy") for n in right]
    extra = {"slide_auc": Metric.of([0.25, 0.25])}
    return [made.model_copy(update={"metrics": made.metrics | extra}) for made in board]


def test_tables_plots_and_compare_follow_the_main_metric(by_accuracy):
    [table] = lay_out("", by_accuracy).tables
    rows = [dict(zip(table.header, row.cells, strict=True)) for row in table.rows]
    assert table.header[2] == "Accuracy"
    assert [
        [row[key] for key in ("Rank", "Method", "Accuracy", "Balanced", "slide_auc")] for row in rows
    ] == [
        ["1", "x", "90.0±0.0", "50.0±0.0", "25.0±0.0"],
        ["2", "y", "70.0±0.0", "70.0±0.0", "25.0±0.0"],
    ]
    assert rows[0]["95% CI°"] == "88.7-91.3¹"
    [axes] = plot("", by_accuracy).axes
    assert axes.get_xlabel().startswith("Accuracy")
    assert [bars[0].get_xdata()[0] for bars in axes.containers] == pytest.approx([90, 70])
    [found] = bench.compare("x", "y", by_accuracy)
    assert (found.metric, found.better, found.difference) == ("accuracy", "x", pytest.approx(0.2))


def test_the_csv_keeps_each_metric_under_its_name(by_accuracy):
    saved(by_accuracy)
    bench.write_leaderboard()
    first = next(csv.DictReader(Path("leaderboard/scores.csv").read_text("utf-8").splitlines()))
    keys = ("score", "accuracy", "balanced_accuracy", "metric_slide_auc")
    assert (first["main_metric"], [float(first[key]) for key in keys]) == ("accuracy", [0.9, 0.9, 0.5, 0.25])


def test_no_table_ranks_by_two_metrics():
    assert len(boards([record("x", 0.8), record("y", 0.7, main_metric="accuracy")])) == 2


def test_the_main_metric_must_be_one_that_has_an_interval():
    with pytest.raises(ValueError, match="main_metric"):
        record("x", 0.8, main_metric="top", metrics={"top": Metric.of([0.5])})
