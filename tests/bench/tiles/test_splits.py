from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toys
from bench.tiles.splits import capped, with_fewer_labels, with_fixed_test, with_test_rows

# Each class lies in at least two groups, and some groups mix classes.
GROUPED = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), max_size=60).map(
    lambda rows: toys.manifest(
        *zip(*rows, *((label, 10 + n) for n, label in enumerate([0, 1, 2] * 2)), strict=True)
    )
)


@given(GROUPED, st.integers(0, 100))
def test_each_repeat_tests_every_group_once_and_fits_every_class(manifest, seed):
    folds = toys.folds(manifest, 2, seed)
    for repeat in range(2):
        tested = np.concatenate([fold.test for fold in folds if fold.repeat == repeat])
        assert sorted(tested) == list(range(len(manifest)))
    for fold in folds:
        assert sorted([*fold.labelled, *fold.test]) == list(range(len(manifest)))
        assert set(manifest.labels[fold.train]) == {0, 1, 2}
        for split in (fold, *fold.inner):
            assert set(split.labelled) <= set(fold.labelled)
            for a, b in combinations((split.train, split.validation, fold.test), 2):
                assert not set(manifest.groups[a]) & set(manifest.groups[b])


@pytest.mark.parametrize("groups", [None, np.arange(600) // 10])
def test_folds_are_even_in_size_and_classes_and_differ_between_repeats(groups):
    manifest = toys.manifest([0] * 400 + [1] * 150 + [2] * 50, groups)
    folds = toys.folds(manifest, 3)
    assert {tuple(np.bincount(manifest.labels[fold.test])) for fold in folds} == {(80, 30, 10)}
    assert len({fold.test.tobytes() for fold in folds}) == 15
    assert all(sorted(np.concatenate([i.validation for i in f.inner])) == list(f.labelled) for f in folds)


def test_with_fewer_groups_than_folds_each_is_a_fold():
    folds = toys.folds(toys.manifest([0, 1] * 6, np.arange(12) // 4))
    assert sorted(fold.test.tolist() for fold in folds) == np.arange(12).reshape(3, 4).tolist()


def fixed(manifest, repeats):
    return with_test_rows(manifest, np.flatnonzero(manifest.is_test), np.arange(len(manifest)), repeats, 0)


def test_a_fixed_test_part_stays_and_the_rest_is_redrawn():
    draws = fixed(with_fixed_test(toys.manifest([0, 1] * 100), 0), 10)
    assert len({tuple(draw.test) for draw in draws}) == 1
    assert len({tuple(draw.validation) for draw in draws}) == 10
    assert {(len(draw.train), len(draw.validation), len(draw.test)) for draw in draws} == {(128, 32, 40)}


def test_copies_of_a_held_out_tile_are_not_fitted_on():
    manifest = toys.manifest([0, 1] * 50)
    manifest.pixels[50:] = manifest.pixels[:50]
    for fold in toys.folds(manifest):
        assert not set(manifest.pixels[fold.test]) & set(manifest.pixels[fold.labelled])
        assert not any(set(manifest.pixels[i.train]) & set(manifest.pixels[i.validation]) for i in fold.inner)


def test_a_cap_keeps_proportions_rare_classes_and_sides():
    manifest = toys.manifest(
        [0] * 800 + [1] * 199 + [2] + [0, 1] * 50, splits=["train"] * 1000 + ["test"] * 100
    )
    kept = capped(manifest, 101, 20, seed=0)
    assert np.bincount(kept.labels[~kept.is_test]).tolist() == [80, 20, 1]
    assert np.bincount(kept.labels[kept.is_test]).tolist() == [10, 10]


@pytest.mark.parametrize(("groups", "uses"), [(5, [2] * 5), (7, [1] * 4 + [2] * 3)])
def test_few_groups_are_held_out_evenly(groups, uses):
    slides = np.repeat(np.arange(groups + 1), 10)
    manifest = toys.manifest([0, 1] * 5 * (groups + 1), slides, np.where(slides, "train", "test"))
    held = Counter(tuple(draw.validation) for draw in fixed(manifest, 10))
    assert sorted(held.values()) == uses


def test_fractions_are_stratified_nested_and_keep_every_class():
    manifest = toys.manifest([0] * 900 + [1] * 300 + [2] * 10)
    draws = toys.folds(manifest)[:2]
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
