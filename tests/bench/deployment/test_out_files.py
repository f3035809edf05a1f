"""What `predict` and `embed` may replace."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import bench
import toys
from bench.outputs import RECEIPT

COMMANDS = [("predict", "out.csv"), ("embed", "out.npz")]


def add_lab(classes=("a", "b")):
    rows = ["path,label,patient"]
    for number in range(48):
        (folder := Path("img", classes[number % 2])).mkdir(parents=True, exist_ok=True)
        toys.picture(number, red=number % 2).save(folder / f"{number}.png")
        rows.append(f"{folder}/{number}.png,{classes[number % 2]},P{number // 4}")
    Path("labels.csv").write_text("\n".join(rows))
    bench.add_dataset("lab", "labels.csv")


@pytest.mark.parametrize(("command", "out"), COMMANDS)
@pytest.mark.parametrize("has_receipt", [True, False])
def test_only_the_same_job_s_output_is_replaced(cli, export, model, tested, command, out, has_receipt):
    def code(*arguments):
        if not has_receipt:  # version 0.1 wrote none
            Path(RECEIPT).unlink(missing_ok=True)
        return cli(command, *arguments, "--out", out).code

    np.savez("mine.npz", features=np.ones((24, 3)))
    shutil.move("mine.npz", out)
    mine = Path(out).read_bytes()
    assert (code(model, tested), Path(out).read_bytes()) == (2, mine)
    assert [code(model, tested, "--overwrite"), code(model, tested)] == [0, 0]
    ours, other = Path(out).read_bytes(), export("colour-histogram", "other", target=toys.TOY)
    assert [code(other, tested), code(model, tested / "red"), Path(out).read_bytes()] == [2, 2, ours]


def test_a_model_of_the_same_classes_is_another_job(export, tested):
    one, two = (export("vit-random", f"m{seed}", target=toys.TOY, seed=seed) for seed in (0, 1))
    bench.predict(one, tested, "out.csv")
    Path(RECEIPT).unlink()
    ours = Path("out.csv").read_bytes()
    with pytest.raises(bench.BenchError):
        bench.predict(two, tested, "out.csv")
    assert Path("out.csv").read_bytes() == ours


@pytest.mark.parametrize("has_receipt", [True, False])
def test_a_slide_s_outputs_are_replaced_until_they_are_corrected(cli, model, slide, has_receipt):
    def code():
        if not has_receipt:
            Path(RECEIPT).unlink(missing_ok=True)
        return cli("predict", model, slide, "--out", "out.csv").code

    assert [code(), code()] == [0, 0]
    corrected = Path("out.csv").read_text().replace(",purple,", ",'=pink,", 1)
    Path("out.csv").write_text(corrected)
    assert (code(), Path("out.csv").read_text()) == (2, corrected)


def test_an_input_is_never_replaced(model, slide, tested):
    add_lab()
    bench.tile_slides(slide, "cut", bench.Tiling(size=32, mpp=1), workers=1)
    for path, out, file in [
        (tested, "labels.csv", "labels.csv"),
        ("cut", "cut/manifest.csv", "cut/manifest.csv"),
        (slide, "img/a/0.csv", "img/a/0.png"),
    ]:
        before = Path(file).read_bytes()
        with pytest.raises(bench.BenchError):
            bench.predict(model, path, out, overwrite=True)
        assert Path(file).read_bytes() == before


@pytest.mark.parametrize("classes", [("-1", "+1"), ("-ve", "+ve")])
def test_signed_classes_are_written_as_they_are(export, classes):
    add_lab(classes)
    bench.predict(export("colour-histogram", target="lab"), "img", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert {row["path"].split("/")[0] for row in rows} == {row["predicted"] for row in rows} == set(classes)
