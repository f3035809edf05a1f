"""Evaluators and splits from outside files: the manual's, and what they may get wrong."""

import dataclasses
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestCentroid

import bench
import toys
from bench.engine.job import Job
from bench.results.boards import boards
from bench.steps.evaluate import Evaluate
from bench.steps.pretrain import Pretrain

MANUAL = (Path(__file__).parents[3] / "docs/adding-a-protocol.md").read_text(encoding="utf-8")
BY_HOSPITAL = {"protocol.column": "hospital"}


@pytest.fixture(autouse=True)
def files(monkeypatch):
    toys.keep_floors(monkeypatch)
    for file, heading in {"folds.py": "Your own splits", "centroid.py": "Your own evaluator"}.items():
        text = MANUAL.split(f"## {heading}")[1].split("```python\n")[1].partition("```")[0]
        assert len(text.splitlines()) < 40
        Path(file).write_text(text)


def hospitals(name="lab", of=lambda group: "ABC"[group % 3], seed=0, tested=0, **info):
    listed = [
        dataclasses.replace(sample, columns={"hospital": of(int(sample.origin.split("/")[0]))})
        for sample in toys.samples(seed, groups=9, each=8, tested=tested)
    ]
    return toys.dataset(name, listed, **info)


def evaluator(classify, name="mine", **attributes):
    return bench.register(name)(type("Mine", (bench.Evaluator,), {"classify": classify} | attributes))


def guessing(self, task):
    return bench.Classified(np.full((len(task.split.test), task.classes), 1 / task.classes))


def test_the_manual_s_evaluator_agrees_with_scikit_learn_and_stands_beside_the_probe():
    probe, record = toys.run("vit-random", evaluation="./centroid.py,probe", out="results")
    planned = toys.graph("vit-random", evaluation="./centroid.py")
    [step] = toys.steps(planned, Evaluate)
    features, splits = np.load(planned.context.get(step.features)), planned.context.get(step.splits)
    labels = splits.manifest.labels
    for split, ours in zip(splits.folds, record.metrics["balanced_accuracy"].values, strict=True):
        theirs = (
            NearestCentroid()
            .fit(features[split.labelled], labels[split.labelled])
            .predict(features[split.test])
        )
        assert ours == pytest.approx(balanced_accuracy_score(labels[split.test], theirs))
    assert (record.setting, probe.setting) == ({"evaluation": "centroid"}, {"evaluation": "probe"})
    assert len(boards(bench.read_results("results"))) == 1


def test_its_settings_and_its_code_make_another_board_and_its_command_repeats_them():
    [first] = toys.run("vit-random", evaluation="./centroid.py")
    [warm] = toys.run("vit-random", evaluation="./centroid.py", settings={"centroid.temperature": 2})
    assert {"./centroid.py", "centroid.temperature=2.0"} <= set(shlex.split(warm.provenance.command))
    Path("centroid.py").write_text(Path("centroid.py").read_text().replace("-distances", "distances"))
    [edited] = toys.run("vit-random", evaluation="./centroid.py")
    assert edited.metrics["accuracy"].mean == pytest.approx(1 - first.metrics["accuracy"].mean)
    assert len(boards([first, warm, edited])) == 3


def test_an_evaluator_sees_only_the_labels_of_its_split_and_brings_its_metrics():
    seen = []

    def classify(self, task):
        seen.append(set(np.flatnonzero(task.labels >= 0)) == {*task.split.train, *task.split.validation})
        return guessing(self, task)

    mine = evaluator(classify, metrics={"top": lambda labels, p: p.max()}, main_metric="macro_f1")
    records = toys.run("vit-random", protocol="data-fraction", evaluation=mine)
    assert seen and all(seen)
    assert {(record.metrics["top"].mean, record.main_metric) for record in records} == {(0.5, "macro_f1")}


