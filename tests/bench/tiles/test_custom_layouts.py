"""What `data add` makes of folders and columns: classes, ids, splits and masks."""

import json
import re
import shlex
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
import toys
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset
from layouts import save

PATIENTS, EACH = 8, 6
TILES = [(patient, tile) for patient in range(PATIENTS) for tile in range(EACH)]
SURNAMES = ["ash", "birch", "cedar", "elm", "fir", "oak", "pine", "yew"]


def fields(patient, tile):
    random = np.random.default_rng([patient, tile])
    return {
        "p": patient,
        "t": tile,
        "n": patient * EACH + tile,
        "label": ["normal", "tumor"][tile % 2],
        "bit": tile % 2,
        "half": tile // 3,
        "letter": "AB"[tile // 3],
        "name": SURNAMES[patient],
        "hex": random.bytes(8).hex(),
        "uuid": uuid.UUID(bytes=random.bytes(16)),
        "slide_uuid": uuid.UUID(bytes=np.random.default_rng(patient).bytes(16)),
        "x": 224 * (tile // 2),
        "y": 224 * patient,
        "part": "test" if patient >= 6 else "train",
        "tested": patient >= 6,
        "mixed": "test" if tile >= 4 else "train",
        "site": patient % 2,
        "id": 9017 + 13 * patient,
    }


def folder(path, name="lab", **options):
    for patient, tile in TILES:
        save(Path(name, path.format(**fields(patient, tile))), [len(name), patient, tile], side=16)
    bench.add_dataset(name, name, **options)
    return manifest_of(name)


def table(columns, path="{hex}.png", name="lab", **options):
    columns = {"path": f"{name}/{path}", "label": "{label}"} | columns
    columns = {heading: cell for heading, cell in columns.items() if cell}
    rows = [",".join(columns)]
    for patient, tile in TILES:
        save(Path(name, path.format(**fields(patient, tile))), [len(name), patient, tile], side=16)
        rows.append(",".join(columns.values()).format(**fields(patient, tile)))
    Path(f"{name}.csv").write_text("\n".join(rows))
    bench.add_dataset(name, f"{name}.csv", **options)
    return manifest_of(name)


def manifest_of(name="lab"):
    return open_dataset(DATASETS.get(name)).manifest


def patients_in(manifest, name="lab"):
    """From the pixels, so that no name is trusted."""
    known = {}
    for patient, tile in TILES:
        known[toys.picture([len(name), patient, tile], side=16).tobytes()] = patient
    root = Path(name) if Path(name, manifest.origins[0]).exists() else Path()
    return np.array([known[Image.open(root / origin).tobytes()] for origin in manifest.origins])


def assert_split_by_patient(manifest):
    patients = patients_in(manifest)
    assert len(set(zip(patients, manifest.group_numbers, strict=True))) == PATIENTS
    assert len(set(manifest.group_numbers)) == PATIENTS
    for split in toys.folds(manifest):
        assert not set(patients[split.test]) & set(patients[np.concatenate([split.train, split.validation])])


def scored(source=toys.TOY):
    return toys.run("colour-histogram", source=source, target="lab")


def proposed(flag, action=scored):
    with pytest.raises(bench.BenchError) as refusal:
        action()
    return shlex.split(re.search(rf"{flag} ('[^']*'|\S+)", str(refusal.value))[1])[0]


@pytest.fixture(autouse=True)
def no_other_floors(monkeypatch):
    toys.keep_floors(monkeypatch)


@pytest.mark.parametrize(
    "path",
    [
        "{label}/patient_{p:02}_tile_{t}.png",
        "{label}/img-Patient{p}-node{half}-{t}.png",
        "{label}/Case {p} ({t}).png",
        "{label}/P{p}_{t}.png",
        "{label}/slide-{id}_{t}.png",
        "{label}/TCGA-AB-{id}-01Z-00-DX{half}_{t}.png",
        "{label}/tcga-ab-{id}-dx{half}/{t}.png",
        "{label}/subject_{name}/{t}.png",
        "{label}/{id}/{t}.png",
        "patient_{p}/{label}/{t}.png",
        "patient_{p}/slide_{half}/{label}/{t}.png",
        "{id}/{label}/{id}_idx5_x{x}_y351.png",
        "S{p}/{label}/{t}.png",
        "unzipped/{id}/{label}/images/{t}.png",
    ],
)
def test_plain_ids_in_paths_need_no_option(path):
    manifest = folder(path)
    assert manifest.classes == ("normal", "tumor")
    assert_split_by_patient(manifest)
    assert bench.describe_dataset("lab").question is None


@pytest.mark.parametrize(
    "path",
    [
        "{label}/{hex}_CRC-Prim-HE-0{p}_00{half}.tif_Row_{x}_Col_1.png",
        "{label}/S21-{id}_{t}.png",
        "{label}/S21_{id}_{t}.png",
        "{label}/{t}_B{p}.png",
        "{label}/{p}_{t}.png",
        "{label}/{n}_{id}.png",
        "{label}/{id}t{t}.png",
        "{label}/{label}_{p}_{t}.png",
        "{label}/{name}{t}.png",
        "{label}/{name} {hex}.png",
        "{label}/H{id}x{x}y{t}.png",
        "{label}/{slide_uuid}_{x}_{t}.png",
        "{label}/SOB_M_DC-14-{id}AB-400-00{t}.png",
        "{label}/M{p} [d=2,x={x},y={t},w=448,h=448].png",
        "{label}/batch{half}/S21-{id}_{t}.png",
        "{label}/2021-03-0{half}/S21-{id}_{t}.png",
        "{label}/{id}{letter}_{t}.png",
    ],
)
def test_a_shared_part_of_names_stops_scoring_and_the_proposed_group_is_the_patient(path):
    assert not folder(path).is_grouped
    bench.add_dataset("lab", "lab", group=proposed("--group"))
    assert_split_by_patient(manifest_of())
    assert bench.describe_dataset("lab").question is None


@pytest.mark.parametrize(
    "path",
    [
        "{label}/{id}_slide_{half}_{hex}.png",
        "{label}/B{p}_case{half}_{hex}.png",
        "{label}/p{n}_S21-{id}.png",
        "{label}/case_2021_00{p}_{t}.png",
    ],
)
def test_a_plain_id_that_is_numbered_anew_for_each_patient_is_asked_about(path):
    folder(path)
    bench.add_dataset("lab", "lab", group=proposed("--group"))
    assert_split_by_patient(manifest_of())


def test_an_id_with_one_tile_in_each_class_is_asked_about():
    for patient, tile in TILES:
        save(f"lab/class{tile}/B{patient}_{100 + patient * EACH + tile}.png", [3, patient, tile], side=16)
    bench.add_dataset("lab", "lab")
    bench.add_dataset("lab", "lab", group=proposed("--group"))
    assert_split_by_patient(manifest_of())


def test_group_none_is_not_kept_for_other_data():
    folder("{label}/{n}.png", group="none")
    Path("lab").rename("earlier")
    folder("{label}/patient_{p}_{t}.png", "new")
    bench.add_dataset("lab", "new")
    assert len(set(manifest_of().groups)) == PATIENTS


def test_group_none_scores_by_tile_and_is_kept():
    folder("{label}/S21-{id}_{t}.png", group="none")
    bench.add_dataset("lab", "lab")
    [record] = scored()
    assert any("by tile" in note for note in record.notes)


@pytest.mark.parametrize(
    "path",
    [
        "{label}/{n}.png",
        "{label}/{hex}.png",
        "{label}/{uuid}.png",
        "{label}/{label}_{n:04}.png",
        "{label}/tile ({n}).png",
        "{label}/patch{n:07}_20x.png",
        "{label}/x{x}_y{y}.png",
        "{label}/{x}_{y}.png",
        "{label}/TUM-TCGA-{hex}.png",
        "{mixed}/{label}/{mixed}_{n}.png",
        "{part}/{label}/S21-{id}_{t}.png",
    ],
)
def test_names_that_give_nothing_away_are_scored_without_an_option(path):
    assert not folder(path).is_grouped
    assert not open_dataset(DATASETS.get("lab")).may_leak


def test_a_given_split_that_parts_a_possible_id_is_not_scored():
    folder("{mixed}/{label}/S21-{id}_{t}.png")
    bench.add_dataset("lab", "lab", group=proposed("--group"), split="none")
    assert_split_by_patient(manifest_of())


@pytest.mark.slow
def test_kathers_own_names_lead_to_its_ten_slides(real_data):
    bench.add_dataset("lab", root := real_data / "kather2016")
    bench.add_dataset("lab", root, group=proposed("--group"))
    manifest = manifest_of()
    slides = [re.search(r"HE-(\d\d)", origin)[1] for origin in manifest.origins]
    assert len(set(zip(slides, manifest.groups, strict=True))) == len(set(manifest.groups)) == 10


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_barcode": "{id}"},
        {"case_submitter_id": "{name}"},
        {"Participant ID": "{p}"},
        {"DonorNo.": "{p}"},
        {"MRN": "{id}"},
        {"subject_id": "{p}", "case_id": "{p}-{half}"},
        {"case_id": "{p}", "patient_id": "{p}-{half}"},
        {"group": "{p}-{half}", "patient": "{p}"},
        {"slide": "{half}", "patient": "{p}"},
        {"slide": "{name}{half}", "specimen_id": "{p}"},
        {"slide": "TCGA-AB-{id}-01Z-00-DX{half}.svs"},
        {"source": "TCGA.AB.{id}.01A"},
        {"patient": "{p}-{half}", "slide": "TMA{p}"},
        {"slide": "{id}", "centre": "{site}", "x": "{x}", "age": "6{site}"},
    ],
)
def test_a_table_is_split_by_its_coarsest_id(columns):
    assert_split_by_patient(table(columns))
    assert bench.describe_dataset("lab").question is None


