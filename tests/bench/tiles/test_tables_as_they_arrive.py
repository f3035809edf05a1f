"""Tables as spreadsheets and public datasets write them. Each tile must keep its own label."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import bench
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset
from bench.tiles.registrations import is_registered
from layouts import save

TILES = range(12)
CLASSES = ["bénin", "tumeur"]


def read(column="label"):
    """By each image's number, which `image` has painted into it."""
    found = {}
    for sample in open_dataset(DATASETS.get("lab")).samples:
        found[int(np.asarray(Image.open(sample.image))[0, 0, 0])] = getattr(sample, column)
    return found


def image(path, number):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(number).integers(0, 255, (16, 16, 3), np.uint8)
    pixels[0, 0] = number
    Image.fromarray(pixels).save(path)
    return path


def write(path, header, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows, columns=header.split(",")).to_csv(path, index=False)
    return path


def proposed(done):
    assert done.code == 2
    assert not is_registered("lab")
    lines = (line.partition("#")[0].strip() for line in done.err.splitlines())
    return [shlex.split(line)[1:] for line in lines if line.startswith("bench data add")]


def as_xls(frame, path):
    book = pytest.importorskip("xlwt").Workbook()
    sheet = book.add_sheet("tiles")
    for (row, column), cell in np.ndenumerate(np.array([frame.columns, *frame.to_numpy()], object)):
        sheet.write(row, column, cell)
    book.save(path)


