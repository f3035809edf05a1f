"""Repeated options, seeds and the dry run."""

import json
from pathlib import Path

import pytest

import bench
import toys

RUN = ("run", "--method", "vit-random", "--protocol", "transfer", "--suite", toys.SUITE)
TOY = ("--target", Path(toys.__file__).with_name("toy_tiles.py"))


@pytest.fixture(autouse=True)
def no_floors(monkeypatch):
    toys.keep_floors(monkeypatch)


def states(method=toys.Linear, protocol="transfer", source=toys.TOY, target=toys.TOY, **options):
    options |= {"suite": toys.SUITE, "device": "cpu", "precision": "fp32"}
    steps = bench.dry_run(method, protocol, source=source, target=target, **options)
    return {(step.step, step.state) for step in steps}


def added(name, **options):
    listed = toys.samples(**options)
    dataset = toys.dataset(name, listed, synthetic=False)
    Path(name).mkdir()
    bench.add_dataset(dataset, name)
    return dataset


@pytest.mark.parametrize("seeds", [["0,2"], ["0", "2"], ["0, 2", "2"]])
def test_every_seed_runs(cli, seeds):
    options = [word for seed in seeds for word in ("--seed", seed)]
    assert cli(*RUN, *TOY, *options).code == 0
    both = {r.provenance.seed: r.provenance.weights for r in bench.read_results("results")}
    assert both == {seed: toys.run("vit-random", seed=seed)[0].provenance.weights for seed in (0, 2)}
    steps = json.loads(cli(*RUN, *TOY, *options, "--seed", "3", "--dry-run", "--json").out)
    assert [step["state"] for step in steps if step["step"] == "probe"] == ["cached", "cached", "to do"]


@pytest.mark.parametrize(
    "arguments",
    [
        (*RUN, *TOY, "--suite", "demo"),
        (*RUN, *TOY, "--precision=fp32", "--precision", "bf16"),
        (*RUN, *TOY, "--out", "a", "--out", "b"),
        (*RUN, *TOY, "--set", "repeats=1", "--set", "repeats=2"),
        (*RUN, *TOY, "--executor", "slurm", "--slurm", "time=1", "--slurm", "time=2", "--dry-run"),
        (*RUN, *TOY, "--seed", "0-2"),
        (*RUN, *TOY, "--seed", "0,-1"),
        (*RUN, *TOY, "--seed", ","),
        ("export", "--method", "vit-random", "--out", "model", "--seed", "0", "--seed", "1"),
        ("cache", "prune", "--of", "a", "--of", "b"),
    ],
)
def test_no_value_is_dropped_unsaid(cli, arguments):
    assert cli(*arguments).code == 2
    assert not any(Path().iterdir())


def test_a_flag_may_be_repeated(cli):
    assert cli(*RUN, *TOY, "--dry-run", "--dry-run", "--set", "repeats=1", "--set", "repeats=1").code == 0


@pytest.mark.parametrize(
    "options",
    [
        ("--target", "pcam"),
        (*TOY, "--method", "./absent-import.py"),
        (*TOY, "--devices", "5"),
        (*TOY, "--executor", "slrum"),
        (*TOY, "--compile", "yes"),
    ],
)
def test_a_dry_run_exits_as_the_run_would(cli, options):
    Path("absent-import.py").write_text("import absent")
    for more in (["--dry-run"], ["--dry-run", "--json"], []):
        assert cli(*RUN, *options, *more).code == 2


def test_a_dry_run_gives_a_reason_once_however_many_steps_it_stops(cli):
    command = (*RUN, *TOY, "--method", "colour-histogram")
    cli(*command)  # only a loaded encoder tells that it has no weights
    command += ("--eval", "finetune", "--set", "finetune.repeats=2", "--dry-run")
    reasons = [step["advice"] for step in json.loads(cli(*command, "--json").out) if step["advice"]]
    assert len(reasons) > 1
    assert cli(*command).out.count(reasons[0]) == 1


def test_a_missing_target_may_change_what_is_pretrained_on():
    toys.run(toys.Linear)
    assert ("pretrain", "cached") in states()
    assert {state for step, state in states(target=[toys.TOY, "pcam"]) if step == "pretrain"} == {"to do"}


def test_a_dry_run_finds_data_that_cannot_be_split_before_it_is_stored(home):
    source, twin = added("source", tested=0), added("twin", tested=0)
    assert ("store", "fails") in states(source=source, target=twin)
    assert ("store", "fails") in states(target=added("lone", groups=1, tested=0))
    assert {state for _, state in states(source=source, target=source)} == {"to do"}
    assert not toys.entries(home, "tiles")


def test_a_dry_run_knows_of_a_pretraining_that_diverged():
    settings = {"method.learning_rate": 1e30}
    with pytest.raises(bench.RunFailed):
        toys.run(toys.Linear, settings=settings)
    assert ("pretrain", "fails") in states(settings=settings)


def test_a_dry_run_finds_a_protocol_s_mistakes():
    def protocol(run):
        return bench.register("mine")(type("Mine", (bench.Protocol,), {"version": 1, "run": run}))

    assert ("run", "fails") in states(protocol=protocol(lambda self, study: study.paris()))
    peeking = protocol(lambda self, study: [study.probe(*pair).scores for pair in study.pairs()])
    assert ("run", "fails") in states(protocol=peeking)
    with pytest.raises(bench.RunFailed, match="only plans"):
        toys.run(toys.Linear, protocol=peeking)
