"""The public datasets in their original layouts, from disk and from a mirror."""

import gzip
import hashlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import bench
import layouts
import scans
import toys
from bench.datasets import camelyon16, camelyon_files
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset


def held(name, root=None):
    if root:
        bench.add_dataset(name, root)
    return open_dataset(DATASETS.get(name))


@pytest.mark.slow
def test_breakhis_from_its_real_names(real_data):
    names = [line.split("|")[0] for line in (real_data / "breakhis/dsfold1.txt").read_text().split()]
    root = layouts.breakhis("tree", names, side=4)
    for name, counts in [
        ("breakhis", [106, 237, 115, 130, 788, 137, 169, 138]),
        ("breakhis-binary", [588, 1232]),
    ]:
        manifest = held(name, root).manifest
        assert (len(manifest), np.bincount(manifest.labels).tolist(), len(set(manifest.groups))) == (
            1820,
            counts,
            70,
        )
        cases = np.array([Path(origin).name.split("-")[2].rstrip("ABCDEFG") for origin in manifest.origins])
        splits = toys.folds(manifest, 2)
        assert len({split.test.tobytes() for split in splits}) == 10
        for split in splits:
            sides = [set(cases[part]) for part in (split.train, split.validation, split.test)]
            assert sum(map(len, sides)) == len(set(cases))
            assert len(set(manifest.labels[split.train])) == len(counts)
    for power, count in [(40, 1995), (100, 2081), (200, 2013)]:
        for name in (f"breakhis-{power}x", f"breakhis-{power}x-binary"):
            assert len(list(DATASETS.get(name)().samples(root))) == count


def test_a_breakhis_case_is_one_group_across_subtypes_and_letters():
    names = [
        "SOB_M_DC-14-13412-400-001.png",
        "SOB_M_LC-14-13412AB-400-001.png",
        "SOB_M_PC-15-190EF-400-001.png",
    ]
    assert set(held("breakhis", layouts.breakhis("tree", names)).manifest.groups) == {"14-13412", "15-190"}


def test_nct_crc_keeps_its_two_training_sets_apart():
    root = layouts.nct_crc("nct")
    for name, training in [("nct-crc", 18), ("nct-crc-nonorm", 27)]:
        bench.add_dataset(name, root)
        summary = bench.describe_dataset(name)
        assert (summary.splits, tuple(summary.classes)) == (
            {"train": training, "test": 9},
            layouts.NCT_CLASSES,
        )
        assert "not comparable" in summary.caveats[0]
    with pytest.raises(bench.BenchError, match="no images in CRC-VAL-HE-7K"):
        bench.add_dataset("nct-crc", root / "NCT-CRC-HE-100K")


def test_real_nct_crc_tiles_take_their_label_from_the_folder(real_data):
    root = layouts.nct_crc("nct")
    shutil.rmtree(root / "CRC-VAL-HE-7K")
    (root / "CRC-VAL-HE-7K").symlink_to(real_data / "nct-crc-sample/CRC-VAL-HE-7K")
    manifest = held("nct-crc", root).manifest
    test = manifest.take(manifest.is_test)
    assert len(test) == 33
    assert [test.classes[n] for n in test.labels] == [
        Path(origin).name.split("-")[0] for origin in test.origins
    ]


def test_pcam_from_hdf5_has_its_pixels_labels_and_slides():
    tiles = layouts.pcam("h5")
    opened = held("pcam", "h5")
    store = toys.stored(opened.dataset.name, 32)
    for tile, origin, label in zip(store.tiles, store.manifest.origins, store.manifest.labels, strict=True):
        part, row = origin.split("/")
        assert np.array_equal(tile.transpose(1, 2, 0), tiles[part][int(row)])
        assert label == int(row) % 2
    sides = set(zip(store.manifest.groups, store.manifest.splits, strict=True))
    assert sides == {("tumor_001", "train"), ("normal_101", "val"), ("test_003", "test")}
    Path("h5/camelyonpatch_level_2_split_test_meta.csv").unlink()
    with pytest.raises(bench.BenchError, match=r"lacks .*test_meta\.csv"):
        bench.add_dataset("pcam", "h5")


