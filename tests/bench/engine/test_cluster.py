import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import bench
import toys
from bench.engine.plan import make_plan
from bench.engine.rehearsal import foresee
from bench.training.hardware import Hardware

pytest.importorskip("submitit")
FRAGILE = str(Path(toys.__file__).with_name("fragile.py"))
DATA = {"source": "synthetic-node", "target": "synthetic-node"}


def test_a_pre_empted_job_is_requeued_and_the_records_are_those_of_a_plain_run(home, monkeypatch, tmp_path):
    def run(**options):
        settings = {"max_training_tiles": 72, "max_test_tiles": 100}
        return toys.run(FRAGILE, **DATA, protocol="transfer,noise", settings=settings, **options)

    toys.keep_floors(monkeypatch, "colour-histogram")
    Path("signal").write_text(str(int(signal.SIGUSR2)))
    in_jobs = run(executor="local", out="out")
    logs = "".join(log.read_text() for log in home.glob("jobs/*log.*"))
    assert "Requeued job" in logs and "resuming after step 3 of 6" in logs
    assert logs.count("Pretraining fragile on synthetic-node: done") == 1
    assert len(bench.read_results("out")) == len(in_jobs) > 4
    assert in_jobs.plots and all(path.exists() for path in in_jobs.plots)

    monkeypatch.setenv("BENCH_HOME", str(tmp_path / "other"))
    for ours, plain in zip(in_jobs, run(), strict=True):
        assert (ours.identity, ours.metrics) == (plain.identity, plain.metrics)
        assert ours.provenance.weights == plain.provenance.weights
        assert (ours.predictions.predicted == plain.predictions.predicted).all()


def test_a_script_s_own_class_is_refused():
    method = bench.register("mine")(type("Mine", (toys.Linear,), {"__module__": "__main__"}))
    with pytest.raises(bench.BenchError, match="Give it as a file"):
        toys.run(method, executor="local")


def test_all_jobs_take_the_first_one_s_hardware_and_local_ones_see_the_gpus(monkeypatch):
    asked = []

    def submit(cluster, tasks):
        [task] = tasks
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", SUBMITIT_EXECUTOR="local"):
            reports = task()
        paths = SimpleNamespace(stderr="")
        return [SimpleNamespace(job_id=0, paths=paths, done=lambda: True, result=lambda: reports)]

    def on_this_machine(wanted):
        asked.append((wanted.device, wanted.precision, os.environ["CUDA_VISIBLE_DEVICES"]))
        return Hardware("cpu", "fp32")

    toys.keep_floors(monkeypatch, "colour-histogram")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr("bench.engine.cluster.Cluster._submit", submit)
    monkeypatch.setattr("bench.engine.cluster.SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("bench.engine.cluster.on_this_machine", on_this_machine)
    results = toys.run(toys.Linear, executor="local", device="auto", precision="auto", seed=[1, 2])
    assert asked == [("auto", "auto", "3")] + [("cpu", "fp32", "3")] * 6
    assert [record.provenance.seed for record in results] == [1, 2, 1, 2]


def test_each_independent_pretraining_is_one_job():
    plan = make_plan("mae,simclr", "transfer,mask-ratio,stain", toys.SUITE, *DATA.values(), {}, 0)
    pretrainings, protocols = foresee(plan, Hardware("auto", "auto"))
    assert sorted(map(str, pretrainings)) == [
        "mae on synthetic-node",
        "mae on synthetic-node (mask_ratio=0.75)",
        "mae on synthetic-node (stain=macenko)",
        "simclr on synthetic-node",
        "simclr on synthetic-node (stain=macenko)",
    ]
    assert protocols["vit-random"] == ("transfer", "mask-ratio", "stain")


@pytest.fixture
def sbatch(monkeypatch, tmp_path):
    """It keeps the script that it is given, and refuses it."""
    for name in ("sbatch", "srun"):
        (program := tmp_path / name).write_text(
            '#!/bin/sh\n/bin/cp "$1" script; echo no such queue >&2; exit 1'
        )
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}")
    return tmp_path / "script"


def test_options_reach_sbatch_from_a_login_node_without_a_gpu(cli, sbatch):
    options = ["--slurm", "partition=gpu", "--slurm", "time=2:00:00", "--slurm", "comment=a b; c"]
    done = cli(
        "run",
        "--method",
        "mae",
        "--protocol",
        "transfer",
        "--device",
        "cuda",
        "--executor",
        "slurm",
        *options,
    )
    assert (done.code, "no such queue" in done.err) == (2, True)
    wanted = [
        "--partition=gpu",
        "--time=2:00:00",
        "--comment='a b; c'",
        "--gpus-per-node=1",
        "--signal=USR2@90",
    ]
    assert {f"#SBATCH {option}" for option in wanted} <= set(sbatch.read_text().splitlines())


@pytest.mark.parametrize(
    ("option", "cause"), [("nodes=2", "with srun"), ("comment=a\nb", "no option"), ("gpu", "has no value")]
)
def test_bad_options_are_refused_before_anything_is_submitted(cli, sbatch, option, cause):
    done = cli("run", "--method", "mae", "--protocol", "transfer", "--executor", "slurm", "--slurm", option)
    assert (done.code, cause in done.err, sbatch.exists()) == (2, True, False)


def test_without_slurm_it_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(bench.BenchError, match="finds no srun"):
        toys.run("mae", executor="slurm")
