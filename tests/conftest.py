import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from bench.cli import main

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, tmp_path, monkeypatch):
    """Each test has its own cache, working folder and seed."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("BENCH_HOME", str(folder))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return folder


@pytest.fixture(scope="session")
def real_data(pytestconfig):
    if not os.environ.get("BENCH_TEST_DATA"):
        pytest.skip("BENCH_TEST_DATA does not name a folder of real data")
    return Path(pytestconfig.invocation_params.dir, os.environ["BENCH_TEST_DATA"])


class Finished(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Finished(stop.value.code or 0, *capsys.readouterr())

    return call
