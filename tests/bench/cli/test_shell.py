import os
import pty
import re
import subprocess
import sys
import tomllib
from contextlib import suppress

import pytest

import mishaps
import toys
from bench.cli.completion import names_of
from bench.registry import DATASETS, METHODS, PROTOCOLS

TILES = mishaps.SUPPORT / "toy_tiles.py"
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
        ("bench run --suite sm", ["small", "small-long"]),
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


def test_80_columns_lose_no_figure_and_a_log_has_no_control_codes():
    command = [sys.executable, "-m", "bench", *RUN]
    environment = os.environ | {"PYTHONPATH": str(mishaps.SUPPORT), "COLUMNS": "80", "TERM": "xterm"}
    logged = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert not re.search(rb"[\x1b\r]", logged.stdout + logged.stderr)
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, env=environment, stdout=theirs, stderr=subprocess.DEVNULL):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux says that the other side has closed
            while block := os.read(ours, 4096):
                shown += block
    os.close(ours)
    text = re.sub(r"\x1b\[[\d;]*m", "", shown.decode())
    assert "…" not in text
    assert max(len(line) for line in text.splitlines() if "±" in line) <= 80
    figures = r"\d+\.\d±\d+\.\d"
    assert sorted(re.findall(figures, text)) == sorted(re.findall(figures, logged.stdout.decode())) != []
