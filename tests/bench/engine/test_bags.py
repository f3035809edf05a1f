import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import bench
import toys
from bench.results.boards import boards
from bench.steps.bags import EvaluateBags
from bench.steps.features import Features

pytestmark = pytest.mark.usefixtures("one_floor")
QUICK = {"mil.least_steps": 1, "mil.epochs": 1, "folds": 2}


def cohort(**info):
    """Eight patients with two slides each. The ill have larger slides, and tiles of both classes."""
    listed = []
    for slide in range(16):
        is_ill = slide // 2 % 2
        for tile in range(2 + slide % 3 + 4 * is_ill):
            red = is_ill and tile % 2
            image, columns = (
                partial(toys.picture, [slide, tile], red),
                {"slide_label": ["well", "ill"][is_ill]},
            )
            label, group = toys.INFO.classes[red], f"P{slide // 2}"
            listed.append(
                bench.Sample(f"{slide}/{tile}", image, label, group, slide=str(slide % 2), columns=columns)
            )
    return toys.dataset("cohort", listed, group_kind="patient", **info)


def test_bags_are_slides_of_equal_sizes_in_folds_of_patients_with_the_tiles_features():
    planned = toys.graph(
        "vit-random", target=cohort(), evaluation="probe,mil", settings={"max_test_tiles": 5}
    )
    get, step = planned.context.get, toys.steps(planned, EvaluateBags)[0]
    splits, selection, bags = get(step.splits), get(step.features.slides), get(step.features)
    slides = splits.manifest
    assert (len(slides), slides.classes) == (16, ("ill", "well"))
    assert roc_auc_score(slides.labels, list(map(len, bags))) == pytest.approx(0.5, abs=0.01)
    for split in splits.folds:
        assert set(slides.groups[split.test]).isdisjoint(slides.groups[split.labelled])
    of_tiles = next(one for one in toys.steps(planned, Features) if one.model == step.features.model)
    by_origin = dict(zip(get(of_tiles.store).manifest.origins, np.load(get(of_tiles)), strict=True))
    origins = np.split(selection.tiles.origins, np.cumsum(selection.sizes)[:-1])
    for bag, names, first in zip(bags, origins, slides.origins, strict=True):
        assert {name.split("/")[0] for name in names} == {first.split("/")[0]}
        torch.testing.assert_close(bag, torch.from_numpy(np.stack([by_origin[name] for name in names])))


def test_it_ranks_by_auc_on_the_probe_s_board_and_leaves_the_probe_as_it_was(cli):
    [alone] = toys.run("colour-histogram", target=cohort(), settings={"folds": 2})
    probe, mean, attention = toys.run(
        "colour-histogram", target=cohort(), evaluation="probe,mil", settings=QUICK, out="results"
    )
    assert probe.identity == alone.identity
    assert [(one.unit, one.main_metric, one.interval.units) for one in (mean, attention)] == [
        ("slide", "auc", 8)
    ] * 2
    assert "auc_by_patient" in mean.metrics
    assert "auc_by_patient" not in probe.metrics
    rows = bench.read_results("results").pooled()
    assert all(row["rank"] == 1 and row["low"] <= row["score"] <= row["high"] for row in rows)
    assert len(boards([mean, attention])) == 1
    assert "scored by AUC" in cli("show").out


def test_the_test_slides_of_a_source_are_not_pretrained_on():
    target = cohort()
    planned = toys.graph(toys.Linear, target, target, evaluation="mil")
    step, get = toys.steps(planned, EvaluateBags)[0], planned.context.get
    pretrained, splits = get(step.features.model.tiles), get(step.splits)
    assert set(pretrained.manifest.groups[pretrained.rows]).isdisjoint(splits.manifest.groups[splits.tested])


def test_a_slide_that_is_filed_under_two_patients_counts_once():
    listed = cohort()().samples(None)
    twice = [dataclasses.replace(one, origin=f"again/{one.origin}", group="Q") for one in listed[:2]]
    planned = toys.graph("colour-histogram", target=toys.dataset("twice", listed + twice), evaluation="mil")
    assert len(planned.context.get(toys.steps(planned, EvaluateBags)[0].splits).manifest) == 16


def test_without_slide_labels_it_is_skipped_and_the_rest_runs():
    results = toys.run("colour-histogram", evaluation="probe,mil")
    assert [record.setting["evaluation"] for record in results] == ["probe"]
    assert "slide_label" in str(results.skipped)


def test_an_export_is_scored_on_slides_unless_it_has_met_copies_of_their_tiles():
    def turned(sample):
        return dataclasses.replace(
            sample, image=lambda: sample.image().rotate(90), label=None, group=None, columns={}
        )

    target = cohort()
    for name, listed, cells in [
        ("copies", map(turned, target().samples(None)), 0),
        ("far", map(turned, toys.samples(77, tested=0)), 2),
    ]:
        pool = toys.dataset(name, list(listed))
        bench.export_model(toys.Linear, name, suite=toys.SUITE, source=pool, device="cpu", precision="fp32")
        experiment = toys.graph(f"./{name}", pool, target, evaluation="mil").experiments[0]
        assert (len(experiment.cells), experiment.error) == (cells, None)
