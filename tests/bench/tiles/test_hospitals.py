from pathlib import Path

import numpy as np
import pytest

import bench
import toys
from bench.registry import DATASETS
from bench.tiles.catalogue import open_dataset
from bench.tiles.hospitals import score_by_hospital_alone


def table(header, row, count=12):
    for number in range(count):
        toys.picture(number, side=8).save(f"{number}.png")
    Path("tiles.csv").write_text("\n".join([f"path,{header}", *(f"{n}.png,{row(n)}" for n in range(count))]))
    return "tiles.csv"


def samples():
    return open_dataset(DATASETS.get("mine")).samples


def barcode(n):
    return f"TCGA-{'A7' if n < 6 else 'bh'}-{1000 + n}-01Z"


@pytest.mark.parametrize(
    ("heading", "patient", "options", "found"),
    [
        ("Medical Center", str, {}, ["X", "Y"]),
        ("site", str, {}, ["X", "Y"]),
        ("site", barcode, {}, ["A7", "BH"]),
        ("centre_id", barcode, {}, ["X", "Y"]),
        ("Klinik", str, {}, []),
        ("Klinik", barcode, {"hospital": "klinik"}, ["X", "Y"]),
        ("centre", barcode, {"hospital": "None"}, []),
    ],
)
def test_the_hospital_is_found(heading, patient, options, found):
    path = table(f"label,patient,{heading}", lambda n: f"{n % 2},{patient(n)},{'XY'[n // 6]}{'.' * (n % 2)}")
    bench.add_dataset("mine", path, **options)
    summary = bench.describe_dataset("mine")
    assert summary.classes_by_hospital == {name: {"0": 3, "1": 3} for name in found}
    assert summary.score_by_hospital_alone is None


def test_classes_that_go_with_hospitals_are_warned_of(cli):
    path = table("label,patient,hospital", lambda n: f"{int(n > 4)},{n},{'XY'[n // 6]}")
    assert "go together" in cli("data", "add", "mine", path).out
    assert bench.describe_dataset("mine").score_by_hospital_alone == pytest.approx((1 + 6 / 7) / 2)
    assert score_by_hospital_alone(np.array([[10, 1, 0], [100, 10, 0]])) == pytest.approx(0.5)
    assert "Did you mean 'hospital'" in cli("data", "add", "mine", path, "--hospital", "hospitl").err


@pytest.mark.parametrize(
    "text",
    [
        "slide,Diagnosis,Centre\nS0.svs,benign,A\nS1.svs,cancer,B\nS2.svs,NA,B",
        "Cohort\n\nCentre;Label;Slide ID;Patient\nA;benign;s0;7\nB;cancer;s1;8\nB;;s2;9\nC;other;s9;9",
    ],
)
def test_a_table_of_slides_labels_their_tiles(text):
    Path("slides.csv").write_text(text)
    bench.add_dataset("mine", table("slide", lambda n: f"S{n // 4}"), patients="slides.csv")
    assert [sample.label for sample in samples()[::4]] == ["benign", "cancer", None]
    assert list(bench.describe_dataset("mine").classes_by_hospital) == ["A", "B"]


def test_tiles_keep_their_own_labels_beside_their_patient_s():
    Path("clinic.csv").write_text("patient,diagnosis,grade\nTCGA-A7-1000,ill,3\nTCGA-BH-1006,well,1")
    path = table("slide,label", lambda n: f"{barcode(n // 6 * 6)},{n % 2}")
    bench.add_dataset("mine", path, patients="clinic.csv")
    assert [(one.label, one.columns["slide_label"]) for one in samples()[5:7]] == [
        ("1", "ill"),
        ("0", "well"),
    ]
    bench.add_dataset("mine", path, label="Grade")
    assert [(one.label, one.columns["slide_label"]) for one in samples()[5:7]] == [("3", "3"), ("1", "1")]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("S0,a\nS1,b", "no row for the slide S2"),
        ("S0,a\nS1,b\nS2,a\nS2,b", "second label"),
        ("S0,a\nS1,b\nS2,#N/A", "#N/A"),
    ],
)
def test_a_slide_without_one_clear_label_is_named(rows, cause):
    Path("slides.csv").write_text(f"slide,label\n{rows}")
    with pytest.raises(bench.BenchError, match=cause):
        bench.add_dataset("mine", table("slide", lambda n: f"S{n // 4}"), patients="slides.csv")


@pytest.mark.parametrize("heading", ["Fall", "accession"])
def test_patients_under_an_unknown_heading_are_asked_about(heading):
    names = [f"{letter}x" for letter in "abcdefgh"]
    rows = (f"{name},{n // 2 % 2},K{n // 2}" for n, name in enumerate(names))
    Path("slides.csv").write_text("\n".join([f"slide,label,{heading}", *rows]).removesuffix("K3"))
    bench.add_dataset("mine", table("slide", lambda n: names[n // 4], 32), patients="slides.csv")
    assert "K0" in bench.describe_dataset("mine").question
    assert open_dataset(DATASETS.get("mine")).may_leak


def test_a_table_of_slides_gives_the_split_and_may_name_them_by_their_files():
    Path("slides.csv").write_text(
        "patient,filename,label,Set\n1,C:\\wsi\\2.svs,a,Train\n1,3.svs,b,train\n2,1.svs,a,test"
    )
    bench.add_dataset("mine", table("slide", lambda n: 1 + n // 4), patients="slides.csv")
    assert [(s.group, s.label, s.split) for s in samples()[::4]] == [
        ("2", "a", "test"),
        ("1", "a", "train"),
        ("1", "b", "train"),
    ]
    Path("slides.csv").write_text("patient,label\n1,a\n2,b\n3,a")
    with pytest.raises(bench.BenchError, match="only their slides"):
        bench.add_dataset("mine", "tiles.csv")
