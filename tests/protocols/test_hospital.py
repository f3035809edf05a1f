import dataclasses
import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestNeighbors

import bench
import made_up
import toys
from bench.evaluation.estimate import Estimate
from bench.evaluation.grouping import Grouping
from bench.evaluation.jackknife import jackknife
from bench.evaluation.predictions import Predictions
from bench.protocols.hospital import Index
from bench.protocols.hospital_index import Tiles, blocks, neighbours, robustness
from bench.protocols.hospital_report import FEW_HOSPITALS, index_bounds
from bench.results.record import Robustness
from bench.results.tables import lay_out

pytestmark = pytest.mark.usefixtures("one_floor")
K = {"protocol.k": 3}


def tinted(seed, shift):
    random = np.random.default_rng(seed)
    return Image.fromarray(
        random.normal(128 + shift * np.array([1, 0, -1]), 25, (32, 32, 3)).astype(np.uint8)
    )


def lab(name="lab", by_class=0, by_hospital=0, seed=0, **info):
    """Two hospitals, each with four patients who have both classes."""
    listed = []
    for patient in range(8):
        for tile in range(8):
            label, hospital = tile % 2, patient % 2
            image = partial(tinted, [seed, patient, tile], by_class * label + by_hospital * hospital)
            columns = {"Centre": "AB"[hospital]}
            origin, group = f"{patient}/{tile}", f"{name}{patient}"
            listed.append(bench.Sample(origin, image, toys.INFO.classes[label], group, columns=columns))
    return toys.dataset(name, listed, **info)


def run(target, method="colour-histogram", **options):
    return toys.run(method, target=target, protocol="hospital", settings=K, **options)


