import os
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import bench
import toys
from bench.cache import Busy, lock_of
from bench.engine.job import Job
from bench.steps.pretrain import Pretrain
from bench.training.hardware import Hardware

pytest.importorskip("submitit")
FRAGILE = str(Path(toys.__file__).with_name("fragile.py"))
TOY_FILE = str(Path(toys.__file__).with_name("toy_tiles.py"))
DATA = {"source": "synthetic-node", "target": "synthetic-node"}


def test_a_pre_empted_job_is_requeued_and_the_records_are_those_of_a_plain_run(
    home, forked, monkeypatch, tmp_path
):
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


@pytest.fixture
def jobs(monkeypatch):
    """Runs each job in this process, and lists the steps of each."""
    submitted = []

    def submit(executor, task):
        submitted.append(task.job.opened()[0])
        with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", SUBMITIT_EXECUTOR="local"):
            report = task()
        return SimpleNamespace(
            job_id=0, paths=SimpleNamespace(stderr=""), done=lambda: True, result=lambda: report
        )

    toys.keep_floors(monkeypatch, "colour-histogram")
    monkeypatch.setattr("submitit.AutoExecutor.submit", submit)
    monkeypatch.setattr("bench.engine.slurm.SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("bench.engine.slurm.keep_freed_memory", lambda: None)
    return submitted


def run_as_jobs(method=toys.Linear, **options):
    return toys.run(method, TOY_FILE, TOY_FILE, executor="local", **options)


def test_all_jobs_take_the_first_one_s_hardware_and_local_ones_see_the_gpus(jobs, monkeypatch):
    asked = []

    def on_this_machine(wanted):
        asked.append((wanted.device, wanted.precision, os.environ["CUDA_VISIBLE_DEVICES"]))
        return Hardware("cpu", "fp32")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr("bench.engine.job.on_this_machine", on_this_machine)
    results = run_as_jobs(device="auto", precision="auto", seed=[1, 2])
    assert asked == [("auto", "auto", "3")] * 2 + [("cpu", "fp32", "3")] * 8
    assert [record.provenance.seed for record in results] == [1, 2, 1, 2]


def test_each_trial_pretraining_and_fine_tuning_is_one_job_and_a_rerun_has_none(jobs, home):
    settings = {"search.factors": [1, 1e30], "finetune.repeats": 2}
    results = run_as_jobs(settings=settings, evaluation="probe,knn,finetune")
    training = [[step.verb for step in steps if step.trains] for steps in jobs]
    assert [verbs for verbs in training if verbs] == [
        ["trial"],
        ["trial"],
        ["pretrain"],
        ["finetune"],
        ["finetune"],
    ]
    assert toys.record_of(results, "linear", evaluation="finetune").provenance.search.scores[1] is None
    every = [step.id for steps in jobs for step in steps]
    assert len(every) == len(set(every))
    jobs.clear()
    assert [r.metrics for r in run_as_jobs(settings=settings, evaluation="probe,knn,finetune")] == [
        r.metrics for r in results
    ]
    assert [[step.verb for step in steps] for steps in jobs] == [["store"]]


def test_no_job_is_given_a_step_that_another_run_holds(jobs, monkeypatch):
    planned = toys.graph(toys.Linear, TOY_FILE, TOY_FILE)
    entry = planned.context.entry(*toys.steps(planned, Pretrain))
    entry.parent.mkdir()
    (lock := lock_of(entry)).acquire()
    with pytest.raises(Busy):
        replace(planned.context, in_job=True).get(*toys.steps(planned, Pretrain))
    waits = []

    def sleep(seconds):
        waits.append(sum(steps[0].trains for steps in jobs))
        if len(waits) == 6:
            lock.release()

    monkeypatch.setattr("bench.engine.slurm.time", SimpleNamespace(sleep=sleep))
    assert toys.record_of(run_as_jobs(), "linear")
    assert waits[:7] == [0] * 6 + [1]


def test_a_failing_job_fails_its_descendants_alone(jobs):
    with pytest.raises(bench.RunFailed, match=r"Lower method\.learning_rate") as stop:
        run_as_jobs(sweep={"method.learning_rate": [1e30, 0.1]})
    assert [record.variant for record in stop.value.results] == [{"learning_rate": 0.1}, {}]


def test_a_plug_in_that_is_edited_while_its_job_waits_is_refused():
    file = bench.new_method("mine")
    planned = toys.graph(str(file), TOY_FILE, TOY_FILE)
    job = Job.model_validate_json(Job.of(toys.steps(planned, Pretrain), planned.context).model_dump_json())
    assert [step.id for step in job.opened()[0]] == job.steps
    file.write_text(file.read_text() + "\nAREA = 2\n")
    with pytest.raises(bench.BenchError, match="other code"):
        job.opened()


def test_each_independent_pretraining_is_one_step():
    planned = toys.graph("mae,simclr", *DATA.values(), "transfer,mask-ratio,stain")
    assert sorted(map(str, toys.steps(planned, Pretrain))) == [
        "mae (mask_ratio=0.75) on synthetic-node",
        "mae on synthetic-node",
        "mae on synthetic-node (macenko)",
        "simclr on synthetic-node",
        "simclr on synthetic-node (macenko)",
    ]
    floor = [one.study.protocol.name for one in planned.experiments if one.study.spec.name == "vit-random"]
    assert floor == ["transfer", "mask-ratio", "stain"]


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
        "--mem=32G",
        "--signal=USR2@90",
    ]
    assert {f"#SBATCH {option}" for option in wanted} <= set(sbatch.read_text().splitlines())


def test_the_user_s_resources_replace_ours_and_a_flag_passes(cli, sbatch):
    own = ["cpus-per-gpu=8", "mem-per-gpu=20G", "gres=gpu:a100:1", "exclusive"]
    cli("run", "--method", "mae", "--executor", "slurm", *(f"--slurm={option}" for option in own))
    asked = {line[10:] for line in sbatch.read_text().splitlines() if line.startswith("#SBATCH")}
    assert {one for one in asked if one.startswith(("cpus", "mem", "gres", "gpus", "exclusive"))} == set(own)


@pytest.mark.parametrize(
    ("option", "cause"), [("nodes=2", "with srun"), ("comment=a\nb", "no option"), ("gpu", "has no value")]
)
def test_bad_options_are_refused_before_anything_is_submitted(cli, sbatch, option, cause):
    done = cli("run", "--method", "mae", "--protocol", "transfer", "--executor", "slurm", "--slurm", option)
    assert (done.code, cause in done.err, sbatch.exists()) == (2, True, False)


def test_without_slurm_it_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(bench.BenchError, match="finds no srun"):
        toys.run("mae", TOY_FILE, TOY_FILE, executor="slurm")
