"""Runs in several processes, as users start them."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import bench
import toys

pytestmark = pytest.mark.usefixtures("one_floor")

FRAGILE = str(Path(toys.__file__).with_name("fragile.py"))
DATA = {"source": "synthetic-node", "target": "synthetic-node"}
SETTINGS = {"max_training_tiles": 72, "max_test_tiles": 100}
ARGUMENTS = ["run", "--method", FRAGILE, "--protocol", "transfer", "--suite", toys.SUITE, "--json"]
ARGUMENTS += ["--device", "cpu", "--precision", "fp32", *(f"--{key}={name}" for key, name in DATA.items())]
ARGUMENTS += [f"--set={key}={value}" for key, value in SETTINGS.items()]


def run(**options):
    return toys.record_of(toys.run(FRAGILE, **DATA, settings=SETTINGS, **options), "fragile")


def assert_same(printed, expected):
    [record] = [record for record in json.loads(printed) if record["method"] == "fragile"]
    assert record["provenance"]["device"].endswith("2 processes")
    assert record["provenance"]["weights"] == expected.provenance.weights
    assert record["metrics"]["accuracy"]["values"] == list(expected.metrics["accuracy"].values)


@pytest.fixture(autouse=True)
def one_thread_for_each_of_two(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def distributed(tmp_path_factory, warm_python):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_HOME", str(home := tmp_path_factory.mktemp("distributed")))
        patch.setattr(torch, "get_num_threads", lambda: 2)
        patch.setattr(sys, "executable", warm_python)
        return run(devices=2), home


def weights(home):
    files = home.glob("cache/pretraining/*/weights.safetensors")
    [found] = [tensors for file in files if "bank.rows" in (tensors := load_file(file))]
    return found


def test_two_devices_train_what_one_does(distributed, home):
    together, their_home = distributed
    alone = run()
    assert [r.provenance.device.endswith("2 processes") for r in (together, alone)] == [True, False]
    # Adam turns the rounding of a gradient that is nil in theory, as a key's bias has, into whole steps.
    torch.testing.assert_close(weights(their_home), weights(home), atol=1e-4, rtol=0)
    assert np.array_equal(together.predictions.tile, alone.predictions.tile)
    assert together.metrics["auc"].values == pytest.approx(alone.metrics["auc"].values, abs=0.01)
    assert together.cost.steps == alone.cost.steps == 6


def test_a_dead_worker_fails_its_method_and_a_rerun_resumes(distributed, forked, capfd):
    Path("signal").write_text(str(int(signal.SIGKILL)))
    with pytest.raises(bench.RunFailed, match="process 1 ended with status -9") as stop:
        run(devices=2)
    assert {record.floor for record in stop.value.results} == {True}
    assert run(devices=2).provenance.weights == distributed[0].provenance.weights
    assert "resuming after step" in capfd.readouterr().err


def test_under_torchrun(distributed, forked):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    command = [*launcher, f"--master-port={free_port()}", "-m", "--", "bench", *ARGUMENTS]
    assert_same(
        subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout, distributed[0]
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def as_srun_would(*extras):
    step = {"STEP_NUM_TASKS": 2, "NTASKS": 2, "JOB_ID": 7, "STEP_ID": 0, "STEP_NODELIST": "127.0.0.[1-2]"}
    tasks, port = [], {"MASTER_PORT": str(free_port())}
    for rank, extra in enumerate(extras):
        told = {f"SLURM_{key}": str(value) for key, value in (step | {"PROCID": rank, "LOCALID": 0}).items()}
        command = [sys.executable, "-m", "bench", *ARGUMENTS, *extra]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        tasks.append(subprocess.Popen(command, env=os.environ | told | port, **pipes))
    try:
        return [(*task.communicate(timeout=300), task.returncode) for task in tasks]
    finally:
        for task in tasks:
            task.kill()


def test_on_two_nodes_under_srun(distributed, forked):
    (out, err, code), other = as_srun_would([], [])
    assert (code, other[0], other[2]) == (0, "", 0), err
    assert_same(out, distributed[0])


def test_tasks_that_were_given_different_runs_are_refused(forked):
    (_, err, code), _ = as_srun_would(["--seed=0"], ["--seed=1"])
    assert (code, "different arguments" in err) == (2, True)


def test_a_batch_script_s_variables_alone_start_no_process_group(monkeypatch):
    from bench.engine.distributed import process_group

    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert process_group.__wrapped__() is None


def test_what_cannot_be_shared_trains_on_one_device_and_says_why(capsys):
    marked = toys.spy("marked", losses=bench.per_tile(lambda *given: toys.Linear.losses(*given)))[0]
    few = toys.dataset("few", toys.samples(seed=1, groups=2, each=5, tested=1))
    toys.run([toys.Linear, marked], devices=2)
    toys.run("mae", source=few, devices=2)
    said = capsys.readouterr().err
    assert all(reason in said for reason in ("marked neither", "cannot import its class", "5 tiles do not"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": 5}, "does not divide among 5"),
        ({"devices": 0}, "--devices 0"),
        ({"accumulate": 0}, "--accumulate 0"),
        ({"compile": "yes"}, "Choose from: auto, off, on"),
        ({"executor": "pbs"}, "Choose from: local, slurm"),
        ({"slurm": {"partition": "gpu"}}, "Add --executor slurm"),
    ],
)
def test_mistakes(options, cause):
    with pytest.raises(bench.BenchError, match=cause):
        toys.run("mae", **options)


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_learn_what_one_does(monkeypatch, tmp_path):
    together = run(device="cuda", devices=2)
    monkeypatch.setenv("BENCH_HOME", str(tmp_path / "other"))
    assert together.metrics["auc"].mean == pytest.approx(run(device="cuda").metrics["auc"].mean, abs=0.01)