def kather(root, suffix="tif"):
    for number, slide in enumerate(["01_001", "07_002c", "10"]):
        name = f"A8D0_CRC-Prim-HE-{slide}.tif_Row_1_Col_451.{suffix}"
        layouts.save(Path(root, "Kather_texture_2016_image_tiles_5000/01_TUMOR", name), number)
    return Path(root)


def test_kathers_original_and_its_copy_differ():
    original, copy = (held("kather2016", kather(suffix, suffix)) for suffix in ("tif", "jpg"))
    assert sorted(original.manifest.groups) == ["01", "07", "10"]
    assert original.manifest.fingerprint != copy.manifest.fingerprint
    assert ["re-encoded" in opened.caveats[0] for opened in (original, copy)] == [False, True]


def test_camelyon16_is_balanced_split_by_slide_and_the_same_from_both_layouts():
    opened = held("camelyon16", layouts.camelyon16("s3"))
    assert bench.describe_dataset("camelyon16").classes_by_split == {
        "train": {"normal": 5, "tumor": 5},
        "test": {"normal": 2, "tumor": 2},
    }
    for sample in opened.samples:
        picture = np.asarray(Image.open(sample.image))
        assert picture.shape == (224, 224, 3)
        assert np.ptp(picture[..., 0]) < 8  # of one colour, so neither resampled nor across an edge
        assert (picture[0, 0, 0] < 170) == (sample.label == "tumor")
        assert (sample.split == "test") == sample.group.startswith("test")
        assert (sample.group, sample.label) != ("tumor_010", "normal")
    shutil.copytree(opened.root, "carried")
    for root in (layouts.camelyon16("old", old=True), "carried"):
        assert held("camelyon16", root).manifest.fingerprint == opened.manifest.fingerprint


def test_camelyon16_takes_its_quota_from_the_slides_in_turn(monkeypatch):
    assert 2 * sum(camelyon16.Camelyon16.each_class.values()) == 270_000
    assert camelyon16._level([1, 10, 1000], 31) == 20
    monkeypatch.setattr(camelyon16.Camelyon16, "each_class", {"train": 3, "test": 1})
    samples = held("camelyon16", layouts.camelyon16("s3")).samples
    assert len(samples) == 8
    assert [s.group for s in samples if s.label == "tumor"] == [
        "tumor_001",
        "tumor_002",
        "tumor_010",
        "test_001",
    ]


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ("annotations/test_001.xml", r"test_001\.xml are missing"),
        ("evaluation/reference.csv", r"No reference\.csv"),
    ],
)
def test_camelyon16_never_takes_a_tumour_slide_for_normal(lost, cause):
    (layouts.camelyon16("s3") / lost).unlink()
    with pytest.raises(bench.BenchError, match=cause):
        bench.add_dataset("camelyon16", "s3")


def test_an_outline_of_camelyon16_in_no_group_gives_no_tiles():
    outlines = ("Tumor", scans.square(0, 0, 224, 448)), ("None", scans.square(224, 0, 672, 448))
    scans.asap(layouts.camelyon16("s3") / "annotations/tumor_001.xml", *outlines)
    samples = held("camelyon16", "s3").samples
    assert [one.label for one in samples if one.group == "tumor_001"] == ["tumor"] * 2


def test_camelyon16_is_not_cut_onto_a_full_disk(home, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**5))
    with pytest.raises(bench.BenchError, match="Cutting camelyon16 needs"):
        bench.add_dataset("camelyon16", layouts.camelyon16("s3"))
    assert not list(home.rglob("*.png"))


def test_the_real_reference(real_data):
    tumour = camelyon_files.read_reference(real_data / "camelyon/reference.csv")
    test = [kind for slide, kind in tumour.items() if slide.startswith("test")]
    assert (len(tumour), sum(tumour.values()), len(test), sum(test)) == (399, 160, 129, 49)


