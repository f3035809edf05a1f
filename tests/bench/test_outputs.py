import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bench import BenchError
from bench.outputs import RECEIPT, Outputs, written_in


def write(file, text, job="one", inputs=(), overwrite=False):
    outputs = Outputs("predict", job, overwrite)
    outputs.claim([file], inputs)
    outputs.write(file, text)


def test_a_job_replaces_only_its_own_unedited_output(tmp_path):
    file = tmp_path / "new" / "out.csv"
    write(file, "first\n")
    write(file, "second\n")
    assert sorted(path.name for path in file.parent.iterdir()) == [RECEIPT, "out.csv"]
    with pytest.raises(BenchError, match=r"another job.*--overwrite"):
        write(file, "other\n", job="two")
    assert file.read_text() == "second\n"
    file.write_text("Second\n")
    with pytest.raises(BenchError, match=r"edited.*--overwrite"):
        write(file, "third\n")
    assert file.read_text() == "Second\n"
    write(file, "other\n", job="two", overwrite=True)
    write(file, "again\n", job="two")
    assert file.read_text() == "again\n"


def test_a_file_that_appears_during_the_work_stays(tmp_path):
    file, outputs = tmp_path / "out.csv", Outputs("predict")
    outputs.claim([file])
    file.write_text("mine")
    with pytest.raises(BenchError, match="--overwrite"):
        outputs.write(file, "ours")
    assert (file.read_text(), list(tmp_path.iterdir())) == ("mine", [file])


@pytest.mark.parametrize(
    "spelling", ["labels.csv", "sub/../labels.csv", "soft.csv", "hard.csv", "up/labels.csv"]
)
def test_an_input_is_never_replaced(tmp_path, spelling):
    (table := tmp_path / "labels.csv").write_text("mine")
    (tmp_path / "sub").mkdir()
    (tmp_path / "up").symlink_to(tmp_path)
    (tmp_path / "soft.csv").symlink_to(table)
    (tmp_path / "hard.csv").hardlink_to(table)
    for out, given in [(tmp_path / spelling, table), (table, tmp_path / spelling)]:
        with pytest.raises(BenchError, match="is an input"):
            write(out, "ours", inputs=[tmp_path / "gone.png", given], overwrite=True)
    assert table.read_text() == "mine"


def test_the_receipt_travels_with_its_folder(tmp_path):
    write(tmp_path / "a/out/p.csv", "x\ny\n", job=tmp_path / "a/tiles")
    shutil.move(tmp_path / "a", tmp_path / "b")
    (file := tmp_path / "b/out/p.csv").write_bytes(b"x\r\ny\r\n")  # as git checks it out on Windows
    with pytest.raises(BenchError, match="another job"):
        write(file, "z", job=tmp_path / "b/others")
    write(file, "z", job=tmp_path / "b/tiles")
    assert file.read_text() == "z"
    assert "/" not in (file.parent / RECEIPT).read_text()


def test_a_job_that_was_interrupted_before_its_file_was_renamed_runs_again(tmp_path, monkeypatch):
    write(file := tmp_path / "out.csv", "first")

    def interrupted(self, target, replace=Path.replace):
        if target == file:
            raise KeyboardInterrupt
        replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        write(file, "second")
    write(file, "third")
    assert file.read_text() == "third"


def test_jobs_that_share_a_folder_all_keep_their_receipts(tmp_path):
    names = [f"{number}.csv" for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: write(tmp_path / name, name), names))
    assert set(written_in(tmp_path)) == set(names)
