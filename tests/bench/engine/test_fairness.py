"""No test tile may shape anything but its own score."""

import dataclasses
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import bench
import toys
from bench.tiles.store import TileStore
from bench.training.loader import Loader

pytestmark = pytest.mark.usefixtures("one_floor")

SEARCH = {"search.factors": [1, 4, 16], "search.length": 1}


def pixels(samples):
    return {np.asarray(sample.image()).transpose(2, 0, 1).tobytes() for sample in samples}


def trained_on(batches):
    return {tile.numpy().tobytes() for batch in batches for tile in batch.tiles}


def part(samples, split):
    return [sample for sample in samples if sample.split == split]


def test_training_sees_the_training_tiles_and_no_other():
    method, seen = toys.spy()
    toys.run(method, settings=SEARCH)
    assert trained_on(seen) == pixels(part(toys.samples(), "train"))


def test_the_feed_refuses_one_test_tile():
    store = TileStore(np.zeros((3, 3, 4, 4), np.uint8), toys.manifest([0, 1, 0], splits=["", "", "test"]), "")
    assert Loader(store, np.arange(2), 2).steps_per_epoch == 1
    with pytest.raises(RuntimeError, match="test tile"):
        Loader(store, np.arange(3), 2)


def test_other_test_tiles_change_no_weight_and_no_choice():
    replaced = part(toys.samples(seed=5), "test") + part(toys.samples(), "train")
    first, second = (
        toys.record_of(toys.run("gcmae", source=data, target=data, settings=SEARCH), "gcmae")
        for data in (toys.TOY, toys.dataset("toy", replaced))
    )
    assert first.metrics != second.metrics
    assert first.provenance.weights == second.provenance.weights
    assert (first.provenance.search, first.chosen) == (second.provenance.search, second.chosen)


@pytest.mark.parametrize("same_dataset", [True, False])
def test_one_copy_of_a_test_tile_is_kept_from_training(same_dataset):
    copy = dataclasses.replace(toys.samples()[0], origin="copy", group="slide7", split="train")
    source = toys.dataset("source", [*toys.samples(seed=0 if same_dataset else 1), copy])
    method, seen = toys.spy()
    results = toys.run(method, source=source, target=source if same_dataset else toys.TOY)
    assert not trained_on(seen) & pixels([copy])
    assert toys.record_of(results, "spy").cost.tiles == 72
    assert any(note.startswith("source: 1 ") for note in toys.record_of(results, "spy").notes)


def test_slides_that_another_dataset_of_the_cohort_tests_on_are_kept_from_training():
    listed = toys.changed(toys.samples(seed=1), label=None, split=None)
    source, target = toys.dataset("pool", listed, cohort="c", classes=()), toys.dataset("cut", cohort="c")
    method, seen = toys.spy()
    toys.run(method, source=source, target=target)
    assert trained_on(seen) == pixels(s for s in listed if s.group not in ("slide0", "slide1"))


def test_a_source_without_a_split_keeps_one_test_part_for_all_repeats():
    data = toys.dataset("unsplit", toys.samples(tested=0))
    record = toys.record_of(toys.run(toys.Linear, source=data, target=data), "linear")
    tested = [set(record.predictions.tile[record.predictions.repeat == n]) for n in range(2)]
    assert tested[0] == tested[1]
    assert record.cost.tiles + len(tested[0]) == 96
    assert record.design == "fixed test part"


def test_a_split_that_leaks_a_group_is_refused():
    leaking = [*toys.samples(), bench.Sample("x", partial(toys.picture, 1), "red", "slide0", "train")]
    with pytest.raises(bench.BenchError, match="group slide0 in both"):
        toys.run("mae", target=toys.dataset("leaky", leaking))


@pytest.mark.parametrize("supervised", [False, True])
def test_only_a_supervised_method_is_given_labels(supervised):
    method, seen = toys.spy(supervised=supervised)
    toys.run(method)
    assert {batch.labels is not None for batch in seen} == {supervised}
    if supervised:
        red = pixels(sample for sample in toys.samples() if sample.label == "red")
        assert seen[0].labels.tolist() == [tile.numpy().tobytes() in red for tile in seen[0].tiles]


def test_all_methods_and_seeds_get_the_same_splits():
    records = [*toys.run(toys.Linear), *toys.run(toys.Linear, seed=1)]
    assert len({record.provenance.data["target"] for record in records}) == 1
    assert len({record.provenance.weights for record in records if record.source}) == 2


def test_a_run_on_shuffled_labels_falls_to_chance():
    listed = toys.samples(groups=6, each=150, tested=4)
    labels = np.random.default_rng(0).permutation([sample.label for sample in listed])
    shuffled = [dataclasses.replace(s, label=str(label)) for s, label in zip(listed, labels, strict=True)]
    true, chance = (
        toys.record_of(toys.run(toys.Linear, target=toys.dataset(name, samples)), "linear")
        .metrics["accuracy"]
        .mean
        for name, samples in [("true", listed), ("shuffled", shuffled)]
    )
    assert true > 0.9
    assert chance == pytest.approx(0.5, abs=0.06)


def test_a_class_without_test_tiles_is_named_and_written_as_null():
    listed = [s for s in toys.samples() if s.split == "train" or s.label == "red"]
    record = toys.record_of(
        toys.run(toys.Linear, target=toys.dataset("lacking", listed), out="out"), "linear"
    )
    assert any("blue has no test tile" in note for note in record.notes)
    [file] = Path("out").glob("*_linear_*.json")
    saved = json.loads(file.read_bytes(), parse_constant=pytest.fail)
    assert (saved["metrics"]["auc"]["mean"], saved["recall"]["blue"]["mean"]) == (None, None)


def test_a_pool_in_subfolders_pretrains():
    for number in range(30):
        Path(f"pool/slide_{number % 3}").mkdir(parents=True, exist_ok=True)
        toys.picture([9, number]).save(f"pool/slide_{number % 3}/{number}.png")
    bench.add_dataset("pool", "pool")
    method, seen = toys.spy()
    assert toys.record_of(toys.run(method, source="pool"), "spy").cost.tiles == 30
    assert {batch.labels for batch in seen} == {None}
