"""Which tiles a cell tests on."""

import dataclasses

import numpy as np
import pytest

import bench
import toys
from bench.results.boards import boards
from bench.steps.evaluate import Evaluate
from bench.steps.pretrain import Pretrain
from bench.transforms.perturbation import Perturbation

pytestmark = pytest.mark.usefixtures("one_floor")


def lab(name="lab", tested=0, seed=3, **info):
    listed = [
        dataclasses.replace(sample, columns={"hospital": "ABC"[int(sample.origin[0]) % 3]})
        for sample in toys.samples(seed, groups=9, each=8, tested=tested)
    ]
    return toys.dataset(name, listed, group_kind="slide", **info)


def splits_of(source, target, method=toys.Linear, **options):
    planned = toys.graph(method, source, target, **options)
    cells = planned.experiments[0].cells
    assert not planned.experiments[0].error
    return [planned.context.get(cell.evaluation.target.folds[0]) for cell in cells]


def hospitals(splits, rows):
    return set(splits.manifest.column("hospital")[rows])


@pytest.mark.parametrize("target", [lab(), lab(tested=2, official_split=False)])
def test_the_design_belongs_to_the_cell_and_a_floor_stands_in_each(target):
    records = toys.run(toys.Linear, [toys.TOY, target], target, out="results")
    found = {(record.source, record.design): record for record in records}
    crossed, fixed = "5-fold cross-validation by slide", "fixed test part"
    assert set(found) == {("toy", crossed), ("lab", fixed), (None, crossed), (None, fixed)}
    for (_, design), record in found.items():
        assert np.array_equal(record.predictions.tile, found[None, design].predictions.tile)
    said = found["toy", crossed].predictions
    assert [sorted(said.tile[said.repeat == repeat]) for repeat in (0, 1)] == [list(range(72))] * 2
    assert found["lab", fixed].cost.tiles == 72 - len(set(found["lab", fixed].predictions.tile)) == 56
    assert [len(board) for board in boards(bench.read_results("results"))] == [4]


def test_another_source_of_the_run_changes_no_cell_s_design():
    target = lab()
    [alone], [beside, _] = splits_of(toys.TOY, target), splits_of([toys.TOY, target], target)
    assert alone.fingerprint == beside.fingerprint


def test_an_official_test_part_is_used_as_it_is():
    target = lab(tested=2)
    [splits] = splits_of([toys.TOY, target], target, "colour-histogram")
    assert splits.design == "official test part"
    assert [set(splits.manifest.groups[fold.test]) for fold in splits.folds] == [{"slide0", "slide1"}] * 2


def test_no_slide_of_a_cross_validated_target_is_pretrained_on():
    target = lab(tested=2, official_split=False, cohort="ours")
    listed = toys.changed(toys.samples(7, groups=12, each=4), split=None)
    planned = toys.graph(toys.Linear, toys.dataset("pool", listed, cohort="ours"), target)
    tiles = planned.context.get(toys.steps(planned, Pretrain)[0].tiles)
    assert set(tiles.manifest.groups[tiles.rows]) <= {"slide9", "slide10", "slide11"}


def test_each_hospital_is_tested_on_by_a_classifier_of_the_others():
    [splits] = splits_of(toys.TOY, lab(folds_by="hospital"))
    found = [(f.repeat, hospitals(splits, f.test), hospitals(splits, f.labelled)) for f in splits.folds]
    assert found == [(repeat, {name}, set("ABC") - {name}) for repeat in (0, 1) for name in "ABC"]


def test_tuning_hospitals_are_trained_on_and_never_scored():
    target = lab(tuning_hospitals=("B",))
    crossed, fixed = splits_of([toys.TOY, target], target)
    assert hospitals(crossed, crossed.tested) == {"A", "C"} >= hospitals(fixed, fixed.tested)
    assert all("B" in hospitals(crossed, fold.labelled) for fold in crossed.folds)
    assert toys.graph(toys.Linear, target=target).targets[0].values("hospital") == ["A", "C"]


@pytest.mark.parametrize("target", [lab(tuning_hospitals=("B",)), lab(tested=2)])
def test_a_tuning_suite_reads_no_tile_that_a_board_tests_on(target):
    [board], [tuning] = (splits_of(toys.TOY, target, settings={"tuning": on}) for on in (False, True))
    used = {row for fold in tuning.folds for row in (*fold.labelled, *fold.test)}
    assert used == set(range(72)) - set(board.tested) == set(tuning.tested)