@pytest.mark.parametrize(
    ("classify", "cause"),
    [
        (lambda self, task: bench.Classified(np.ones((len(task.split.test), 2))), "no probabilities"),
        (lambda self, task: bench.Classified(np.full((3, 2), 0.5)), "shape"),
    ],
)
def test_an_evaluator_s_mistake_gives_no_score(classify, cause):
    with pytest.raises(bench.RunFailed, match=cause) as stop:
        toys.run("vit-random", evaluation=evaluator(classify))
    assert not stop.value.results


def test_every_group_is_tested_once_a_repeat_and_the_folds_are_scored_together():
    [record] = toys.run(toys.Linear, target=hospitals(seed=3), protocol="./folds.py")
    said = record.predictions
    assert len(record.metrics["balanced_accuracy"].values) == len(record.chosen["c"]) == 2
    for repeat, ours in enumerate(record.metrics["balanced_accuracy"].values):
        own = said.repeat == repeat
        assert sorted(said.tile[own]) == list(range(72))
        assert ours == pytest.approx(balanced_accuracy_score(said.label[own], said.predicted[own]))


def test_a_source_without_the_folds_tiles_is_pretrained_on_once():
    planned = toys.graph(toys.Linear, target=hospitals(seed=3), protocol="./folds.py")
    assert (len(toys.steps(planned, Pretrain)), len(toys.steps(planned, Evaluate))) == (1, 9)


@pytest.mark.parametrize("relation", ["itself", "ours", None])
def test_a_held_out_hospital_reaches_neither_the_classifier_nor_pretraining_nor_the_search(relation):
    source = target = hospitals(tested=1, cohort="ours")
    if relation != "itself":  # other patients of the same hospitals, in other letters
        listed = hospitals(of=lambda group: "abc"[group % 3], seed=5)().samples(None)
        source = toys.dataset(
            "pool", [dataclasses.replace(s, group=f"x{s.origin[0]}") for s in listed], cohort=relation
        )
    planned = toys.graph(
        toys.Linear, source, target, "./folds.py", settings=BY_HOSPITAL | {"search.factors": [1]}
    )
    get, [cell] = planned.context.get, planned.experiments[0].cells
    for name, fold in zip("ABC", cell.evaluation.folds, strict=True):
        splits, pretraining = get(fold.splits), fold.features.model
        column = splits.manifest.column("hospital")
        for split in splits.folds:
            assert set(column[split.test]) == {name}
            assert name not in column[[*split.train, *split.validation]]
        for step in (pretraining, pretraining.lr.probes[0].features.model):
            tiles = get(step.tiles)
            assert {value.upper() for value in tiles.manifest.column("hospital")[tiles.rows]} == set(
                "ABC"
            ) - {name}


