"""Images within Parquet, NumPy and HDF5 files. Each must keep its pixels, its label and its part."""

import io
import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import bench
import layouts
import toys
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 12, 16, 3), np.uint8)
LABELS = np.random.default_rng(1).permutation(24) % 3
PARTS = {"train": slice(0, 12), "val": slice(12, 18), "test": slice(18, 24)}
SPLITS = ["train"] * 12 + ["val"] * 6 + ["test"] * 6


def read(path, pixels=PIXELS, **options):
    """The samples in the order of `pixels`, each of which must be there once and unchanged."""
    bench.add_dataset("lab", path, **options)
    samples = open_dataset(DATASETS.get("lab")).samples
    found = {np.asarray(sample.image()).tobytes(): sample for sample in samples}
    assert len(samples) == len(pixels)
    return [found[one.tobytes()] for one in pixels]


def hub_file(path, rows, labels=LABELS):
    def png(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    features = {"image": {"_type": "Image"}, "label": {"names": ["TUM", "ADI", "STR"], "_type": "ClassLabel"}}
    table = pa.table({"image": list(map(png, PIXELS[rows])), "label": labels[rows]})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(about), path, row_group_size=5)


def test_a_hugging_face_folder_gives_its_classes_names_and_its_split():
    hub_file("hub/data/train-00000-of-00002.parquet", slice(0, 7))
    hub_file("hub/data/train-00001-of-00002.parquet", slice(7, 12))
    hub_file("hub/data/validation-00000-of-00001.parquet", PARTS["val"])
    hub_file("hub/data/test-00000-of-00001.parquet", PARTS["test"])
    layouts.save("hub/figure.png", 0)
    samples = read("hub")
    assert [one.label for one in samples] == [["TUM", "ADI", "STR"][label] for label in LABELS]
    assert [one.split for one in samples] == SPLITS
    assert bench.describe_dataset("lab").question is None


def test_hugging_faces_minus_one_is_no_class():
    hub_file("a.parquet", slice(None), np.where(np.arange(24) < 4, -1, LABELS))
    assert [one.label is None for one in read("a.parquet")] == [True] * 4 + [False] * 20


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_medmnist_keeps_its_labels_and_parts_across_blocks(save, monkeypatch):
    monkeypatch.setattr("bench.tiles.custom.arrays.BLOCK_BYTES", 5 * PIXELS[0].nbytes)
    arrays = {f"{part}_images": PIXELS[rows] for part, rows in PARTS.items()}
    save("pathmnist.npz", **arrays, **{f"{part}_labels": LABELS[rows, None] for part, rows in PARTS.items()})
    samples = read("pathmnist.npz")
    assert [(one.label, one.split) for one in samples] == list(zip(map(str, LABELS), SPLITS, strict=True))


@pytest.mark.parametrize(
    "stored",
    [
        PIXELS.transpose(0, 3, 1, 2),
        np.asfortranarray(PIXELS),
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.uint16) * 257,
    ],
)
def test_each_order_and_range_gives_the_same_pixels(stored):
    np.save("x.npy", stored)
    np.save("y.npy", np.eye(3)[LABELS])
    assert [one.label for one in read("x.npy")] == [f"label_{label}" for label in LABELS]


def test_standardised_pixels_are_refused():
    np.savez("a.npz", images=PIXELS / 64 - 2, labels=LABELS)
    with pytest.raises(bench.BenchError, match="white is unknown"):
        bench.add_dataset("lab", "a.npz")