def as_sheets(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame(["Made by the lab"]).to_excel(book, sheet_name="About", index=False, header=False)
        frame[:5].to_excel(book, sheet_name="first", index=False, startrow=2, startcol=1)
        frame[5:].to_excel(book, sheet_name="second", index=False)


SAVED = {
    "excel.csv": lambda frame, path: frame.to_csv(path, sep=";", encoding="cp1252", index=False),
    "utf8.csv": lambda frame, path: frame.to_csv(path, encoding="utf-8-sig", index=False),
    "unicode.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "book.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "sheets.xlsx": as_sheets,
    "book.xls": as_xls,
    "table.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_format_gives_the_same_dataset(name):
    rows = [(image(f"i/{n}.png", n), CLASSES[n % 2], 100 + n // 2) for n in TILES]
    SAVED[name](pd.DataFrame(rows, columns=["Path", "Label", "Patient"]), name)
    bench.add_dataset("lab", name)
    assert read() == {n: CLASSES[n % 2] for n in TILES}
    assert read("group") == {n: str(100 + n // 2) for n in TILES}


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls", "a.parquet", "a.npz", "a.h5"])
def test_a_damaged_file_is_named(name):
    Path(name).write_bytes(b"PK\x03\x04" + bytes(200))
    with pytest.raises(bench.BenchError, match=name):
        bench.add_dataset("lab", name)


@pytest.mark.parametrize("given", ["kaggle/train_labels.csv", "kaggle"])
def test_kaggles_ids_find_the_training_images(given, cli):
    ids = [np.random.default_rng(n).bytes(20).hex() for n in range(24)]
    for n, name in enumerate(ids):
        image(f"kaggle/{'train' if n in TILES else 'test'}/{name}.tif", n)
    write("kaggle/train_labels.csv", "id,label", [(ids[n], n % 2) for n in reversed(TILES)])
    write("kaggle/sample_submission.csv", "id,label", [(name, 0) for name in ids[12:]])
    if (done := cli("data", "add", "lab", given)).code:
        assert given == "kaggle"
        [command] = [one for one in proposed(done) if "train_labels" in one[3]]
        assert cli(*command).code == 0
    assert read() == {n: str(n % 2) for n in TILES}


def test_wilds_paths_are_made_from_several_columns(cli):
    rows = []
    for n in TILES:
        stem, x, y = f"patient_{n // 2:03}_node_{n % 3}", 96 * (n + 5), 9600 - 96 * n
        image(f"patches/{stem}/patch_{stem}_x_{x}_y_{y}.png", n)
        rows.append((n, f"{n // 2:03}", n % 3, x, y, n % 2, n // 2, n // 4, int(n % 5 == 0)))
    write("metadata.csv", ",patient,node,x_coord,y_coord,tumor,slide,center,split", rows)
    [command] = proposed(cli("data", "add", "lab", "metadata.csv"))
    assert cli(*command).code == 0
    assert read() == {n: str(n % 2) for n in TILES}
    assert read("group") == {n: f"{n // 2:03}" for n in TILES}
    assert len(bench.describe_dataset("lab").classes_by_hospital) == 3


def test_mhist_has_its_label_and_split_under_headings_of_its_own():
    rows = []
    for n in TILES:
        name = Path(image(f"mhist/images/MHIST_{'abcdefghijkl'[n] * 3}.png", n)).name
        rows.append((name, ["HP", "SSA"][n % 2], n % 4, "test" if n > 7 else "train"))
    header = "Image Name,Majority Vote Label,Number of Annotators who Selected SSA (Out of 7),Partition"
    write("mhist/annotations.csv", header, rows)
    bench.add_dataset("lab", "mhist")
    assert read() == {n: ["HP", "SSA"][n % 2] for n in TILES}
    assert read("split") == {n: "test" if n > 7 else "train" for n in TILES}


def test_sicap_has_a_column_for_each_class_and_a_workbook_for_each_part():
    grades, rows = ["NC", "G3", "G4"], []
    Path("sicap/masks").mkdir(parents=True)
    for n in TILES:
        name = Path(image(f"sicap/images/{'abcdefghijkl'[n] * 3}.png", n)).name
        Image.new("L", (16, 16)).save(f"sicap/masks/{name}")
        rows.append((name, *(int(n % 3 == grade) for grade in range(3)), int(n == 5)))
    Path("sicap/partition").mkdir()
    frame = pd.DataFrame(rows, columns=["image_name", *grades, "G4C"])
    frame[:8].to_excel("sicap/partition/Train.xlsx", index=False)
    frame[8:].to_excel("sicap/partition/Test.xlsx", index=False)
    bench.add_dataset("lab", "sicap")
    assert read() == {n: grades[n % 3] for n in TILES}
    assert read("split") == {n: "test" if n > 7 else "train" for n in TILES}


def test_a_row_with_two_classes_marked_is_refused():
    write("t.csv", "path,a,b", [(image(f"{n}.png", n), n % 2, int(n % 2 == 0 or n == 5)) for n in TILES])
    with pytest.raises(bench.BenchError, match="line 7: both a and b"):
        bench.add_dataset("lab", "t.csv", label="a,b")


@pytest.mark.parametrize("cell", ["{n}", "{n:03}.PNG", "C:\\lab\\tiles\\{n:03}.png", "/old/tiles/{n:03}.png"])
def test_a_name_finds_its_image_without_folder_ending_or_zeros(cell):
    for n in TILES:
        image(f"data/tiles/{n:03}.png", n)
    write("data/tables/t.csv", "tile,Grade", [(cell.format(n=n), CLASSES[n % 2]) for n in TILES])
    bench.add_dataset("lab", "data/tables/t.csv")
    assert read() == {n: CLASSES[n % 2] for n in TILES}


def test_ids_that_fit_two_folders_are_never_guessed(cli):
    for n in TILES:
        image(f"raw/t{n}.png", n)
        image(f"normalised/t{n}.png", 50 + n)
    write("t.csv", "id,label", [(f"t{n}", n % 2) for n in TILES])
    done = cli("data", "add", "lab", "t.csv")
    assert done.code == 2
    assert "--path" in done.err
    bench.add_dataset("lab", "t.csv", template="normalised/{id}.png")
    assert read() == {50 + n: str(n % 2) for n in TILES}


def test_a_table_whose_label_is_unclear_proposes_each_command_and_is_no_pool(cli):
    write("t.csv", "path,Grade,Necrosis", [(image(f"{n}.png", n), n % 3, "ab"[n % 2]) for n in TILES])
    outcomes = []
    for command in proposed(cli("data", "add", "lab", "t.csv")):
        assert cli(*command).code == 0
        outcomes.append(tuple(bench.describe_dataset("lab").classes))
        bench.remove_dataset("lab")
    assert sorted(outcomes) == [(), ("0", "1", "2"), ("a", "b")]


def test_it_ends_with_what_it_understood_and_a_command_that_plans(cli):
    rows = [(image(f"{n}.png", n), "ab"[n % 2], n // 2, "XY"[n // 6]) for n in TILES]
    done = cli("data", "add", "lab", write("t.csv", "path,label,patient,centre", rows), "--mpp", 0.25)
    said = dict(map(str.strip, line.split(":", 1)) for line in done.out.splitlines()[-6:])
    assert [said[key] for key in ("Classes", "Groups", "Hospital")] == ["a, b", "6 patients", "X, Y"]
    assert said["Scale"] == "16x16 px at 0.25 um/px"
    assert open_dataset(DATASETS.get("lab")).dataset.info.microns_per_pixel == 0.25
    command = [word.replace("timm:resnet18.a1_in1k", "resnet-random") for word in shlex.split(said["Next"])]
    assert cli(*command[1:], "--dry-run").code == 0
    assert cli("data", "add", "lab", "t.csv", "--mpp", 250).code == 2


def test_a_png_with_a_scanners_profile_is_read():
    for n in TILES:
        path = image(f"d/{CLASSES[n % 2]}/{n}.png", n)
        Image.open(path).copy().save(path, icc_profile=bytes(3_000_000))
    bench.add_dataset("lab", "d")
    assert bench.describe_dataset("lab").tiles == 12


def test_a_table_of_patients_is_not_joined_to_slides_of_the_same_number():
    for n in TILES:
        save(f"d/{'ab'[n % 2]}/wsi{n // 2}_{n}.png", n)
    write("patients.csv", "patient,age", [(n, 50 + n) for n in range(6)])
    with pytest.raises(bench.BenchError, match="know only their slides"):
        bench.add_dataset("lab", "d", group=r"wsi(\d+)", patients="patients.csv")


def test_merged_cells_and_sheets_with_other_headings_lose_no_label():
    frame = pd.DataFrame(
        [(image(f"{n}.png", n), CLASSES[n // 3 % 2]) for n in TILES], columns=["file", "label"]
    )
    with pd.ExcelWriter("t.xlsx") as book:
        frame[:6].set_index(["label", "file"]).to_excel(book, sheet_name="Train")
        frame[6:].rename(columns={"label": "Class"}).to_excel(book, sheet_name="Test", index=False)
    bench.add_dataset("lab", "t.xlsx")
    assert read() == {n: CLASSES[n // 3 % 2] for n in TILES}
    assert read("split") == {n: "train" if n < 6 else "test" for n in TILES}


@pytest.mark.parametrize("name", ["{part}/metadata.jsonl", "{part}.json", "lists/{part}.txt"])
def test_a_folder_is_read_through_the_table_of_each_part(name):
    for part, numbers in [("train", TILES[:6]), ("test", TILES[6:])]:
        rows = [(Path(image(f"d/{part}/{n % 6}.png", n)).name, CLASSES[n // 3 % 2]) for n in numbers]
        frame, path = pd.DataFrame(rows, columns=["file_name", "label"]), Path("d", name.format(part=part))
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".txt":
            frame.to_csv(path, sep="\t", index=False)
        else:
            frame.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    bench.add_dataset("lab", "d")
    assert read() == {n: CLASSES[n // 3 % 2] for n in TILES}
    assert read("split") == {n: "train" if n < 6 else "test" for n in TILES}


def test_tables_beside_class_folders_give_their_split_and_patients(cli):
    for part, numbers in [("train", TILES[:8]), ("test", TILES[8:])]:
        rows = [(image(f"d/images/{'ab'[n % 2]}/{n}.png", n)[2:], n // 2) for n in numbers]
        write(f"d/splits/{part}.csv", "path,patient", rows)
    assert cli(*proposed(cli("data", "add", "lab", "d"))[0]).code == 0
    assert read() == {n: "ab"[n % 2] for n in TILES}
    assert read("split") == {n: "train" if n < 8 else "test" for n in TILES}
    assert read("group") == {n: str(n // 2) for n in TILES}


@pytest.mark.parametrize(
    ("header", "cause"),
    [("id,diagnosis\n", r"not there: images/t0\b"), ("", "no header")],
    ids=["gone", "bare"],
)
def test_a_faulty_table_makes_no_pool_and_takes_no_mask_for_a_tile(header, cause, cli):
    Path("d/masks").mkdir(parents=True)
    for n in TILES:
        Image.new("L", (16, 16)).save(f"d/masks/t{n}.png")
        if n or not header:
            image(f"d/images/t{n}.png", n)
    Path("d/t.csv").write_text(header + "".join(f"t{n},{n % 2}\n" for n in TILES))
    assert proposed(cli("data", "add", "lab", "d"))[0][3].endswith("t.csv")
    with pytest.raises(bench.BenchError, match=cause):
        bench.add_dataset("lab", "d/t.csv")


def test_the_training_table_never_labels_the_test_images():
    write("d/train.csv", "id,label", [(Path(image(f"d/test/{n}.png", n)).stem, n % 2) for n in TILES])
    with pytest.raises(bench.BenchError, match="name no images"):
        bench.add_dataset("lab", "d/train.csv")


def test_a_row_for_each_slide_labels_all_its_tiles(cli):
    slides = ["ash", "birch", "cedar", "elm"]
    for n in TILES:
        image(f"d/tiles/{slides[n % 4]}_{n // 4}.png", n)
    write("d/t.csv", "image_id,isup_grade", [(name, number % 2) for number, name in enumerate(slides)])
    assert cli(*proposed(cli("data", "add", "lab", "d/t.csv"))[0]).code == 0
    assert read() == {n: str(n % 2) for n in TILES}


def test_a_heading_that_only_ends_in_label_is_not_preferred_to_other_words(cli):
    rows = [(image(f"{n}.png", n), CLASSES[n % 2], ["sharp", "blurry"][n // 9]) for n in TILES]
    assert len(proposed(cli("data", "add", "lab", write("t.csv", "file,tissue,quality_label", rows)))) == 3
