import math

import pytest

import bench
import toys
from bench.registry import METHODS
from bench.steps import search as searching

pytestmark = pytest.mark.usefixtures("one_floor")

SEARCH = {"search.factors": [1, 4, 16], "search.length": 0.5, "search.further": 0}


def test_the_best_trial_sets_the_rate_and_a_diverged_one_loses():
    record = toys.record_of(
        toys.run(toys.Linear, settings=SEARCH | {"search.factors": [1, 30, 1e30]}), "linear"
    )
    search = record.provenance.search
    assert search.scores[2] is None
    assert search.scores[search.factors.index(search.chosen)] == max(search.scores[:2])
    assert record.provenance.config["method"]["learning_rate"] == pytest.approx(0.01 * search.chosen)
    assert record.variant == {}


def test_trials_are_short_and_a_given_rate_needs_none():
    method, seen = toys.spy()
    toys.run(method, settings=SEARCH)
    assert len(seen) == 3 * 3 + 6
    seen.clear()
    record = toys.record_of(toys.run(method, settings=SEARCH | {"method.learning_rate": 0.02}), "spy")
    assert (len(seen), record.provenance.search, record.variant) == (6, None, {"learning_rate": 0.02})


def test_a_given_rate_has_its_own_row_even_at_the_default():
    searched, given = (
        toys.run(toys.Linear, settings=SEARCH | own)[0] for own in ({}, {"method.learning_rate": 0.01})
    )
    assert searched.identity != given.identity


@pytest.mark.parametrize("name", toys.TRAINABLE)
def test_every_built_in_method_is_searched_on_trials_of_its_own(name):
    assert METHODS.get(name).shares_rate_with in (None, name)


@pytest.mark.parametrize("name", ["mae", "gcmae", "gcmae-released"])
def test_an_ablation_takes_the_rate_of_the_method_that_it_changes(name):
    ablation = bench.register("ablation")(type("Ablation", (METHODS.get(name),), {}))
    trained = [record for record in toys.run([name, ablation], settings=SEARCH) if record.source]
    assert [record.provenance.search.method for record in trained] == [name, name]
    assert len({record.provenance.config["method"]["learning_rate"] for record in trained}) == 1


def test_supervised_trials_do_not_learn_the_labels_that_judge_them():
    method, seen = toys.spy(supervised=True)
    toys.run(method, settings={"search.factors": [1], "search.length": 0.5, "batch_size": 12})
    trial, final = seen[:-12], seen[-12:]
    assert [len({t.numpy().tobytes() for batch in run for t in batch.tiles}) for run in (trial, final)] == [
        60,
        72,
    ]


@pytest.mark.parametrize(
    ("peak", "tried", "chosen"),
    [
        (4, [1, 4, 16], 4),
        (16, [1, 4, 16, 64], 16),
        (0.25, [0.0625, 0.25, 1, 4, 16], 0.25),
        (1e-9, [0.0625, 0.25, 1, 4, 16], 0.0625),
    ],
)
def test_it_goes_on_past_an_edge_and_all_seeds_share_it(monkeypatch, peak, tried, chosen):
    def score(probe, context):
        return 1 / (1 + abs(math.log(context.get(probe.features.model).config.learning_rate / 0.01 / peak)))

    monkeypatch.setattr(searching, "_score", score)
    method, seen = toys.spy()
    records = [r for r in toys.run(method, settings=SEARCH | {"search.further": 2}, seed=[0, 1]) if r.source]
    assert len(seen) == 3 * len(tried) + 2 * 6
    for record in records:
        assert (list(record.provenance.search.factors), record.provenance.search.chosen) == (tried, chosen)
        assert record.provenance.config["method"]["learning_rate"] == pytest.approx(0.01 * chosen)
