import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import bench
import toys
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset
from bench.tiles.copies import SKETCH_BYTES, find_copies, sketch


def tissue(seed, side=64):
    return toys.picture(seed, side=side // 4).resize((side, side)).filter(ImageFilter.SHARPEN)


def as_jpeg(image, quality=75):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer).convert("RGB")


CHANGES = [
    *(lambda image, way=way: image.transpose(way) for way in Image.Transpose),
    as_jpeg,
    lambda image: as_jpeg(image.rotate(90), 90),
    lambda image: image.resize((96, 96)),
]


def numbers(images):
    return find_copies(np.frombuffer(b"".join(map(sketch, images)), np.uint8).reshape(-1, SKETCH_BYTES))


def test_each_kind_of_copy_is_found_and_nothing_else():
    originals = [tissue(seed) for seed in range(40)]
    found = numbers([*originals, *(change(image) for change in CHANGES for image in originals)])
    assert len(set(found[:40])) == 40
    assert (found.reshape(-1, 40) == found[:40]).all()


def test_blank_and_evenly_shaded_tiles_are_no_copies():
    random = np.random.default_rng(0)
    ramp = np.linspace(150, 240, 64)[None, :, None]
    arrays = [base + random.normal(0, 2, (64, 64, 3)) for base in (243, ramp) for _ in range(20)]
    images = [Image.fromarray(array.clip(0, 255).astype(np.uint8)) for array in arrays]
    assert len(set(numbers([*images, *[Image.new("RGB", (64, 64), "white")] * 3]))) == 43


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pcam", "kather2016"])
def test_distinct_real_tiles_are_hardly_ever_flagged_and_their_copies_are(real_data, name):
    files = sorted((real_data / name).rglob("*.jpg"))
    copies = [as_jpeg(Image.open(file).rotate(90)) for file in files[::20]]
    found = numbers([*(Image.open(file).convert("RGB") for file in files), *copies])
    originals = found[: len(files)]
    assert (np.bincount(originals)[originals] > 1).mean() < 0.001
    has_tissue = np.array(["EMPTY" not in file.parent.name for file in files[::20]])
    assert (found[len(files) :] == originals[::20])[has_tissue].mean() > 0.98


def put(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def test_copies_within_a_dataset_stay_on_one_side():
    for number in range(72):
        put(f"lab/{'ab'[number % 2]}/{number}.png", CHANGES[number // 24 * 4](tissue(number % 24)))
    bench.add_dataset("lab", "lab")
    manifest = open_dataset(DATASETS.get("lab")).manifest
    pictures = np.array([int(Path(origin).stem) % 24 for origin in manifest.origins])
    assert bench.describe_dataset("lab").duplicates == 48
    for split in toys.folds(manifest):
        sides = [set(pictures[rows]) for rows in (split.train, split.validation, split.test)]
        assert all(sides) and sum(map(len, sides)) == 24


def prepared(source):
    planned = toys.graph("mae", source, "lab")
    target, source = map(planned.context.get, planned.data)
    return [source], [target]


def test_copies_of_test_tiles_are_neither_trained_nor_pretrained_on():
    for number in range(20):
        put(f"lab/{'test' if number < 6 else 'train'}/{'ab'[number % 2]}/{number}.png", tissue(number))
        put(f"pool/{number}.jpg", tissue(number).rotate(180))
    put("lab/train/a/100.jpg", tissue(0).rotate(90))
    bench.add_dataset("lab", "lab")
    bench.add_dataset("pool", "pool", cohort="elsewhere")
    [source], [target] = prepared("pool")
    assert {int(Path(origin).stem) for origin in source.manifest.origins[source.rows]} == set(range(6, 20))
    assert {int(Path(origin).stem) for origin in target.manifest.origins} == set(range(20))


def test_a_wide_tile_keeps_its_aspect_and_sizes_are_shown_by_class(cli):
    for number in range(8):
        wide = Image.new("RGB", (32 + 64 * (number % 2), 32))
        wide.paste(toys.picture(number), (32 * (number % 2), 0))
        put(f"lab/{'ab'[number % 2]}/{number}.png", wide)
    assert "96x32" in cli("data", "add", "lab", "lab").out
    assert bench.describe_dataset("lab").sizes == {"a": {"32x32": 4}, "b": {"96x32": 4}}
    store = toys.stored("lab", 32)
    for row, origin in enumerate(store.manifest.origins):
        expected = np.asarray(toys.picture(int(Path(origin).stem))).transpose(2, 0, 1)
        assert (store.tiles[row] == expected).all()
