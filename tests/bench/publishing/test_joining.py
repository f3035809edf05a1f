import json
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest

import bench
import toys
from bench.results.published import Index, PublishedBoard
from bench.tiles.packs import CONTENTS, CREDITS
from bench.tiles.registrations import is_registered, read_registration
from made_up import record

pytestmark = pytest.mark.usefixtures("one_floor")
RUN = {"suite": "toy.toml", "source": "pcam", "target": "pcam", "protocol": "transfer"}


def write_tiles(folder, seed=0):
    for number in range(48):
        part, label = "test" if number < 16 else "train", ("normal", "tumor")[number % 2]
        Path(folder, part, label).mkdir(parents=True, exist_ok=True)
        toys.picture([seed, number], red=number % 2).save(Path(folder, part, label, f"{number}.png"))


@pytest.fixture(autouse=True)
def published(monkeypatch, one_floor, blank_plots):
    """A board of one method on a tiny copy of pcam, in place of ours."""
    shutil.copy(toys.SUITE, "toy.toml")
    write_tiles("data/pcam")
    bench.add_dataset("pcam", "data/pcam")
    bench.run("mae", **RUN, precision="fp32")
    bench.add_to_leaderboard("results")
    boards = Index.model_validate_json(Path("leaderboard/boards.json").read_bytes()).boards
    monkeypatch.setattr("bench.engine.joining.published_boards", lambda: boards)
    as_files = [board.model_copy(update={"suite": "toy.toml"}) for board in boards]
    monkeypatch.setattr("bench.publishing.packing.published_boards", lambda: as_files)


def verdict(**changes):
    [step] = (step for step in bench.dry_run("simclr", **RUN | changes) if step.step == "compare")
    return step


def test_the_dry_run_tells_a_match_and_else_gives_a_command_that_makes_the_rivals_comparable(cli):
    assert verdict().state == verdict(settings={"method.temperature": 0.3, "knn.ks": [3]}).state == "matches"
    assert verdict(settings={"epochs": 1}).advice.endswith("--set epochs=1")
    assert verdict(source=["pcam", toys.TOY]).state == "matches"
    assert verdict(evaluation="knn").state == "differs"
    write_tiles("other", seed=1)
    bench.add_dataset("pcam", "other")
    step = verdict()
    assert step.state == "differs"
    bench.run("simclr", **RUN, out="mine")
    with pytest.raises(bench.BenchError, match="fingerprint"):
        bench.compare("simclr", "mae", ["mine", "leaderboard/records"])
    assert cli(*shlex.split(step.advice.splitlines()[-1])[1:], "--out", "mine").code == 0
    assert bench.compare("simclr", "mae", "mine")
    with pytest.raises(bench.BenchError, match="not those of the published board"):
        bench.pack_board_data("pack.zip")


def test_the_dry_run_tells_the_board_s_own_source_from_a_second(monkeypatch):
    rows = [("x", "pcam"), ("y", "pcam"), ("z", "pcam"), ("x", "second")]
    records = [record(name, 0.7, source, target) for name, source in rows for target in "ab"]
    apart = PublishedBoard.of("board", records).sources_apart
    [board] = Index.model_validate_json(Path("leaderboard/boards.json").read_bytes()).boards
    board.fingerprints["source"]["second"], board.sources_apart = ["0"], apart
    monkeypatch.setattr("bench.engine.joining.published_boards", lambda: [board])
    assert "It was pretrained on pcam. Rows from second are ranked apart." in verdict().advice


def test_the_pack_gives_an_empty_home_the_board_s_data_and_nothing_else(cli, monkeypatch, tmp_path):
    Path("data/pcam/private.txt").write_text("mine")
    assert cli("leaderboard", "pack", "--out", "pack.zip").code == 0
    with zipfile.ZipFile("pack.zip") as pack:
        assert len(pack.namelist()) == 48 + 2
        assert all(word in pack.read(CREDITS).decode() for word in ("CC0", "Veeling"))
    shutil.rmtree("data")
    monkeypatch.setenv("BENCH_HOME", str(tmp_path / "empty"))
    assert [cli("data", "add", name, "pack.zip").code for name in ("nucls", "all", "pcam")] == [2, 0, 0]
    assert read_registration("pcam").root.is_relative_to(tmp_path / "empty")
    assert verdict().state == "matches"

    monkeypatch.setenv("BENCH_HOME", str(tmp_path / "third"))
    Path("code.py").write_text("open('ran', 'w')")
    for name, root, version in [("./code.py", "pcam", 1), ("pcam", "../..", 1), ("pcam", "pcam", 2)]:
        with zipfile.ZipFile("bad.zip", "w") as pack:
            datasets = {name: {"root": root, "fingerprint": ""}}
            pack.writestr(CONTENTS, json.dumps({"format": version, "datasets": datasets}))
        assert cli("data", "add", "all", "bad.zip").code == 2
    assert not (Path("ran").exists() or is_registered("pcam") or (tmp_path / "third/data").exists())
