"""Properties that hold for any input. Those of splits and of MoCo's queue stand with their other tests."""

import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import unfold

import bench
import made_up
import scans
import toys
from bench.cache import digest
from bench.evaluation.predictions import COLUMNS
from bench.methods.mae import patchify, unpatchify
from bench.results.files import write_bundle, write_record
from bench.slides.regions import read_regions
from bench.tiles.splits import with_fewer_labels

SCALARS = st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e300, 1e300) | st.text()
JSON = st.recursive(
    st.none() | SCALARS, lambda of: st.lists(of) | st.dictionaries(st.text(), of), max_leaves=8
)


@given(
    st.lists(st.integers(10, 80), min_size=2, max_size=4),
    st.lists(st.floats(0.001, 1), min_size=2, max_size=4),
    st.integers(0, 99),
)
def test_fractions_are_nested_keep_every_class_and_leave_the_test_tiles(counts, fractions, seed):
    manifest = toys.manifest(np.repeat(range(len(counts)), counts))
    [whole] = splits = toys.folds(manifest, seed=seed)[:1]
    cuts = [with_fewer_labels(manifest, splits, fraction, seed)[0] for fraction in sorted(fractions)]
    for fewer, more in pairwise([*cuts, whole]):
        assert set(fewer.train) <= set(more.train)
        assert set(fewer.validation) <= set(more.validation)
        assert set(manifest.labels[fewer.train]) == set(range(len(counts)))
        assert np.array_equal(fewer.test, whole.test)
        assert all(set(fold.labelled) <= set(fewer.labelled) for fold in fewer.inner)


@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 6))
def test_patchify_agrees_with_unfold_and_has_an_inverse(count, across, patch):
    images = torch.randn(count, 3, across * patch, across * patch)
    patches = patchify(images, patch)
    colour_last = unfold(images, patch, stride=patch).view(count, 3, patch**2, -1).permute(0, 3, 2, 1)
    assert torch.equal(patches, colour_last.flatten(2))
    assert torch.equal(unpatchify(patches, patch), images)


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(value[key]) for key in reversed(value)}
    return list(map(reordered, value)) if isinstance(value, list) else value


@given(JSON, JSON)
def test_a_cache_key_follows_every_value_and_no_order_of_keys(one, other):
    assert digest(one) == digest(reordered(one))
    assert one == other or digest(one) != digest(other)
    assert digest({"a": one, "b": other}) != digest({"a": [one], "b": other})


@given(st.floats(1e-9, 1))
def test_a_cache_key_follows_the_last_bit_of_a_setting(rate):
    near = float(np.nextafter(rate, 2))
    assert digest(toys.Linear.Config(learning_rate=rate)) != digest(toys.Linear.Config(learning_rate=near))


@given(
    st.text(min_size=1),
    st.dictionaries(st.text(), SCALARS, max_size=3),
    st.lists(st.text(), max_size=2),
    st.integers(0, 99),
)
def test_a_record_comes_back_whole_from_a_file_and_from_a_bundle(method, variant, notes, seed):
    random = np.random.default_rng(seed)
    said = made_up.predictions(np.arange(30) % 3, random.random((2, 30)) < 0.7, random.integers(0, 12, 30))
    record = made_up.record(method, said, seed=seed, variant=variant, notes=notes)
    with tempfile.TemporaryDirectory() as folder:
        write_record(Path(folder, "file"), record)
        write_bundle(Path(folder, "bundle/all.records.zip"), [record])
        [filed], [bundled] = (bench.read_results(Path(folder, name)) for name in ("file", "bundle"))
    assert filed.to_json() == bundled.to_json() == record.to_json()
    assert filed.identity == bundled.identity == record.identity
    for read in (filed, bundled):
        assert all(np.array_equal(getattr(read.predictions, name), getattr(said, name)) for name in COLUMNS)


@given(
    st.lists(
        st.tuples(st.booleans(), st.integers(0, 12), st.integers(0, 12), st.integers(1, 12)), max_size=10
    )
)
def test_outlines_are_painted_as_on_a_raster_from_the_largest_to_the_smallest(squares):
    canvas = np.zeros((24, 24), int)
    for is_tumor, x, y, side in sorted(squares, key=lambda square: (-square[3], not square[0])):
        canvas[y : y + side, x : x + side] = 1 if is_tumor else 2
    outlines = [
        ("Tumor" if t else "Normal", scans.square(x, y, x + side, y + side)) for t, x, y, side in squares
    ]
    with tempfile.TemporaryDirectory() as folder:
        regions = read_regions(scans.asap(Path(folder, "a.xml"), *outlines), bench.Tiling())
    y, x = np.indices(canvas.shape) + 0.5
    found = shapely.contains_xy(regions.tumor, x, y) + 2 * shapely.contains_xy(regions.normal, x, y)
    assert np.array_equal(found, canvas)