def test_ids_in_a_tables_paths_count_too():
    assert_split_by_patient(table({"slide": "{p}-{half}"}, "patient_{p}_{t}.png"))


@pytest.mark.parametrize(
    "columns",
    [
        {"Fallnummer": "{id}"},
        {"who": "{name}", "confidence": "0.{id}", "x": "{x}"},
        {"source_image": "{id}.svs", "sample_id": "{n}"},
        {"slide": "{name}{half}", "Akte": "{id}"},
        {"slide": "{half}", "Akte": "{p}"},
    ],
)
def test_a_column_that_looks_like_ids_is_asked_about(columns):
    table(columns)
    bench.add_dataset("lab", "lab.csv", group=proposed("--group"))
    assert_split_by_patient(manifest_of())


@pytest.mark.parametrize("slide", ["S21-{id}-A{half}", "{id}_{half}", "H{id}B{half}"])
def test_slides_that_begin_alike_are_asked_about(slide):
    table({"slide": slide})
    with pytest.raises(bench.BenchError, match="--patients"):
        scored()
    bench.add_dataset("lab", "lab.csv", group="slide")
    assert scored()


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"subject": "{p}", "case": "{t}"}, "(?s)--group case .*--group subject"),
        ({"patient": "1.2345{p}E+11"}, "rounded"),
        ({"patient": "{p}-Mar"}, "date"),
        ({"patient": "Mar-2{p}"}, "date"),
        ({"kfold": "{site}"}, "--split none"),
        ({"fold": "{site}"}, "--split none"),
        ({"is_valid": "{tested}"}, "--split is_valid"),
        ({"first": "{part}", "second": "{mixed}"}, "--split first"),
    ],
)
def test_a_table_with_two_readings_is_refused(columns, cause):
    with pytest.raises(bench.BenchError, match=cause):
        table(columns)


