"""Reruns with other code, precision or device, and settings that cannot move a score."""

import json
from pathlib import Path

import pytest

import bench
import toys
from bench.results.boards import boards, titled
from bench.results.files import write_bundle
from bench.results.pooling import pool_seeds
from bench.results.ranking import Rankings
from made_up import record, saved

UNTRAINED = {"parameters": 1, "tiles": 0, "steps": 0, "seconds": 0}


def made(score, seed=0, method="x", target="a", evaluation="probe", **provenance):
    cost = {"cost": UNTRAINED} if method == "floor" else {}
    setting = {"evaluation": evaluation}
    return record(method, score, target=target, seed=seed, provenance=provenance, setting=setting, **cost)


def rows(*records):
    saved(records)
    [board] = boards(bench.read_results("results"))
    found = pool_seeds(board)
    assert len({(result.name, result.first.target, result.setting) for result in found}) == len(found)
    return sorted((round(result.score, 6), len(result.records)) for result in found)


@pytest.mark.parametrize("fact", ["code", "precision", "device"])
def test_a_rerun_of_one_seed_stands_beside_the_earlier_run(fact):
    assert rows(made(0.6), made(0.7, seed=1), made(0.9, **{fact: "other"})) == [(0.65, 2), (0.9, 1)]
    assert len(bench.read_results("results").to_frame()) == 3


@pytest.mark.parametrize("fact", ["code", "precision"])
def test_only_runs_of_equal_code_and_precision_are_averaged(fact):
    assert rows(made(0.6), made(0.8, seed=1, **{fact: "other"})) == [(0.6, 1), (0.8, 1)]


def test_seeds_of_several_devices_are_averaged():
    assert rows(made(0.6), made(0.8, seed=1, device="other")) == [(0.7, 2)]


@pytest.mark.parametrize(
    ("evaluation", "expected"), [("probe", [(0.7, 2)]), ("finetune", [(0.6, 1), (0.8, 1)])]
)
def test_precision_matters_only_where_something_is_trained(evaluation, expected):
    common = {"method": "floor", "evaluation": evaluation}
    assert rows(made(0.6, **common), made(0.8, seed=1, precision="bf16", **common)) == expected


@pytest.mark.parametrize("fact", ["code", "device"])
def test_a_rerun_with_the_same_weights_and_scores_counts_once(fact):
    assert rows(made(0.6), made(0.8, seed=1), made(0.6, **{fact: "other"})) == [(0.7, 2)]


def test_no_mean_over_cells_joins_two_versions_of_the_code():
    others = [made(0.5, method="y"), made(0.5, method="y", target="b", precision="bf16")]
    others += [made(0.5, method="z"), made(0.5, method="z", target="b"), made(0.5, method="w", target="b")]
    [overall] = Rankings([made(0.6), made(0.8, target="b", code="other"), *others]).overall
    assert [row.name for row in overall.ranking.rows] == ["y", "z"]


def test_a_rerun_that_differs_for_no_known_cause_keeps_the_earlier_files():
    assert rows(made(0.6), made(0.7), made(0.8), made(0.8)) == [(0.8, 1)]
    kept = [json.loads(file.read_bytes()) for file in Path("results").rglob("*.json")]
    assert sorted(one["metrics"]["accuracy"]["mean"] for one in kept) == [0.6, 0.7, 0.8]
    assert len(list(Path("results").rglob("*.npz"))) == 3


@pytest.mark.parametrize(
    "edit",
    [
        lambda one: one["notes"].append("Scanner B was out of focus."),
        lambda one: one["interval"].update(margin=0.5),
        lambda one: one["cost"].update(seconds=99),
        lambda one: one["provenance"].update(command="bench run --method mine.py"),
    ],
    ids=["notes", "interval", "seconds", "command"],
)
def test_a_rerun_keeps_a_copy_of_a_record_that_was_edited_by_hand(edit):
    [path] = saved([made(0.6)])
    original, content = path.read_bytes(), json.loads(path.read_bytes())
    edit(content)
    path.write_text(json.dumps(content))
    saved([made(0.6)])
    assert path.read_bytes() == original
    assert [json.loads(file.read_bytes()) for file in Path("results/.replaced").rglob("*.json")] == [content]


