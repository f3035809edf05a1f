from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
import toys
from bench.tiles.splits import capped, monte_carlo, with_fewer_labels, with_fixed_test

# Each class lies in at least two groups, and some groups mix classes.
GROUPED = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), max_size=60).map(
    lambda rows: toys.manifest(
        *zip(*rows, *((label, 10 + n) for n, label in enumerate([0, 1, 2] * 2)), strict=True)
    )
)


@given(GROUPED, st.integers(0, 100))
def test_groups_stay_on_one_side_and_every_class_is_fitted_and_tested(manifest, seed):
    for draw in monte_carlo("x", manifest, 3, seed):
        parts = (draw.train, draw.validation, draw.test)
        assert sorted(np.concatenate(parts)) == list(range(len(manifest)))
        assert not any(set(manifest.groups[a]) & set(manifest.groups[b]) for a, b in combinations(parts, 2))
        assert set(manifest.labels[draw.train]) == set(manifest.labels[draw.test]) == {0, 1, 2}


def test_a_fixed_test_part_stays_and_the_rest_is_redrawn():
    free = toys.manifest([0, 1] * 100)
    for manifest, test_sets in [(free, 10), (with_fixed_test(free, 0), 1)]:
        draws = monte_carlo("x", manifest, 10, 0)
        assert len({tuple(draw.test) for draw in draws}) == test_sets
        assert len({tuple(draw.validation) for draw in draws}) == 10
        assert {(len(draw.train), len(draw.validation), len(draw.test)) for draw in draws} == {(128, 32, 40)}


def test_copies_of_a_drawn_test_tile_are_not_fitted_on():
    manifest = toys.manifest([0, 1] * 50)
    manifest.pixels[50:] = manifest.pixels[:50]
    for draw in monte_carlo("x", manifest, 3, 0):
        assert not set(manifest.pixels[draw.test]) & set(manifest.pixels[[*draw.train, *draw.validation]])


def test_a_cap_keeps_proportions_rare_classes_and_sides():
    manifest = toys.manifest(
        [0] * 800 + [1] * 199 + [2] + [0, 1] * 50, splits=["train"] * 1000 + ["test"] * 100
    )
    kept = capped(manifest, 101, 20, seed=0)
    assert np.bincount(kept.labels[~kept.is_test]).tolist() == [80, 20, 1]
    assert np.bincount(kept.labels[kept.is_test]).tolist() == [10, 10]


def test_one_class_cannot_be_a_target():
    with pytest.raises(bench.BenchError, match="two or more classes"):
        monte_carlo("x", toys.manifest([0] * 20), 1, 0)


@pytest.mark.parametrize(("groups", "uses"), [(5, [2] * 5), (7, [1] * 4 + [2] * 3)])
def test_few_groups_are_held_out_evenly(groups, uses):
    slides = np.repeat(np.arange(groups + 1), 10)
    manifest = toys.manifest([0, 1] * 5 * (groups + 1), slides, np.where(slides, "train", "test"))
    held = Counter(tuple(draw.validation) for draw in monte_carlo("x", manifest, 10, 0))
    assert sorted(held.values()) == uses


def test_fractions_are_stratified_nested_and_keep_every_class():
    manifest = toys.manifest([0] * 900 + [1] * 300 + [2] * 10)
    draws = monte_carlo("toy", manifest, 2, 0)
    cuts = [with_fewer_labels(manifest, draws, fraction, 0) for fraction in (0.001, 0.1, 0.5, 1)]
    for repeat, draw in enumerate(draws):
        for part in ("train", "validation"):
            least, tenth, half, whole = (getattr(cut[repeat], part) for cut in cuts)
            assert set(least) < set(tenth) < set(half) < set(whole)
            assert np.array_equal(whole, getattr(draw, part))
            assert manifest.labels[least].tolist() == [0, 1, 2]
            for rows, share in [(tenth, 0.1), (half, 0.5)]:
                counts = np.bincount(manifest.labels[rows])
                assert counts == pytest.approx(share * np.bincount(manifest.labels[whole]), abs=1.5)
        assert all(np.array_equal(cut[repeat].test, draw.test) for cut in cuts)
