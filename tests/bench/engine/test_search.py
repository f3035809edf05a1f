import pytest

import toys

pytestmark = pytest.mark.usefixtures("one_floor")

SEARCH = {"search.factors": [1, 4, 16], "search.length": 0.5}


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


def test_the_mae_family_shares_one_rate():
    trained = [record for record in toys.run("mae,gcmae,gcmae-released", settings=SEARCH) if record.source]
    assert [record.provenance.search.method for record in trained] == ["mae"] * 3
    assert len({record.provenance.config["method"]["learning_rate"] for record in trained}) == 1


def test_supervised_trials_do_not_learn_the_labels_that_judge_them():
    method, seen = toys.spy(supervised=True)
    toys.run(method, settings={"search.factors": [1], "search.length": 0.5, "batch_size": 12})
    trial, final = seen[:-12], seen[-12:]
    assert [len({t.numpy().tobytes() for batch in run for t in batch.tiles}) for run in (trial, final)] == [
        60,
        72,
    ]