def test_hdf5_gives_its_groups_as_parts_and_its_other_arrays_as_columns():
    with h5py.File("a.h5", "w") as file:
        for part, rows in PARTS.items():
            file.create_dataset(f"{part}/images", data=PIXELS[rows], chunks=(4, 12, 16, 3), compression=1)
            file[f"{part}/labels"] = [b"abc"[label : label + 1] for label in LABELS[rows]]
            file[f"{part}/patient_id"] = np.arange(24)[rows] // 3
    assert [(one.label, one.split, one.group) for one in read("a.h5")] == [
        ("abc"[LABELS[n]], SPLITS[n], str(n // 3)) for n in range(24)
    ]


def test_pcams_files_are_joined_by_name():
    tiles = layouts.pcam("d")
    samples = read("d", np.concatenate(list(tiles.values())))
    assert [one.label for one in samples] == ["0", "1"] * 9
    assert [(one.split, one.group[11:]) for one in samples[::6]] == [
        ("train", "train_tumor_001"),
        ("val", "train_normal_101"),
        ("test", "test_003"),
    ]


def test_a_table_is_joined_by_an_id_that_the_file_has_too():
    names = [f"tile-{letter}" for letter in "xwvutsrqponmlkjihgfedcba"]
    Path("d").mkdir()
    np.savez("d/images.npz", images=PIXELS, id=names)
    Path("d/labels.csv").write_text("id,label\n" + "".join(sorted(map("{},{}\n".format, names, LABELS))))
    assert [one.label for one in read("d")] == list(map(str, LABELS))


def test_a_table_whose_rows_are_numbered_out_of_order_is_not_joined_by_place():
    np.save("images.npy", PIXELS)
    Path("labels.csv").write_text("index,label\n" + "".join(f"{23 - n},{n % 2}\n" for n in range(24)))
    with pytest.raises(bench.BenchError, match="out of order"):
        bench.add_dataset("lab", "images.npy")


@pytest.mark.parametrize("names", ["trainX trainY testX testY", "xtrain ytrain X_testing y_test"])
def test_arrays_find_their_labels_however_their_names_are_joined(names):
    np.savez(
        "a.npz", **dict(zip(names.split(), [PIXELS[:12], LABELS[:12], PIXELS[12:], LABELS[12:]], strict=True))
    )
    assert [(one.label, one.split) for one in read("a.npz")] == [
        (str(LABELS[n]), "train" if n < 12 else "test") for n in range(24)
    ]


def test_lists_of_rows_give_the_split():
    np.savez("a.npz", images=PIXELS, labels=LABELS, train_idx=range(1, 24, 2), test_idx=range(0, 24, 2))
    assert [one.split for one in read("a.npz")] == ["test", "train"] * 12


def test_an_array_for_each_class_is_no_pool():
    np.savez("a.npz", tumor=PIXELS[:12], normal=PIXELS[12:])
    with pytest.raises(bench.BenchError, match="--label array"):
        bench.add_dataset("lab", "a.npz")
    assert [one.label for one in read("a.npz", label="array")] == ["tumor"] * 12 + ["normal"] * 12


def test_two_datasets_in_one_hugging_face_folder_are_not_merged():
    for name, rows in [("breast", slice(0, 12)), ("colon", slice(12, 24))]:
        hub_file(f"hub/{name}/train-00000-of-00001.parquet", rows)
    with pytest.raises(bench.BenchError, match="several datasets"):
        bench.add_dataset("lab", "hub")


def test_two_renderings_of_the_same_tiles_are_asked_about():
    np.savez("a.npz", raw=PIXELS[::-1] // 2, normalised=PIXELS, labels=LABELS)
    with pytest.raises(bench.BenchError, match=r"--path '\{normalised\}'"):
        bench.add_dataset("lab", "a.npz")
    assert [one.label for one in read("a.npz", template="{normalised}")] == list(map(str, LABELS))


def test_labels_of_another_length_are_refused():
    np.savez("a.npz", images=PIXELS, labels=LABELS[1:])
    with pytest.raises(bench.BenchError, match="23 labels for the 24 images"):
        bench.add_dataset("lab", "a.npz")


def test_nothing_is_unpickled():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    np.savez("a.npz", images=PIXELS, labels=np.array([Trap()] * 24))
    Path("b.npy").write_bytes(pickle.dumps(Trap()))
    for name in ("a.npz", "b.npy"):
        with pytest.raises(bench.BenchError, match=name):
            bench.add_dataset("lab", name)
    assert not Path("unpickled").exists()


def test_a_file_that_was_saved_anew_is_never_read_from_the_cache():
    np.savez("a.npz", images=PIXELS, labels=LABELS)
    read("a.npz")
    np.savez("a.npz", images=255 - PIXELS, labels=LABELS)
    with pytest.raises(bench.BenchError, match=r"a\.npz"):
        open_dataset(DATASETS.get("lab"))
    read("a.npz", 255 - PIXELS)


def test_a_container_is_scored_as_its_tiles_in_folders_are(one_floor):
    pixels = np.stack([toys.picture(n, n % 2) for n in range(60)])
    np.savez("a.npz", images=pixels, labels=np.arange(60) % 2, patient=np.arange(60) // 6)
    rows = ["path,label,patient"]
    for n, one in enumerate(pixels):
        Image.fromarray(one).save(f"{n}.png")
        rows.append(f"{n}.png,{n % 2},{n // 6}")
    Path("a.csv").write_text("\n".join(rows))
    scores = []
    for name in ("npz", "csv"):
        bench.add_dataset(name, f"a.{name}")
        [record] = toys.run("colour-histogram", target=name)
        scores.append(record.metrics)
    assert scores[0] == scores[1]
