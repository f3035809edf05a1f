import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
import toys
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset
from layouts import save

HEADER = ["path", "label", "group", "split"]
ROWS = [
    [f"img/{n}, é.png", ["Ab", "01"][n % 2], ["007", "7", "1e3"][n % 3], ["train", "train", "test"][n % 3]]
    for n in range(12)
]


def table(rows=ROWS, header=HEADER, separator=",", quote='"{}"'):
    return "".join(separator.join(quote.format(cell) for cell in row) + "\n" for row in [header, *rows])


def added(text, encoding="utf-8", **options):
    for number, row in enumerate(ROWS):
        save(Path("lab", row[0]), number)
    Path("lab/table.csv").write_bytes(text.encode(encoding))
    bench.add_dataset("lab", "lab/table.csv", **options)
    return bench.describe_dataset("lab")


def tree(*folders, **options):
    for number, folder in enumerate(folders):
        for tile in range(3):
            save(Path("lab", folder, f"{tile}.png"), [number, tile], side=20 + 9 * tile)
    bench.add_dataset("lab", "lab", **options)
    return bench.describe_dataset("lab")


def test_ids_and_labels_stay_text():
    summary = added(table())
    assert summary.classes_by_split == {"train": {"01": 4, "Ab": 4}, "test": {"01": 2, "Ab": 2}}
    manifest = open_dataset(DATASETS.get("lab")).manifest
    found = zip(
        manifest.origins,
        np.array(manifest.classes)[manifest.labels],
        manifest.groups,
        manifest.splits,
        strict=True,
    )
    assert sorted(map(list, found)) == sorted(ROWS)


FORMS = {
    "semicolons": table(separator=";", quote="{}"),
    "tabs": table(separator="\t", quote="{}"),
    "excel": "\ufeff" + table().replace("\n", "\r\n"),
    "old mac": table().replace("\n", "\r"),
    "title": 'Tiles by path, "2024" batch;;;\n\nsep=;\n' + table(separator=";"),
    "empty rows and columns": ",,,,\n" + table().replace("\n", ",,\n\n,,,\n"),
    "padding": table(quote=' "{}" '),
    "headings": table(header=["File Name", " LABEL", "Patient ID", "Split"]),
    "index and order": table(
        [[n, *row[::-1], "x"] for n, row in enumerate(ROWS[::-1])], ["", *HEADER[::-1], "note"]
    ),
    "windows paths": table().replace("img/", ".\\img\\"),
    "letter case": table().replace("train", "Training").replace('"Ab"', '"ab "', 2),
    "empty patient column": table(
        [[*row, ""] for row in ROWS], ["path", "label", "slide", "split", "patient"]
    ),
    "joined": table(ROWS[:5]) + table(ROWS[5:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_table_gives_the_clean_dataset(form):
    assert added(FORMS[form]).fingerprint == added(table()).fingerprint


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table(header=ROWS[0]), "no header with a column 'path'"),
        (table([]), "no rows"),
        (table(quote="{}"), "line 2: 5 cells under 4 headings"),
        (table(header=["path", "label", "Label", "split"]), "two columns named label"),
        (table([*ROWS, ROWS[1]]), "in line 3 and line 14"),
        (table([*ROWS, ["Total", "12", "7", "test"]]), r"not there: Total \(line 14\)"),
        (table([*ROWS[:-1], [*ROWS[-1][:2], "", "test"]]), "no group in line 13"),
        (table([*ROWS[:-1], ROWS[-1][:3]]), "no split in line 13"),
        (table().replace("test", "2"), "line 4: the split '2'"),
        (table().replace('"1e3"', '"7"', 1), "group 7 in both its test and its training part"),
        (table().replace('"007"', '"#N/A"'), "line 2: #N/A is a spreadsheet's error"),
        (table([[*row, "P1"] for row in ROWS], [*HEADER, "Patient number"]), "patient P1 in both"),
        (table()[:-2], "open quote"),
    ],
)
def test_an_ambiguous_table_is_refused_and_the_earlier_one_stays(text, cause):
    before = added(table())
    Path("lab/bad.csv").write_text(text)
    with pytest.raises(bench.BenchError, match=cause):
        bench.add_dataset("lab", "lab/bad.csv")
    assert bench.describe_dataset("lab") == before


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_encodings_give_the_clean_dataset(encoding):
    text = table().replace("Ab", "nécrose “Œ”")
    assert added(text, encoding) == added(text)
    assert "nécrose “Œ”" in added(text, encoding).classes


def test_another_encoding_is_named():
    with pytest.raises(bench.BenchError, match="Save it as 'CSV UTF-8'"):
        added(table(), "utf-32")


def test_a_table_of_paths_is_a_pool_and_an_edit_is_noticed():
    assert added(table([row[:1] for row in ROWS], ["path"], quote="{}")).unlabelled == 12
    assert (
        added(
            table([[row[0], "", ""] for row in ROWS], ["path", "", ""])
            .replace('"path"', "path")
            .replace('""', "")
        ).unlabelled
        == 12
    )
    added(table())
    for edit in (table().replace('"Ab"', '"01"', 1), table().replace('"Ab"', '"new"', 1)):
        Path("lab/table.csv").write_text(edit)
        with pytest.raises(bench.BenchError, match="has changed since it was added"):
            bench.describe_dataset("lab")


