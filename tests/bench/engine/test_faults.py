import os
import shutil
import signal
import socket
import subprocess
import sys
from itertools import cycle, product
from pathlib import Path

import faults
import pytest

import bench
import toys
from bench.maintenance.pruning import BUILT_IN

ENVIRONMENT = {"PYTHONPATH": str(faults.SUPPORT), "OMP_NUM_THREADS": "1"}
STEPS = [
    *(step for step in BUILT_IN if step not in ("unpacked", "pictures", "bags", "few-shot", "mil")),
    "fp16",
]
"""Those of the run in `faults`."""
CODES = {"SIGINT": 130, "full": 2, "SIGTERM": 143, "SIGKILL": -signal.SIGKILL}


@pytest.fixture
def rerun(cli, monkeypatch):
    toys.keep_floors(monkeypatch)

    def scores(folder):
        monkeypatch.setenv("BENCH_HOME", str(Path(folder, "home").absolute()))
        done = cli(*faults.COMMAND, "--out", Path(folder, "results"))
        assert done.code == 0, done.err
        records = bench.read_results(Path(folder, "results"))
        return {r.identity: (r.metrics, r.provenance.weights) for r in records}

    return scores


def finished(folder):
    """With what tells an entry from one that was built again."""
    indexes = Path(folder).glob("home/cache/*/*/entry.json")
    whole = [index.parent for index in indexes if not index.parent.suffix]
    return {
        (file, file.stat().st_mtime_ns) for e in whole for file in e.iterdir() if file.name != "entry.json"
    }


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_whatever_befalls_a_step_the_rerun_keeps_what_was_finished_and_gives_the_same(rerun, forked):
    """The steps take the faults in turn. With BENCH_TEST_ALL_FAULTS set, each takes them all."""
    steps = [*STEPS, "checkpoint", "record"]
    pairs = product(CODES, steps) if os.environ.get("BENCH_TEST_ALL_FAULTS") else zip(cycle(CODES), steps)
    cases = [f"{fault}:{step}" for fault, step in pairs]
    subprocess.run([sys.executable, faults.__file__, *cases], env=os.environ | ENVIRONMENT, check=True)
    expected = rerun("uninterrupted")
    assert {folder.name for folder in Path("uninterrupted/home/cache").iterdir()} == set(STEPS)
    for case in cases:
        fault, said = case.partition(":")[0], Path(case, "err").read_text()
        assert int(Path(case, "code").read_text()) == CODES[fault], (case, said)
        assert "Traceback" not in said, case
        if fault != "SIGKILL":
            assert "What was finished is kept" in said, case
            assert not list(Path(case).rglob("*.tmp")), case
        kept = finished(case)
        assert rerun(case) == expected, case
        assert kept <= finished(case), case
        assert not list(Path(case).rglob("checkpoint.pt")), case


@pytest.mark.parametrize("index_too", [False, True])
def test_a_cache_with_a_truncated_file_in_every_entry_gives_the_same(rerun, index_too):
    expected = rerun(".")
    for entry in Path("home/cache").glob("*/*/"):
        largest = max(set(entry.iterdir()) - {entry / "entry.json"}, key=lambda file: file.stat().st_size)
        for file in [largest, *[entry / "entry.json"] * index_too]:
            os.truncate(file, file.stat().st_size // 2)
    shutil.rmtree("results")
    assert rerun(".") == expected


def test_two_runs_that_share_a_home_pretrain_once(forked):
    data = faults.SUPPORT / "toy_tiles.py"
    command = [sys.executable, "-m", "bench", "run", "--method", "mae", "--protocol", "transfer"]
    command += ["--suite", toys.SUITE, "--source", data, "--target", data, "--set", "epochs=30"]
    options = {"env": os.environ | ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    runs = [subprocess.Popen(command, text=True, **options) for _ in range(2)]
    (first, one), (second, other) = (run.communicate() for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert (one + other).count("Pretraining mae on toy-tiles: done") == 1
    assert first == second


def test_a_run_needs_no_network(monkeypatch):
    tried = []
    monkeypatch.setattr(socket.socket, "connect", lambda self, address: tried.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **options: tried.append(address))
    assert toys.record_of(toys.run("gcmae,simclr"), "simclr").metrics
    assert tried == []


@pytest.mark.parametrize("error", [ZeroDivisionError("oops"), SystemExit(0), MemoryError()])
def test_a_failing_method_is_named_and_the_others_are_kept(error):
    def fail(self, progress):
        raise error

    with pytest.raises(bench.RunFailed, match="spy under transfer failed"):
        toys.run([toys.spy(after_step=fail)[0], toys.Linear], out="results")
    assert {"linear", "vit-random"} <= {record.method for record in bench.read_results("results")}


def test_a_signal_that_arrives_within_a_finaliser_still_stops_the_run():
    script = """
import signal, time, weakref, bench.cli

def command(*args, **kwargs):
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
    time.sleep(3600)

bench.cli.app = command
bench.cli.main()
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert (done.returncode, "Traceback" in done.stderr) == (CODES["SIGTERM"], False)