@pytest.mark.parametrize(
    ("columns", "path", "options"),
    [
        ({"set": "{part}"}, "{hex}.png", {}),
        ({"Group": "{part}"}, "{hex}.png", {}),
        ({"Verwendung": "{part}ing"}, "{hex}.png", {}),
        ({"is_test": "{tested}"}, "{hex}.png", {}),
        ({"holdout": "{tested}"}, "{hex}.png", {}),
        ({}, "{part}_set/{hex}.png", {}),
        ({"is_valid": "{tested}"}, "{hex}.png", {"split": "is_valid"}),
        ({"first": "{mixed}", "second": "{part}"}, "{hex}.png", {"split": "Second"}),
        ({}, "{part}/{hex}.png", {}),
    ],
)
def test_a_given_split_is_kept_under_any_heading(columns, path, options):
    manifest = table(columns, path, **options)
    assert (manifest.is_test == (patients_in(manifest) >= 6)).all()


@pytest.mark.parametrize("path", ["{part}/{label}/{hex}.png", "{label}/{part}/{hex}.png"])
@pytest.mark.parametrize("held_out", ["val", "Validation", "dev", "holdout", "test_set"])
def test_val_is_the_test_part_where_there_is_no_other(path, held_out, monkeypatch):
    plain = fields
    monkeypatch.setitem(
        globals(), "fields", lambda p, t: plain(p, t) | {"part": held_out if p >= 6 else "train"}
    )
    manifest = folder(path)
    planned = toys.graph("colour-histogram", target="lab")
    for split in planned.context.get(planned.data[0]).folds:
        assert sorted(split.test) == list(np.flatnonzero(patients_in(manifest) >= 6))


def test_a_table_of_ids_within_the_folder_is_not_passed_over():
    table({"patient": "{p}"}, "{label}/{hex}.png")
    Path("lab/tiles.csv").write_text(Path("lab.csv").read_text().replace("lab/", ""))
    with pytest.raises(bench.BenchError, match=r"tiles\.csv"):
        bench.add_dataset("lab", "lab")
    bench.add_dataset("lab", "lab", group="none")
    assert not manifest_of().is_grouped