def test_a_rerun_at_another_commit_keeps_no_copy():
    saved([made(0.6), made(0.6), made(0.6, commit="later")])
    assert not Path("results/.replaced").exists()


def test_adding_a_sweep_again_keeps_a_copy_of_a_bundle_that_was_edited_by_hand():
    sweep = {"setting": {"evaluation": "probe", "fraction": 0.1}, "sweep": {"across": "fraction"}}
    saved([record("x", 0.6, **sweep)])
    bench.add_to_leaderboard("results")
    bench.add_to_leaderboard("results")
    [bundle] = Path("leaderboard").rglob("*.zip")
    write_bundle(bundle, [record("x", 0.6, notes=["my note."], **sweep)])
    edited = bundle.read_bytes()
    bench.add_to_leaderboard("results")
    assert [file.read_bytes() for file in bundle.parent.glob(".replaced/*/*.zip")] == [edited]


def test_compare_takes_each_version_and_also_sets_two_against_each_other(cli):
    saved([made(0.9, code="new"), made(0.7, code="old"), made(0.6, method="y")])
    found = {c.a: c.difference for c in bench.compare("x", "y")}
    assert found == pytest.approx({"x (code=new)": 0.3, "x (code=old)": 0.1})
    [old] = bench.compare("x (code=old)", "y")
    assert (old.difference, old.mixed_code) == (pytest.approx(0.1), ("x (code=old)",))
    assert [c.difference for c in bench.compare("x", "x")] == pytest.approx([0.2])
    assert cli("compare", "x", "y").code == 0


def test_one_s_own_run_is_not_averaged_with_published_seeds_of_other_code():
    saved([made(0.9, code="new")])
    saved([made(0.5), made(0.5, seed=1), made(0.6, method="y")], "leaderboard/records")
    assert [(c.a, round(c.difference, 6)) for c in bench.compare("x", "y")] == [("x", 0.3)]


def test_runs_in_two_precisions_are_both_saved(monkeypatch):
    toys.keep_floors(monkeypatch, "colour-histogram")
    ran = [toys.run(toys.Linear, precision=precision, out="results")[0] for precision in ("fp32", "bf16")]
    kept = bench.read_results("results")
    assert {r.provenance.weights for r in kept if not r.floor} == {r.provenance.weights for r in ran}
    assert len(kept) == 3


@pytest.mark.parametrize(
    ("settings", "moved"),
    [
        ({"finetune.epochs": 1}, {"finetune"}),
        ({"knn.ks": "3"}, {"knn"}),
        ({"probe.cs": "1"}, {"probe"}),
        ({"fast_features": True}, {"probe", "knn"}),
        ({"search.length": 0.5}, set()),
        ({"repeats": 1}, {"probe", "knn", "finetune"}),
    ],
)
def test_a_setting_moves_only_the_evaluations_that_it_can_change(monkeypatch, settings, moved):
    toys.keep_floors(monkeypatch)
    [before] = titled(toys.run(toys.Linear, evaluation="probe,knn,finetune", out="results"))
    after = toys.run(toys.Linear, evaluation="probe,knn,finetune", out="results", settings=settings)
    assert {record.setting["evaluation"] for record in after if record.provenance.changes} == moved
    found = titled(bench.read_results("results"))
    assert len(found.pop(before)) == 3
    assert [{r.setting["evaluation"] for r in board} for board in found.values()] == (
        [moved] if moved else []
    )


def test_the_probe_s_penalties_move_every_evaluation_through_a_search(monkeypatch):
    toys.keep_floors(monkeypatch)
    runs = [{"search.factors": "1"}, {"search.factors": "1", "probe.cs": "1"}]
    assert len(boards(toys.run(toys.Linear, evaluation="knn", settings=run)[0] for run in runs)) == 2


def test_an_edit_of_the_suite_s_file_moves_only_its_own_evaluation(monkeypatch):
    toys.keep_floors(monkeypatch)
    for ks in (3, 5):
        Path("mine.toml").write_text(f"extends = {toys.SUITE!r}\nknn.ks = [{ks}]")
        toys.run(toys.Linear, suite="mine.toml", evaluation="probe,knn", out="results")
    found = titled(bench.read_results("results")).values()
    assert sorted(sorted(r.setting["evaluation"] for r in board) for board in found) == [
        ["knn"],
        ["knn", "probe"],
    ]
