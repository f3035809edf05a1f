from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, roc_auc_score

import bench
import toys

pytestmark = pytest.mark.usefixtures("one_floor")


@pytest.fixture
def theirs():
    """Twelve patients with one label each, in a table that is in no order."""
    rows = []
    for number in np.random.default_rng(0).permutation(72):
        patient = number // 6
        toys.picture(number, red=patient % 2 or number % 5 == 0).save(f"{number}.png")
        rows.append(
            [f"{number}.png", ["-1", "+1"][patient % 2], f"Secret{patient}", f"=note {number}", number]
        )
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "comment", "predicted"])
    table.to_csv("tiles.csv", index=False)
    bench.add_dataset("mine", "tiles.csv")
    return table


def run(**options):
    return toys.run("colour-histogram", target="mine", out="results", **options)


def read(name):
    return pd.read_csv(f"out/{name}.csv", dtype={"label": str, "predicted": str})


def test_the_table_gives_the_record_s_scores_and_the_user_s_labels(cli, theirs, home):
    record, _ = run(evaluation="probe,knn", settings={"max_training_tiles": 60})
    (home / "cache").rename(home / "gone")
    assert cli("errors", "colour-histogram", "--target", "mine", "--out", "out").code == 0
    table = read("predictions")
    for repeat, rows in table.groupby("repeat"):
        kept = theirs[theirs["path"].isin(rows["path"])]
        assert len(kept) == 60
        assert (
            rows[["path", "label", "patient"]].values.tolist()
            == kept[["path", "label", "patient"]].values.tolist()
        )
        assert rows["table_predicted"].tolist() == kept["predicted"].tolist()
        patients = rows.groupby("patient").agg({"label": "first", "p_-1": "mean"})
        is_second = patients["label"] == "-1"
        scores = {
            "balanced_accuracy": balanced_accuracy_score(rows["label"], rows["predicted"]),
            "auc": roc_auc_score(rows["label"] == "-1", rows["p_-1"]),
            "balanced_accuracy_by_patient": balanced_accuracy_score(is_second, patients["p_-1"] > 0.5),
            "auc_by_patient": roc_auc_score(is_second, patients["p_-1"]),
        }
        assert {name: record.metrics[name].values[repeat] for name in scores} == pytest.approx(scores)
    assert table["comment"].str.startswith("'=").all()
    assert (
        read("confusion").values[:, 1:].tolist()
        == confusion_matrix(table["label"], table["predicted"]).tolist()
    )
    right = (table["label"] == table["predicted"]).groupby(table["patient"]).mean()
    assert dict(read("patients")[["patient", "accuracy"]].values) == pytest.approx(right.to_dict())
    assert Path("out/mistakes.png").exists()
    assert "Balanced by patient" in cli("show").out


def test_slides_are_listed_for_mil_and_nothing_private_is_published(theirs, monkeypatch):
    Path("mine.toml").write_text(f"extends = {toys.SUITE!r}\nfolds = 2\n[mil]\nleast_steps = 1\nepochs = 1")
    _, record = run(evaluation="mil", suite="mine.toml")
    with pytest.raises(bench.BenchError, match="pooling=attention") as several:
        bench.write_errors("colour-histogram", "out")
    lines = str(several.value).splitlines()
    bench.write_errors(
        next(lines[n - 1].strip() for n, line in enumerate(lines) if "=attention" in line), "out"
    )
    table = read("predictions").query("repeat == 0")
    assert dict(table[["slide", "label"]].values) == dict(theirs[["patient", "label"]].values)
    assert "comment" not in table
    assert roc_auc_score(table["label"] == "-1", table["p_-1"]) == pytest.approx(
        record.metrics["auc"].values[0]
    )
    monkeypatch.setattr("bench.publishing.adding.write_leaderboard", lambda **options: None)
    bench.add_to_leaderboard("results", "board")
    bundles = [ZipFile(file) for file in Path("board/records").iterdir()]
    assert bundles
    assert not any(b"Secret" in bundle.read(name) for bundle in bundles for name in bundle.namelist())
    assert not any(record.details for record in bench.read_results("board"))
    with pytest.raises(bench.BenchError, match="holds only bundles"):
        bench.write_errors("colour-histogram", "elsewhere", results="board")


def test_data_that_has_changed_and_the_user_s_own_files_are_refused(theirs):
    [record] = run(evaluation="few-shot", settings={"few_shot.shots": [1], "few_shot.episodes": 5})
    assert "auc_by_patient" not in record.metrics
    Path("out").mkdir()
    Path("out/patients.csv").write_text("mine")
    with pytest.raises(bench.BenchError, match="--overwrite"):
        bench.write_errors("colour-histogram", "out")
    theirs.iloc[1:].to_csv("tiles.csv", index=False)
    bench.add_dataset("mine", "tiles.csv")
    with pytest.raises(bench.BenchError, match="not as it was"):
        bench.write_errors("colour-histogram", "other")
