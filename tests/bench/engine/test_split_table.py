"""`bench data split` writes the splits that a run uses."""

import json
from pathlib import Path

import pandas as pd
import pytest

import bench
import toys

UNSPLIT = toys.dataset("unsplit", toys.samples(seed=1, tested=0))
SETTINGS = {"folds": 4, "split_seed": 3, "max_training_tiles": 70}


@pytest.mark.parametrize(("source", "design"), [(None, "4-fold"), (UNSPLIT, "fixed test part")])
def test_its_test_rows_are_those_of_a_runs_predictions(one_floor, source, design):
    summary = bench.write_splits(UNSPLIT, "splits.csv", suite=toys.SUITE, source=source, settings=SETTINGS)
    table = pd.read_csv("splits.csv")
    assert (summary.design[: len(design)], summary.rows, summary.repeats) == (design, len(table), 2)
    assert (table.groupby(["repeat", "fold", "group"]).part.nunique() == 1).all()
    assert (set(table.part), table.fold.max() + 1) == ({"train", "val", "test"}, summary.folds)

    request = {"source": source or toys.TOY, "target": UNSPLIT, "settings": SETTINGS}
    toys.run("colour-histogram", out="results", **request)
    [record] = bench.read_results("results")
    planned = toys.graph("colour-histogram", **request)
    manifest, stored = planned.context.get(planned.targets[0].tiles).manifest, record.predictions
    labels = [toys.INFO.classes[label] for label in stored.label]
    tested = table[table.part == "test"]
    assert sorted(zip(tested.repeat, tested.path, tested.label, strict=True)) == sorted(
        zip(stored.repeat, manifest.origins[stored.tile], labels, strict=True)
    )


def test_the_command_keeps_text_and_files(cli):
    rows = [f"{n}.png,{'=A1' if n % 2 else 'é, b'},00{n // 2}" for n in range(8)]
    for number in range(8):
        toys.picture(number).save(f"{number}.png")
    own = "\n".join(["path,label,patient", *rows]).replace("é, b", '"é, b"')
    Path("mine.csv").write_text(own, "utf-8")
    bench.add_dataset("mine", "mine.csv")
    split = ("data", "split", "mine", "--suite", toys.SUITE, "--out")
    assert "cross-validation by patient" in cli(*split, "splits.csv").out
    assert json.loads(cli(*split, "splits.csv", "--json").out)["file"] == "splits.csv"
    table = pd.read_csv("splits.csv", dtype=str)
    assert (set(table.label), set(table.group)) == ({"'=A1", "é, b"}, {"000", "001", "002", "003"})
    assert cli(*split, "splits.csv", "--set", "repeats=1").code == 2
    assert cli(*split, "splits.csv", "--set", "repeats=1", "--overwrite").code == 0
    assert set(pd.read_csv("splits.csv").repeat) == {0}
    assert cli(*split, "mine.csv", "--overwrite").code == 2
    assert Path("mine.csv").read_text("utf-8") == own
