import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import toys
from bench.cli.options import names_of
from bench.registry import DATASETS, METHODS, PROTOCOLS

TILES = Path(toys.__file__).with_name("toy_tiles.py")
RUN = ["run", "--method", "gcmae", "--protocol", "transfer,noise,fp16", "--suite", toys.SUITE]
RUN += ["--source", TILES, "--target", TILES]


def test_version(cli, pytestconfig):
    version = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version").out == f"gcmae-bench {version}\n"
    assert f"\nversion: {version}\n" in (pytestconfig.rootpath / "CITATION.cff").read_text()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("bench do", ["doctor"]),
        ("bench run --method mae,moco", ["mae,moco-v1", "mae,moco-v2"]),
        ("bench run --suite sm", ["small", "small-long", "small-tuning"]),
        ("bench data info kat", ["kather2016"]),
    ],
)
def test_completion(typed, offered):
    asked = {"_BENCH_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    done = subprocess.run(
        [sys.executable, "-m", "bench"], env=os.environ | asked, capture_output=True, text=True
    )
    assert done.stdout.split() == offered


@pytest.mark.parametrize(
    ("kind", "registry"), [("methods", METHODS), ("datasets", DATASETS), ("protocols", PROTOCOLS)]
)
def test_completion_knows_every_built_in(kind, registry):
    assert set(names_of(kind)("")) == {name for name in registry.installed if ":" not in name}


@pytest.mark.slow
def test_80_columns_lose_no_number_and_a_log_has_no_control_codes(cli, monkeypatch):
    toys.keep_floors(monkeypatch, "colour-histogram")
    logged = cli(*RUN)
    assert not re.search(r"[\x1b\r]", logged.out + logged.err)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    text = re.sub(r"\x1b\[[\d;]*m", "", cli(*RUN).out)
    assert "…" not in text
    widest = [max(len(line) for line in out.splitlines() if "±" in line) for out in (text, logged.out)]
    assert widest[0] <= 80 < widest[1]
    scores = r"\d+\.\d±\d+\.\d"
    assert sorted(re.findall(scores, text)) == sorted(re.findall(scores, logged.out)) != []


@pytest.mark.parametrize("command", [[], ["run"], ["data", "add"], ["leaderboard"]])
def test_the_help_shows_no_type_for_a_flag(cli, command):
    done = cli(*command, "--help")
    assert (done.code, "help" in done.out, "bool" in done.out) == (0, True, False)