@pytest.mark.parametrize("is_source", [False, True])
def test_a_target_without_tuning_data_is_refused_in_a_tuning_suite(is_source):
    target = lab()
    with pytest.raises(bench.BenchError, match="no tuning data"):
        toys.run(toys.Linear, target if is_source else toys.TOY, target, settings={"tuning": True})


def test_a_class_on_one_slide_is_named_and_does_not_count_against_the_encoder():
    listed = toys.samples(3, tested=0)
    listed[:4] = toys.changed(listed[:4], label="rare")
    [record] = toys.run(
        "colour-histogram", target=toys.dataset("lab", listed, classes=("blue", "red", "rare"))
    )
    assert record.recall["rare"].mean is None
    assert len(set(record.predictions.tile)) == len(listed) - 4
    assert any("rare rests on one group" in note for note in record.notes)


def test_one_class_cannot_be_a_target():
    with pytest.raises(bench.BenchError, match="two or more classes"):
        toys.run(
            "colour-histogram", target=toys.dataset("lab", toys.changed(toys.samples(tested=0), label="red"))
        )


def test_a_protocol_s_own_split_of_a_target_with_two_designs_gives_one_record():
    def run(self, study):
        for model, target in study.pairs():
            yield study.record(model, target, study.probe(model, target.hold_out(hospital="A")))

    protocol, target = (
        bench.register("mine")(type("Mine", (bench.Protocol,), {"version": 1, "run": run})),
        lab(),
    )
    planned = toys.graph("colour-histogram", [toys.TOY, target], target, protocol)
    assert (planned.experiments[0].error, len(toys.steps(planned, Evaluate))) == (None, 1)


def test_perturbed_and_rounded_tiles_meet_the_probe_of_their_own_fold():
    class Nothing(Perturbation):
        def change(self, images, chance):
            return images

    def run(self, study):
        for model, target in study.pairs():
            yield study.record(model, target, study.probe(model, target, Nothing(amount=0)))

    protocol = bench.register("mine")(type("Mine", (bench.Protocol,), {"version": 1, "run": run}))
    clean, same, exact, *_ = toys.run(
        "colour-histogram", target=lab(), protocol=["transfer", protocol, "fp16"]
    )
    for record in (same, exact):
        assert record.metrics["auc"].values == pytest.approx(clean.metrics["auc"].values)


def one_class_each(labels, each=16):
    """Tiles of pure noise."""
    listed = toys.samples(3, groups=len(labels), each=2 * each, tested=0)[::2]
    return [dataclasses.replace(s, label=toys.INFO.classes[labels[int(s.origin[0])]]) for s in listed]


def test_noise_scores_at_chance_though_each_fold_takes_one_class_out_of_training():
    target = toys.dataset("lab", one_class_each([0, 0, 1, 1], each=60))
    settings = {"probe.cs": [0.001], "knn.ks": [50]}
    for record in toys.run("colour-histogram", target=target, evaluation="probe,knn", settings=settings):
        assert record.metrics["balanced_accuracy"].mean == pytest.approx(0.5, abs=0.12)


def test_one_testable_class_is_no_target():
    with pytest.raises(bench.BenchError, match="only blue lies in more than one"):
        toys.run("colour-histogram", target=toys.dataset("lab", one_class_each([0, 0, 1])))


@pytest.mark.parametrize(("ids", "design"), [("slide{}", "fixed"), ("A1{}", "5-fold")])
def test_only_a_pool_with_its_slides_gives_a_target_its_fixed_test_part(ids, design):
    target = lab(cohort="ours")
    listed = [dataclasses.replace(s, group=ids.format(s.origin[0])) for s in toys.samples(7, tested=0)]
    pool = toys.dataset("pool", listed, cohort="ours")
    assert splits_of([pool, target], target)[0].design.startswith(design)
    options = {"suite": toys.SUITE, "source": [pool, target], "target": target}
    assert (
        bench.load_model(bench.export_model("mae", out="model", **options)).about.origin["source"] == "pool"
    )