def test_label_and_path_name_a_tables_columns():
    clean = table({})
    columns = {"path": "", "label": "", "Tile ID": "{hex}", "Dx": "{label}"}
    assert table(columns, template="lab/{Tile ID}.png", label="dx").fingerprint == clean.fingerprint
    with pytest.raises(bench.BenchError, match="Did you mean 'dx'"):
        table(columns, label="dxx")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["a", "b", "NA", "n/a", "NaN", "<NA>"], {"a": 8, "b": 8}),
        (["0", "1", "0.0", "1.0", "1.00", ""], {"0": 16, "1": 24}),
        (["-1", "+1", "-1", "+1", "-1.0", "NULL"], {"+1": 16, "-1": 24}),
        (["3+4", "4+3", "none", "-", "+", "+"], {"+": 16, "-": 8, "3+4": 8, "4+3": 8, "none": 8}),
    ],
)
def test_missing_labels_and_numbers(labels, classes):
    table({"label": "<{t}>"})
    text = re.sub(r"<(\d)>", lambda found: labels[int(found[1])], Path("lab.csv").read_text())
    Path("lab.csv").write_text(text)
    bench.add_dataset("lab", "lab.csv")
    summary = bench.describe_dataset("lab")
    assert (summary.classes, summary.unlabelled) == (classes, len(TILES) - sum(classes.values()))


@pytest.mark.parametrize(
    "path", ["organ{site}/{label}/{hex}.png", "{name}/{label}/{t}.png", "{p}/{bit}/{t}.png"]
)
def test_two_levels_that_may_be_classes_are_refused_with_the_path(path):
    template = proposed("--path", lambda: folder(path))
    assert folder(path, template=template).classes in [("normal", "tumor"), ("0", "1")]


def test_a_template_names_levels_joins_labels_and_leaves_out_the_rest():
    path = "{name}/{label}/{half}/{t}.png"
    assert_split_by_patient(folder(path, template="{patient}/{label}/*"))
    manifest = folder(path, template="{patient}/{label}/{label}/*")
    assert manifest.classes == ("normal/0", "normal/1", "tumor/0", "tumor/1")
    assert len(folder(path, template="{patient}/{label}/1/*.png")) == len(TILES) // 2


@pytest.mark.parametrize(
    "names",
    [
        ("p16_pos", "p16_neg"),
        ("pT1", "pT2"),
        ("0", "1"),
        ("label_0", "label_1"),
        ("case_pos", "case_neg"),
        ("8500", "8520"),
    ],
)
def test_classes_with_numbers_stay_classes(names):
    for number, name in enumerate(names * 3):
        save(f"lab/{name}/{number}.png", number)
    bench.add_dataset("lab", "lab")
    assert (manifest_of().classes, manifest_of().is_grouped) == (tuple(sorted(names)), False)


def mask(path, number, mode):
    labels = np.zeros((16, 16), np.uint8)
    labels[: number % 12] = 1 + number % 3
    image = Image.fromarray(labels * (1 if mode == "P" else 80)).convert(mode)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.mark.parametrize(
    ("tile", "beside", "mode"),
    [
        ("{label}/{n}.jpg", "{label}/{n}.png", "P"),
        ("{label}/{n}.png", "{label}/{n}_mask.png", "L"),
        ("{label}/img_{n}.png", "{label}/gt_{n}.png", "RGB"),
        ("{label}/{n}.png", "{label}/{n}-m.bmp", "1"),
        ("{label}/{n}.png", "{label}/{n}mask.png", "L"),
        ("{label}/{n}.png", "{label}/{n}_mask_1.png", "L"),
        ("{label}/images/{n}.png", "{label}/labels/{n}.png", "RGB"),
        ("images/{label}/{n}.png", "Masks/{hex}.jpg", "RGB"),
        ("{label}/{hex}.png", "inst/{hex}.tif", "I;16"),
    ],
)
def test_masks_are_left_out_and_counted(tile, beside, mode, cli):
    clean = folder(tile)
    for number, (patient, place) in enumerate(TILES):
        mask(Path("lab", beside.format(**fields(patient, place))), number, mode)
    assert f"{len(TILES)} masks" in cli("data", "add", "lab", "lab").err
    assert manifest_of().fingerprint == clean.fingerprint