@pytest.mark.parametrize(("k", "counts"), [(2, (12, 0)), (3, (12, 6))])
def test_the_specification_s_example(k, counts):
    angles = torch.tensor([0, 1, 10, 11, 30, 31, 70, 71.0]).deg2rad()
    tiles = Tiles(np.arange(8) // 4, np.arange(8) // 2 % 2, np.arange(8) // 2)
    found = neighbours(torch.stack([angles.cos(), angles.sin()], dim=1), tiles, np.arange(8), k)
    assert (found.same_class.sum(), found.same_hospital.sum()) == counts


def test_on_balanced_data_the_index_is_pathorob_s_ratio_of_sums():
    random, patients = np.random.default_rng(0), np.arange(240) // 10
    labels, hospitals, rows = patients % 2, patients // 2 % 2, np.arange(240)
    features = (
        random.normal(2, 1, (240, 5))
        + np.outer(labels, [2, 0, 0, 0, 0])
        + np.outer(hospitals, [0, 1, 0, 0, 0])
    )
    order = NearestNeighbors(n_neighbors=240, metric="cosine").fit(features).kneighbors(features)[1]
    near = np.array([row[patients[row] != own][:11] for row, own in zip(order, patients, strict=True)])
    same_class, same_hospital = labels[near] == labels[:, None], hospitals[near] == hospitals[:, None]
    so, os = (same_class & ~same_hospital).sum(), (~same_class & same_hospital).sum()
    found = robustness(Tiles(labels, hospitals, patients), rows, [(torch.tensor(features), rows)], 11, 0)
    assert (found.index, found.chance, found.blocks) == (pytest.approx(so / (so + os)), pytest.approx(0.5), 1)
    assert found.knn == pytest.approx(balanced_accuracy_score(labels, labels[near].mean(axis=1) > 0.5))


def test_noise_gets_a_half_however_the_classes_lie_in_the_hospitals():
    patients, rows = np.arange(3000) // 10, np.arange(3000)
    tiles = Tiles((patients % 10 == 0).astype(int), patients % 3, patients)  # unbalanced, it would get 0.9
    found = robustness(tiles, rows, [(torch.randn(3000, 8), rows)], 11, 0)
    assert found.blocks == 3
    assert abs(found.index - 0.5) < found.margin < 0.1
    assert not list(blocks(tiles._replace(hospitals=tiles.labels), rows, 11, 0))


@pytest.mark.parametrize(
    ("sizes", "has_one_class", "by_hospital"),
    [([10] * 12, False, 1), ([40, 40] + [2] * 10, False, 1), ([40, 40], False, 1), ([20] * 6, True, 3)],
)
def test_the_interval_of_the_index_covers_its_mean_over_other_patients(sizes, has_one_class, by_hospital):
    """`sizes` are the tiles of each of a hospital's patients."""
    random, groups = np.random.default_rng(0), np.repeat(np.arange(2 * len(sizes)), sizes * 2)
    rows, indices, bounds = np.arange(len(groups)), [], []
    tiles = Tiles(groups % 2 if has_one_class else rows % 2, groups // len(sizes), groups)
    for _ in range(200):
        features = random.normal(size=(len(rows), 16)) + random.normal(0, 0.7, (2 * len(sizes), 16))[groups]
        features[:, :2] += (2 * np.column_stack([tiles.labels, tiles.hospitals]) - 1) * [1, by_hospital]
        found = robustness(tiles, rows, [(torch.from_numpy(features), rows)], 11, 0)
        indices.append(found.index)
        if found.variance:
            estimate = Estimate.of(found.index, [found.variance], optimistic=False, seeded=True)
            bounds.append(index_bounds(estimate))
    low, high = np.transpose(bounds)
    assert 0.92 <= np.mean((low <= np.mean(indices)) & (np.mean(indices) <= high)) < 1


def shown_index(indices, **fields):
    records = []
    for seed, index in enumerate(indices):
        found = {"index": index, "margin": 0.02, "chance": 0.5, "knn": 0.7, "k": 11, "blocks": 1} | fields
        setting = {"evaluation": "probe", "hospitals": "new"}
        one = made_up.record("x", 0.5 + seed / 10, seed=seed, protocol="hospital", setting=setting)
        records.append(one.model_copy(update={"robustness": Robustness(**found)}))
    summary = lay_out("", records).tables[0]
    return summary.rows[0].cells[summary.header.index("Index (95% CI)")]


def test_the_interval_of_the_index_covers_the_seeds_or_says_that_it_has_one():
    assert shown_index([0.5], freedom=50) == "0.50 (0.48-0.52)¹"
    assert shown_index([0.5, 0.5, 0.5], freedom=50) == "0.50 (0.48-0.52)"
    low, high = stats.t.interval(0.95, 2, 0.5, stats.sem(spread := [0.47, 0.5, 0.53]))
    assert shown_index(spread, freedom=50, margin=0) == f"0.50 ({low:.2f}-{high:.2f})"


def test_a_record_of_version_5_opens_whole_and_its_narrow_interval_is_not_shown():
    [file] = Path(__file__).parents[1].glob("stored/v5/results/*.json")
    [record] = bench.read_results(file.parent)
    assert record.to_json() == json.loads(file.read_bytes())
    summary = lay_out("", [record]).tables[0]
    assert summary.rows[0].cells[summary.header.index("Index (95% CI)")] == f"{record.robustness.index:.2f}"


@pytest.mark.parametrize(("planted", "index"), [({"by_hospital": 40}, 0), ({"by_class": 40}, 1)])
def test_the_colour_floor_reads_whatever_colour_marks(planted, index):
    new = toys.record_of(run(lab(**planted)), "colour-histogram", hospitals="new")
    assert new.robustness.index == pytest.approx(index, abs=0.02)
    assert new.robustness.knn == pytest.approx(0.5 + index / 2, abs=0.2)


def simulated_drop(chance, hospitals, patients):
    """Of a ridge classifier on features that patients affect and hospitals do not, so it is truly zero."""
    patient = np.repeat(np.arange(patients), 40)
    tile, hospital = np.arange(len(patient)), patient * hospitals // patients
    labels = tile % 2
    features = chance.normal(size=(len(tile), 32)) + chance.normal(0, 0.5, (patients, 2, 32))[patient, labels]
    features[:, 0] += 1.5 * labels
    features = np.column_stack([features, np.ones(len(tile))])

    def cross_validated(folds, **more):
        predicted = np.empty(len(tile), int)
        for fold in range(hospitals):
            x, y = features[folds != fold], 2 * labels[folds != fold] - 1
            weights = np.linalg.solve(x.T @ x + 10 * np.eye(33), x.T @ y)
            predicted[folds == fold] = features[folds == fold] @ weights > 0
        return Predictions(np.zeros_like(tile), tile, patient, labels, predicted, **more)

    new, known = cross_validated(hospital, hospital=hospital), cross_validated(patient % hospitals)
    grouping = Grouping([("target", new), ("target", known)])
    return (jackknife(known, "target", grouping) - jackknife(new, "target", grouping)).estimate()


@pytest.mark.parametrize(
    ("hospitals", "patients", "least", "most"), [(2, 40, 0.74, 0.86), (FEW_HOSPITALS, 50, 0.9, 0.97)]
)
def test_the_interval_of_the_drop_is_too_narrow_with_few_hospitals(hospitals, patients, least, most):
    chance = np.random.default_rng(0)
    holds_zero = [not simulated_drop(chance, hospitals, patients).sign for _ in range(400)]
    assert least < np.mean(holds_zero) < most


def test_a_cast_shows_as_a_drop_with_each_hospital_s_score_and_a_plot():
    target = lab(by_class=30, by_hospital=60)
    results = run(target, out="results")
    new, known = (toys.record_of(results, "colour-histogram", hospitals=name) for name in ("new", "known"))
    assert set(new.predictions.tile) == set(known.predictions.tile) == set(range(64))
    said, names = new.predictions, bench.describe_dataset(target).classes_by_hospital
    for number, name in enumerate(names):
        own = (said.group % 2 == number) & (said.repeat == 0)
        theirs = balanced_accuracy_score(said.label[own], said.predicted[own])
        assert new.hospitals[name].values[0] == pytest.approx(theirs)
    summary, each = lay_out("", bench.read_results("results")).tables
    cells = dict(zip(summary.header, summary.rows[0].cells, strict=True))
    drop = 100 * (known.metrics["balanced_accuracy"].mean - new.metrics["balanced_accuracy"].mean)
    assert drop > 30
    assert cells["Drop (95% CI)°"].startswith(f"+{drop:.1f} (+")
    assert each.header == ["Method", "Mean", "A", "B"]
    assert Image.open(*Path("results/plots").glob("*.png")).width > 1000


@pytest.mark.parametrize("protocol", ["hospital", "transfer", "fp16"])
def test_a_cast_that_goes_with_the_commoner_class_earns_nothing_in_a_new_hospital(protocol):
    """Colour tells the class within a hospital, but the cast is larger, so all its tiles get one class."""
    listed = lab(by_class=20, by_hospital=70)().samples(None)
    kept = [one for n, one in enumerate(listed) if n % 2 == n // 8 % 2 or n % 8 < 2]
    target = toys.dataset("skewed", toys.changed(kept, split=None), folds_by="Centre", official_split=False)
    settings = K if protocol == "hospital" else {}
    toys.run("colour-histogram", target=target, protocol=protocol, settings=settings, out="results")
    [new, *_] = (one for one in bench.read_results("results") if one.design.endswith("reweighted"))
    assert new.metrics["balanced_accuracy"].mean == pytest.approx(0.5)
    assert not any("lacks a class" in note for note in new.notes)
    if said := new.predictions:
        assert balanced_accuracy_score(said.label, said.predicted) == pytest.approx(0.8)
    if protocol == "transfer":
        bench.write_errors("colour-histogram", "errors", target=target)
        table = pd.read_csv("errors/predictions.csv")
        theirs = balanced_accuracy_score(table.label, table.predicted, sample_weight=table.weight)
        assert theirs == pytest.approx(0.5)


def test_a_hospital_that_lacks_a_class_is_owned_up_to():
    listed = lab()().samples(None)
    third = toys.changed(lab("third", seed=1)().samples(None)[:16:2], columns={"Centre": "C"})
    third = [dataclasses.replace(one, origin=f"third/{one.origin}") for one in third]
    new = toys.record_of(run(toys.dataset("three", [*listed, *third])), "colour-histogram", hospitals="new")
    assert any("lacks a class" in note for note in new.notes)


def test_no_pretraining_has_the_hospital_or_the_patients_that_it_is_tested_or_queried_on():
    target = lab()
    planned = toys.graph(toys.Linear, target, target, "hospital")
    get, (new, known) = planned.context.get, planned.experiments[0].cells

    def columns(features, splits, name):
        pretrained, tested = get(features.model.tiles), get(splits)
        return set(pretrained.manifest.column(name)[pretrained.rows]), set(
            tested.manifest.column(name)[tested.tested]
        )

    folds = new.evaluation.folds[0].folds
    assert [columns(one.features, one.splits, "hospital") for one in folds] == [
        ({"B"}, {"A"}),
        ({"A"}, {"B"}),
    ]
    index = new.evaluation.folds[0].index
    assert isinstance(index, Index)
    assert index.folds == known.evaluation.target.folds
    for features, splits in zip(index.features, index.folds, strict=True):
        assert set.isdisjoint(*columns(features, splits, "group"))
        assert set(get(splits).manifest.column("hospital")[get(splits).folds[0].labelled]) == {"A", "B"}


def test_a_source_of_the_cohort_that_does_not_tell_its_hospitals_gets_no_score():
    listed = toys.changed(lab("pool", seed=1)().samples(None), columns={})
    planned = toys.graph(toys.Linear, toys.dataset("pool", listed, cohort="c"), lab(cohort="c"), "hospital")
    [experiment] = planned.experiments
    assert not experiment.cells
    assert "has no column hospital" in experiment.study.skipped[0]


def test_an_export_that_has_met_other_patients_of_the_hospitals_gets_no_score():
    pool, target = lab("pool", seed=1), lab()
    bench.export_model(toys.Linear, "model", suite=toys.SUITE, source=pool, device="cpu", precision="fp32")
    planned = toys.graph("./model", pool, target, "hospital,transfer")
    assert [len(one.cells) for one in planned.experiments if not one.study.is_floor] == [0, 1]


def test_what_a_dataset_lacks_is_named():
    assert "no two hospitals" in str(run(toys.TOY).skipped)
    anonymous = run(toys.dataset("anonymous", toys.changed(lab()().samples(None), group=None)))
    assert [(record.setting["hospitals"], record.robustness) for record in anonymous] == [("new", None)]
    assert lay_out("", anonymous).tables
    split = [dataclasses.replace(s, columns={"hospital": s.label}) for s in lab()().samples(None)]
    with pytest.raises(bench.RunFailed, match="fewer than two classes"):
        run(toys.dataset("confounded", split))


def test_both_designs_learn_from_the_same_tiles_whatever_the_given_split():
    listed = lab()().samples(None)
    given = [dataclasses.replace(s, split="test" if s.columns["Centre"] == "B" else "train") for s in listed]
    unknown = toys.changed(lab("far", seed=1)().samples(None)[:8], columns={}, split="train")
    unknown = [dataclasses.replace(s, origin=f"far/{s.origin}") for s in unknown]
    planned = toys.graph(
        "colour-histogram", target=toys.dataset("given", given + unknown), protocol="hospital"
    )
    for cell in planned.experiments[0].cells:
        folds = [planned.context.get(splits).folds[0] for splits in cell.evaluation.target.folds]
        assert [(len(fold.labelled), len(fold.test)) for fold in folds] == [(32, 32)] * 2