def test_a_column_joins_the_fingerprint_only_where_it_is_used():
    def fingerprints(protocol, **options):
        targets = hospitals(), hospitals(of=lambda group: "ABC"[group // 3])
        runs = (toys.run("vit-random", target=one, protocol=protocol, **options) for one in targets)
        return {record.provenance.data["target"] for [record] in runs}

    assert len(fingerprints("transfer")) == 1
    assert len(fingerprints("./folds.py", settings=BY_HOSPITAL)) == 2


@pytest.mark.parametrize(
    ("split", "cause"),
    [
        (lambda target: target.hold_out(hospitl="A"), "Did you mean 'hospital'"),
        (lambda target: target.hold_out(hospital="D"), "Choose from: A, B, C"),
        (lambda target: target.in_folds([target.hold_out(hospital="A")] * 2), "same tiles"),
    ],
)
def test_a_mistaken_split_gives_no_score(split, cause):
    def run(self, study):
        for model, target in study.pairs():
            yield study.record(model, target, study.probe(model, split(target)))

    protocol = bench.register("mine")(type("Mine", (bench.Protocol,), {"version": 1, "run": run}))
    with pytest.raises(bench.RunFailed, match=cause):
        toys.run(toys.Linear, target=hospitals(seed=3), protocol=protocol)


def holding_out(*names):
    def run(self, study):
        for model, target in study.pairs():
            for number, name in enumerate(names):
                yield study.record(
                    model, target, study.probe(model, target.hold_out(hospital=name)), {"n": number}
                )

    return bench.register("mine")(type("Mine", (bench.Protocol,), {"version": 1, "run": run}))


def test_one_protocol_s_hold_outs_share_a_board_and_other_ones_do_not():
    lab = hospitals()
    ab, ac = (toys.run([toys.Linear, "vit-random"], lab, lab, holding_out("A", name)) for name in "BC")
    assert [len(board) for board in boards([*ab, *ac])] == [4, 4]
    assert not {record.identity for record in ab} & {record.identity for record in ac}


def test_the_source_s_fingerprint_is_that_of_the_tiles_that_were_pretrained_on():
    sources = hospitals("pool", seed=5), hospitals("pool", lambda group: "AAB"[group % 3], seed=5)
    first, second = (toys.run(toys.Linear, one, hospitals(), holding_out("A"))[0] for one in sources)
    assert first.cost.tiles > second.cost.tiles
    assert first.provenance.data["source"] != second.provenance.data["source"]
    [blind] = toys.run(toys.Linear, target=hospitals(seed=3), protocol=holding_out("A"))
    assert any("has no column hospital" in note for note in blind.notes)


def test_folds_train_on_all_other_groups_whatever_the_source():
    lab = hospitals()
    planned = toys.graph(toys.Linear, lab, lab, "./folds.py", settings=BY_HOSPITAL)
    repeats = [planned.context.get(step.splits).folds[0] for step in toys.steps(planned, Evaluate)]
    assert [len(split.train) + len(split.validation) for split in repeats] == [48] * 3
    assert toys.run(toys.Linear, lab, lab, holding_out("A"), evaluation="finetune")


def test_an_evaluator_can_spoil_nothing_for_the_next_repeat_or_evaluator():
    seen = []

    def classify(self, task):
        seen.append((hasattr(self, "used"), bool(task.features.any())))
        self.used, task.features.numpy()[:], task.split.train[:] = True, 0, 0
        return guessing(self, task)

    planned = toys.graph("vit-random", evaluation=evaluator(classify))
    [step] = toys.steps(planned, Evaluate)
    planned.context.get(step)
    assert seen == [(False, True)] * 2
    assert all(split.train.any() for split in planned.context.get(step.splits).folds)


def test_a_file_that_an_evaluator_reads_counts_by_its_content():
    text = Path("centroid.py").read_text().replace("-distances", 'float(open("sign").read()) * distances')
    Path("centroid.py").write_text(text)
    records = []
    for sign in ("-1", "1"):
        Path("sign").write_text(sign)
        records += toys.run("vit-random", evaluation="./centroid.py")
    assert sum(record.metrics["accuracy"].mean for record in records) == pytest.approx(1)
    assert len(boards(records)) == 2


def test_a_notebook_s_evaluator_has_one_board_in_a_run():
    mine = evaluator(guessing, __module__="a_notebook")
    assert len(boards(toys.run(["vit-random", toys.Linear], evaluation=mine))) == 1


def test_a_job_finds_a_config_that_lies_beside_its_plug_in(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("knobs.py").write_text("import bench\nclass Knobs(bench.Settings):\n    learning_rate: float = 0.5")
    Path("mine.py").write_text(
        "import bench, knobs, toys\n@bench.register('mine')\n"
        "class Mine(toys.Linear):\n    Config = knobs.Knobs"
    )
    data = str(Path(toys.__file__).with_name("toy_tiles.py"))
    planned = toys.graph("./mine.py", data, data, evaluation="./centroid.py")
    [step], _ = Job.of(toys.steps(planned, Evaluate), planned.context).opened()
    assert step.features.model.config.learning_rate == 0.5
