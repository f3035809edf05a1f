import json
import shutil
import subprocess
import sys
from io import StringIO
from pathlib import Path

import pytest
from rich.console import Console

from bench.results.record import Metric
from bench.results.terminal import print_pooled, print_validation
from made_up import record, saved


def printed(function, *arguments):
    function(Console(file=(file := StringIO()), width=160, markup=False), *arguments)
    return [line.split() for line in file.getvalue().splitlines()]


def ranked(lines):
    """Each row's name, score and seeds."""
    return [[line[1], line[2], line[5]] for line in lines if len(line) > 5 and line[0].isdecimal()]


def test_show_pools_the_seeds_into_one_row(cli):
    saved([record("x", 0.8), record("x", 0.82, seed=1), record("y", 0.6)])
    lines = [line.split() for line in cli("show").out.splitlines()]
    assert ranked(lines) == [["x", "81.0±0.0", "2"], ["y", "60.0±0.0", "1"]]
    rows = json.loads(cli("show", "--json", "--results", "results").out)
    assert [(row["rank"], row["name"], row["seeds"], row["score"]) for row in rows] == [
        (1, "x", 2, pytest.approx(0.81)),
        (2, "y", 1, pytest.approx(0.6)),
    ]


def test_show_needs_records(cli):
    assert [cli("show").code, cli("show", "--results", ".").code] == [2, 2]


def test_show_does_not_import_torch():
    saved([record("x", 0.8)])
    command = [sys.executable, "-X", "importtime", "-m", "bench", "show"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"numpy", "torch", "matplotlib"} == {"numpy"}


def test_a_run_is_pooled_with_the_other_seeds_of_its_own_rows_only():
    run = [record("x", 0.8)]
    saved([*run, record("x", 0.7, seed=1), record("x2", 0.9), record("x", 0.1, seed=1, target="b")])
    saved([record("x", 0.2, seed=2, provenance={fact: "other"}) for fact in ("code", "precision")])
    saved([record("x", 0.3, seed=2, variant={"k": 1}), record("x", 0.4, provenance={"device": "other"})])
    shutil.copytree("results", "copy")
    shutil.move("copy", "results")
    assert ranked(printed(print_pooled, run, Path("results"))) == [["x", "75.0±0.0", "2"]]


def test_bad_files_do_not_cost_a_run_its_table(capsys):
    cut, *_ = saved([record("x", 0.1, seed=2), record("x", 0.7, seed=1), record("x", 0.2, seed=3)])
    saved([record("x", 0.3, seed=3)], "results/other")
    cut.write_text("{")
    Path("results/s_p_x_folder.json").mkdir()
    assert ranked(printed(print_pooled, [record("x", 0.8)], Path("results"))) == [["x", "75.0±0.0", "2"]]
    assert cut.name in capsys.readouterr().err
    assert len(ranked(printed(print_pooled, [record("x", 0.8)], Path("nowhere")))) == 1


def test_variants_are_ordered_by_their_validation_score():
    def variant(k, test, validation, seed=0):
        return record("x", test, seed=seed, variant={"k": k}, validation=Metric.of([validation]))

    run = [variant(1, 0.9, 0.7), variant(1, 0.9, 0.5, seed=1), variant(2, 0.6, 0.65), record("y", 0.9)]
    lines = printed(print_validation, [*run, record("floor", 0.5, validation=Metric.of([0.9]))])
    assert [line[-3:] for line in lines if "(evaluation=probe)" in line] == [
        ["(k=2)", "65.0", "1"],
        ["(k=1)", "60.0", "2"],
    ]
    assert printed(print_validation, [record("y", 0.9)]) == []


def test_a_sweep_on_the_tuning_data_is_chosen_by_its_own_scores():
    config = {"suite": {"epochs": 8, "repeats": 2, "tuning": True}, "protocol": {}, "method": {}}
    tuned = record("x", 0.9, validation=Metric.of([0.7]), provenance={"config": config})
    assert printed(print_validation, [tuned]) == []


@pytest.mark.parametrize("command", [["show"], ["compare", "x", "floor"]])
def test_the_notes_explain_the_marks_that_are_shown_and_no_others(cli, command):
    saved([record("x", 0.6), record("floor", 0.7)])
    tables, _, notes = cli(*command, "--verbose").out.partition("\n- ")
    shown = {mark for mark in "†↓‡°¹" if mark in tables}
    assert {"¹", "°"} <= shown
    assert {mark for mark in "†↓‡°¹" if f"- {mark}: " in notes} == shown


@pytest.mark.parametrize("command", [["show"], ["compare", "x", "floor"]])
def test_two_lines_of_notes_stand_for_all(cli, command):
    notes = ["a: a copy. Scores on it are not comparable with published ones.", "A remark."]
    saved([record(name, 0.8, target=target, notes=notes) for name in ("x", "floor") for target in "ab"])
    brief, whole = (
        [line for line in cli(*command, *flag).out.splitlines() if line.startswith("- ")]
        for flag in ([], ["--verbose"])
    )
    assert len(brief) == 2 < len(whole)
    assert "¹ one seed" in brief[0]
    if command == ["show"]:
        assert ("not comparable" in brief[1], f"{len(whole)} notes" in brief[1]) == (True, True)
        assert "- A remark." in whole
