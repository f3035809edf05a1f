"""A target of the suite that is not on the machine is skipped. Any other missing dataset is an error."""

import json
from pathlib import Path

import pytest

import bench
import toys
from bench.registry import DATASETS

pytestmark = pytest.mark.usefixtures("one_floor")
RUN = ("run", "--suite", "mine.toml", "--protocol", "transfer", "--device", "cpu")
COLOUR = (*RUN, "--method", "colour-histogram")
COMMAND = "bench data add absent PATH"


@pytest.fixture(autouse=True)
def suite(monkeypatch):
    """Half of the 24 test tiles of `absent` are training tiles of `toy`."""
    shared = toys.changed(toys.samples()[-12:], split="test")
    absent = toys.dataset("absent", [*toys.samples(seed=1, groups=7, tested=1), *shared], synthetic=False)
    toys.install(monkeypatch, DATASETS, toys.TOY, absent)
    write_suite(["toy", "absent"])
    Path("folder").mkdir()
    Path("folder/any").touch()


def write_suite(targets):
    Path("mine.toml").write_text(f"sources = ['toy']\ntargets = {targets}\n{Path(toys.SUITE).read_text()}")


def test_it_is_named_with_its_command_and_skipped(cli):
    table, document, planned = cli(*COLOUR), cli(*COLOUR, "--json"), cli(*COLOUR, "--dry-run", "--json")
    assert (table.code, document.code, planned.code) == (0, 0, 0)
    assert COMMAND in table.out.splitlines()[-1]
    [record] = map(bench.Record.model_validate, json.loads(document.out))
    assert record.target == "toy"
    assert COMMAND in record.notes[-1]
    [step] = [step for step in json.loads(planned.out) if "absent" in step["subject"]]
    assert step["state"] == "skipped"
    assert COMMAND in step["advice"]


@pytest.mark.parametrize("dry", [(), ("--dry-run",)])
@pytest.mark.parametrize("case", ["named", "source", "last", "damaged"])
def test_anything_else_is_an_error(cli, home, case, dry):
    flags = {"named": ("--target", "toy,absent"), "source": ("--source", "absent")}.get(case, ())
    if case == "last":
        write_suite(["absent"])
    if case == "damaged":
        bench.add_dataset("absent", "folder")
        (home / "datasets/absent.json").write_text("{")
    done = cli(*RUN, "--method", "mae", *flags, *dry)
    assert done.code == 2
    assert COMMAND in done.out + done.err
    assert "the target absent" not in done.out + done.err


def test_once_it_is_added_its_test_tiles_leave_the_pretraining(capsys):
    options = {"suite": "mine.toml", "device": "cpu", "settings": {"epochs": 1}}
    without = bench.run(toys.Linear, "transfer", out=None, **options)
    assert "no source was checked for its test tiles" in without.skipped["the target absent"]
    capsys.readouterr()
    config = bench.export_model("mae", "model", **options) / "config.json"
    assert config.exists()
    assert COMMAND in capsys.readouterr().err
    bench.add_dataset("absent", "folder")
    whole = bench.run(toys.Linear, "transfer", out=None, **options)
    assert (without[0].cost.tiles, whole[0].cost.tiles, whole.skipped) == (72, 60, {})