def test_pcam_is_cleared_of_camelyon16s_test_slides():
    layouts.pcam("h5")
    for part, slide in [("valid", "test_001"), ("test", "test_099")]:
        meta = Path(f"h5/camelyonpatch_level_2_split_{part}_meta.csv")
        meta.write_text("wsi\n" + f"camelyon16_{slide}\n" * 6)
    held("pcam", "h5"), held("camelyon16", layouts.camelyon16("s3"))
    assert toys.run("mae", source="pcam", target="camelyon16")[0].cost.tiles == 6


def mirrored(monkeypatch, server, name):
    """Gives the dataset the checksums and sizes of the miniature that the server has."""
    dataset = DATASETS.get(name)
    files = tuple(
        file.model_copy(
            update={"checksum": f"md5:{hashlib.md5(server.files[file.name]).hexdigest()}", "size": None}
        )
        for file in dataset.info.archive.files
    )
    archive = bench.Archive(folder=dataset.info.archive.folder, files=files, unpacked=0)
    monkeypatch.setattr(dataset, "info", dataset.info.model_copy(update={"archive": archive}))


@pytest.mark.parametrize("name", ["kather2016", "nct-crc", "nct-crc-nonorm", "breakhis", "pcam"])
def test_a_fetch_gives_the_dataset_that_was_packed(name, server, monkeypatch):
    {"kather2016": kather, "breakhis": layouts.breakhis, "pcam": layouts.pcam}.get(name, layouts.nct_crc)(
        "files"
    )
    for file in DATASETS.get(name).info.archive.files:
        stem, _, ending = file.name.partition(".")
        if form := {"zip": "zip", "tar.gz": "gztar"}.get(ending):
            server.files[file.name] = Path(shutil.make_archive(stem, form, "files", stem)).read_bytes()
        else:
            content = Path("files", file.name.removesuffix(".gz")).read_bytes()
            server.files[file.name] = gzip.compress(content) if file.name.endswith(".gz") else content
    mirrored(monkeypatch, server, name)
    bench.fetch_dataset(name, mirror=server.url)
    assert held(name).manifest.fingerprint == held(name, "files").manifest.fingerprint


def test_pcam_hospitals_is_fetched_without_the_training_tiles(server, monkeypatch):
    layouts.pcam("files")
    slides = "wsi\n" + "camelyon16_test_001\ncamelyon16_test_002\n" * 3
    Path("files/camelyonpatch_level_2_split_test_meta.csv").write_text(slides)
    for file in Path("files").glob("*_test_*"):
        server.files |= {file.name: file.read_bytes(), f"{file.name}.gz": gzip.compress(file.read_bytes())}
    server.files["evaluation/reference.csv"] = b"image,center\ntest_001.tif,0\ntest_002.tif,1\n"
    mirrored(monkeypatch, server, "pcam-hospitals")
    bench.fetch_dataset("pcam-hospitals", mirror=server.url)
    assert sorted(held("pcam-hospitals").manifest.column("hospital")) == list("000111")


@pytest.mark.parametrize("keep", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_camelyon16_is_fetched_one_slide_at_a_time_and_resumes(server, monkeypatch, keep):
    root = layouts.camelyon16("s3")
    server.files = {file.relative_to(root).as_posix(): file.read_bytes() for file in root.glob("*/*")}
    sums = [f"{hashlib.md5(content).hexdigest()} *{name}\n" for name, content in server.files.items()]
    server.files["checksums.md5"] = "".join(sums).encode()
    mirrored(monkeypatch, server, "camelyon16")
    withheld = server.files.pop("images/tumor_001.tif")
    with pytest.raises(bench.BenchError, match=r"tumor_001\.tif \(404\)"):
        bench.fetch_dataset("camelyon16", "data", keep=keep, mirror=server.url)
    assert len(list(Path("data").rglob("*.tif"))) == 2 * keep
    server.files["images/tumor_001.tif"], server.asked = withheld, []
    bench.fetch_dataset("camelyon16", "data", keep=keep, mirror=server.url)
    assert (len(server.asked), len(list(Path("data").rglob("*.tif")))) == (5, 7 * keep)
    assert held("camelyon16").manifest.fingerprint == held("camelyon16", root).manifest.fingerprint