def test_class_folders_with_litter_and_a_wrapper():
    summary = tree("all/a", "all/b/deeper", "all/.ipynb_checkpoints", "__MACOSX/a")
    assert (summary.classes, summary.splits) == ({"a": 3, "b": 3}, {"unassigned": 6})


def test_a_class_that_the_test_part_lacks_shifts_no_label():
    for split, labels in [("Train", "abc"), ("valid", "A"), ("test", "ac")]:
        for label in labels:
            Path("lab", split, label).mkdir(parents=True)
            for tile in range(5):
                colour = tuple(200 * (label.lower() == own) + tile + len(split + labels) for own in "abc")
                Image.new("RGB", (40 + tile, 20), colour).save(f"lab/{split}/{label}/{tile}.png")
    bench.add_dataset("lab", "lab", disease="other")
    results = toys.run("mae", target="lab")
    assert toys.record_of(results, "colour-histogram").metrics["balanced_accuracy"].mean == 1
    assert toys.record_of(results, "mae").relation == "cross-disease"


@pytest.mark.parametrize(
    ("folders", "options"),
    [
        ([".", "x"], {"labelled": False}),
        (["x", "y"], {"labelled": False}),
        (["slide_01", "Slide 2"], {}),
        (["train", "test"], {}),
    ],
)
def test_a_pool_has_no_classes(folders, options):
    summary = tree(*folders, **options)
    assert (summary.classes, summary.unlabelled) == ({}, 6)
    with pytest.raises(bench.BenchError, match="lab cannot be a target"):
        toys.run("vit-random", target="lab")


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ([".", "a"], "outside any class folder"),
        (["train/a", "extra/a"], "extra, which is no split"),
        (["a/train", "b"], "looks like a split"),
    ],
)
def test_an_ambiguous_tree_is_refused(folders, cause):
    with pytest.raises(bench.BenchError, match=cause):
        tree(*folders)


def test_groups_from_paths_refuse_a_leaking_split():
    assert tree("train/a/p1", "train/b/P1", "test/a/p2", group=r"/([pP]\d)/").groups == 2
    with pytest.raises(bench.BenchError, match="group p2 in both"):
        tree("train/b/p2", group=r"/([pP]\d)/")


def test_a_pool_is_cleared_of_the_targets_test_patients():
    added(table())
    for number, name in enumerate(["1E3", "1E3", "7", "8", "9"]):
        save(f"pool/{name}_{number}.png", [99, number])
    for cohort, tiles in [(None, 3), ("other", 5)]:
        bench.add_dataset("pool", "pool", group="^[^_]+", cohort=cohort)
        assert toys.run("mae", source="pool", target="lab")[0].cost.tiles == tiles


def test_a_table_of_patients_groups_slides_and_a_pool_needs_one_too():
    Path("patients.csv").write_text("Slide;Patient\n007.svs;A\n7;A\n1E3;B\n")
    summary = added(table(header=["path", "label", "slide", "split"]), patients="patients.csv")
    assert (summary.groups, summary.info.group_kind) == (2, "patient")
    for number, name in enumerate(["1e3", "7", "8", "9"]):
        save(f"pool/{name}_{number}.png", [99, number])
    bench.add_dataset("pool", "pool", group="^[^_]+")
    with pytest.raises(bench.BenchError, match="pool only its slides"):
        toys.run("mae", source="pool", target="lab")
    Path("more.csv").write_text("slide,patient\n1e3,B\n7,A\n8,B\n9,C\n")
    bench.add_dataset("pool", "pool", patients="more.csv")
    assert toys.run("mae", source="pool", target="lab")[0].cost.tiles == 2
    for text, cause in [
        ("007,A\n7,B\n1e3,B", "patient B in both"),
        ("007,A\n7,A", "no patient for the slide 1e3"),
    ]:
        Path("patients.csv").write_text(f"slide,patient\n{text}")
        with pytest.raises(bench.BenchError, match=cause):
            bench.describe_dataset("lab")


def test_info_counts_duplicates_and_draws_a_sheet(cli):
    tree("train/a", "train/b", "test/a")
    shutil.copy("lab/train/a/0.png", "lab/test/a/copy.png")
    shutil.copy("lab/train/b/1.png", "lab/train/b/copy.png")
    assert "Duplicates: 2; across splits: 1" in cli("data", "add", "Lab", "lab").out
    assert json.loads(cli("data", "info", "lab", "--json", "--sheet", "sheet.png").out)["tiles"] == 11
    assert np.std(np.asarray(Image.open("sheet.png"))[-100:, :100]) > 10
    assert "lab" in [entry["name"] for entry in json.loads(cli("list", "datasets", "--json").out)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("../up", "."), "cannot be a name"),
        (("new", "absent"), "no folder or file"),
        (("new", "."), "holds no images"),
        (("pcam", ".", "--unlabelled"), "Leave those options out"),
    ],
)
def test_a_mistake_in_the_command(cli, arguments, cause):
    done = cli("data", "add", *arguments)
    assert done.code == 2
    assert cause in done.err