def test_blank_grey_and_oddly_named_tiles_are_no_masks():
    for number in range(6):
        save(f"lab/tumor/{number}.png", number)
        save(f"lab/in_mask/{number}.png", 10 + number)
        for name in ("glass", "grey"):
            Path("lab", name).mkdir(exist_ok=True)
        Image.new("RGB", (32, 32), (240 + number,) * 3).save(f"lab/glass/{number}.png")
        toys.picture(20 + number).convert("L").save(f"lab/grey/{number}.png")
    bench.add_dataset("lab", "lab")
    assert bench.describe_dataset("lab").classes == dict.fromkeys(["glass", "grey", "in_mask", "tumor"], 6)


def pretrained_patients():
    planned = toys.graph("mae", "pool", "lab")
    *_, source = map(planned.context.get, planned.data)
    return set(patients_in(source.manifest.take(source.rows), "pool"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("{p}", "patient_{p}/{t}.png"),
        ("{p}.0", "Patient-00{p}_{t}.png"),
        ("P00{p}", "case{p}/{t}.png"),
        ("TCGA-AB-{id}", "TCGA-AB-{id}-01Z-00-DX2/{t}.png"),
    ],
)
def test_a_pools_plain_ids_keep_test_patients_out_of_pretraining(theirs, ours):
    table({"patient": theirs, "split": "{part}"})
    folder(ours, "pool")
    assert pretrained_patients() == set(range(6))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("00{p}", "{p}"),
        ("{id}", "{id}.0"),
        ("1200{p}", "12.00{p}"),
        ("s21/{id}", "S21-{id}"),
        ("A{p}", "A{p}-2"),
        ("{id}123456789012", "{id}123456789010"),
    ],
)
def test_one_id_written_in_two_ways_is_one_patient(theirs, ours):
    table({"patient": theirs, "split": "{part}"})
    table({"patient": ours, "label": ""}, name="pool")
    assert pretrained_patients() == set(range(6))


def test_a_pool_with_possible_ids_is_asked_about_only_within_a_cohort():
    table({"patient": "B{id}", "split": "{part}"})
    folder("B{id}/{t}.png", "pool")
    group = proposed("--group", pretrained_patients)
    bench.add_dataset("pool", "pool", cohort="elsewhere")
    assert pretrained_patients() == set(range(8))
    bench.add_dataset("pool", "pool", cohort="own", group=group)
    assert pretrained_patients() == set(range(6))


def test_a_pool_whose_files_are_named_after_the_targets_patients_is_asked_about():
    table({"patient": "B{id}", "split": "{part}"})
    for patient in range(PATIENTS):
        save(f"pool/B{fields(patient, 0)['id']}.png", [4, patient, 0], side=16)
    bench.add_dataset("pool", "pool")
    bench.add_dataset("pool", "pool", group=proposed("--group", pretrained_patients))
    assert pretrained_patients() == set(range(6))


def test_adding_a_pool_again_keeps_it_a_pool():
    folder("{label}/{hex}.png", labelled=False)
    assert folder("{label}/{hex}.png").classes == ()
    assert folder("{label}/{hex}.png", labelled=True).classes == ("normal", "tumor")


def as_version_1(home, manifest, labelled=True):
    """As the release stored a dataset that it read without ids or a split."""
    file, described = home / "datasets/lab.json", home / "datasets/own/lab.json"
    saved = json.loads(file.read_text()) | {"format": 1, "manifest": manifest.to_json()}
    file.write_text(json.dumps(saved))
    info = json.loads(described.read_text())["info"] | {"classes": manifest.classes, "group_kind": "group"}
    reading = {"labelled": labelled, "group_pattern": None, "patients": None}
    described.write_text(json.dumps({"format": 1, "reading": reading, "info": info}))


def test_a_registration_of_version_1_gets_its_patients(home):
    as_version_1(home, folder("{label}/patient_{p}_{t}.png", group="none"))
    assert_split_by_patient(manifest_of())
    assert bench.describe_dataset("lab").info.group_kind == "patient"


def test_one_that_cannot_be_read_anew_opens_and_is_not_scored(home):
    as_version_1(home, folder("{name}/{label}/{t}.png", template="{label}/*", group="none"))
    assert bench.describe_dataset("lab").classes == dict.fromkeys(SURNAMES, EACH)
    assert proposed("--path") == "*/{label}/*"


def test_a_change_since_version_1_is_still_noticed(home):
    as_version_1(home, table({}))
    text = Path("lab.csv").read_text()
    Path("lab.csv").write_text(text.replace("tumor", "normal", 1))
    with pytest.raises(bench.BenchError, match="has changed"):
        manifest_of()
    Path("lab.csv").write_text(text)
    shutil.copy(*sorted(Path("lab").iterdir())[:2])
    with pytest.raises(bench.BenchError, match="has changed"):
        manifest_of()
