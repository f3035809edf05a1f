import gc
import os
import sys
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import requests
import torch
from hypothesis import settings
from matplotlib.figure import Figure

import warm
from bench.cli import main
from bench.publishing.pictures import Picture
from bench.registry import METHODS

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "warm_python" in item.fixturenames:  # so the quick tests never wait for its server
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and timm have imported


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


@pytest.fixture(scope="session")
def warm_python():
    if sys.platform != "linux":
        yield sys.executable
        return
    with TemporaryDirectory() as folder, warm.server(Path(folder)) as program:
        yield program


@pytest.fixture
def forked(warm_python, monkeypatch):
    """Each Python that the test or the product starts is a fork that has torch imported."""
    monkeypatch.setattr(sys, "executable", warm_python)


@pytest.fixture
def one_floor(monkeypatch):
    """The quickest; the others would only cost time."""
    for name, method in METHODS.installed.items():
        monkeypatch.setattr(method, "floor", name == "colour-histogram")


@pytest.fixture
def blank_plots(monkeypatch):
    """The leaderboard's plots keep their files and stamps. Drawing them would take most of a test's time."""
    draw = Picture.draw
    monkeypatch.setattr(Picture, "draw", lambda plot: draw(replace(plot, figure=lambda: Figure((0.1, 0.1)))))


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


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback. `cuts` says after how many bytes each next answer breaks off.

    Each of the `refusals` is the status and the headers of a next answer.
    """
    state = SimpleNamespace(files={}, cuts=[], asked=[], ranges=True, refusals=[], agents=set())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, wanted = self.path[1:], self.headers["Range"]
            state.asked.append((name, wanted))
            state.agents.add(self.headers["User-Agent"])
            if state.refusals:
                status, headers = state.refusals.pop(0)
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                return
            start = int(wanted[6:-1]) if wanted and state.ranges else 0
            if name not in state.files or start >= len(state.files[name]):
                self.send_error(416 if name in state.files else 404)
                return
            body = state.files[name][start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: state.cuts.pop(0)] if state.cuts else body)

        def log_message(self, *arguments):
            pass

    def on_loopback_only(url, **options):
        assert url.startswith(state.url)
        return get(url, **options)

    get = requests.get
    monkeypatch.setattr(requests, "get", on_loopback_only)
    monkeypatch.setattr("bench.downloads.fetch.PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as listening:
        state.url = f"http://127.0.0.1:{listening.server_port}/"
        Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        yield state
        listening.shutdown()
