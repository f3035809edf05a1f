"""The graph of steps: what merges, what a key covers, and what sweeps and snapshots add."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import bench
import toys
from bench.steps.evaluate import Evaluate, Train
from bench.steps.features import Features
from bench.steps.pretrain import Initialise, Pretrain, Trial

SEARCH = {"search.factors": [1, 4], "search.length": 0.5}


@pytest.fixture(autouse=True)
def no_floors(monkeypatch):
    toys.keep_floors(monkeypatch)


def test_equal_steps_merge_and_seeds_share_their_search(home):
    options = {"settings": SEARCH, "seed": [0, 1, 2], "evaluation": "probe,knn,finetune"}
    planned = toys.graph(toys.Linear, protocol="transfer,noise,fp16", **options)
    counts = [len(toys.steps(planned, kind)) for kind in (Trial, Pretrain, Features, Evaluate, Train)]
    assert counts == [2, 3, 2 + 3, 2 + 3 * 2, 3]
    assert sorted(planned.context.numbers.values()) == list(range(1, 1 + len(planned.context.numbers)))
    assert [folder.name for folder in (home / "cache").iterdir()] == ["generated"]


def test_a_cached_run_and_a_dry_run_build_no_model(monkeypatch):
    options = {
        "protocol": "transfer,mask-ratio,fp16,epochs",
        "settings": SEARCH,
        "evaluation": "probe,knn,finetune",
    }
    first = toys.run("mae", out="results", **options)
    monkeypatch.setattr(bench.Method, "__init__", lambda *_: pytest.fail("A model was built."))
    again = toys.run("mae", out="results", **options)
    assert ([r.metrics for r in again], again.plots) == ([r.metrics for r in first], first.plots)
    assert {step.state for step in toys.dry_run("mae", **options)} == {"cached", "skipped"}


def test_a_failure_takes_its_descendants_alone(monkeypatch):
    monkeypatch.setattr("bench.evaluation.knn.vote", lambda *_: 1 / 0)
    with pytest.raises(bench.RunFailed, match="division") as stop:
        toys.run(toys.Linear, evaluation="probe,knn,finetune")
    assert [record.setting["evaluation"] for record in stop.value.results] == ["probe", "finetune"]


@dataclass(frozen=True)
class Sum(bench.Step):
    kind = "sum"
    parts: tuple
    runs = []  # noqa: RUF012

    def run(self, context, folder):
        self.runs.append(self)
        (folder / "sum").write_text(str(sum(p if isinstance(p, int) else context.get(p) for p in self.parts)))

    def load(self, context, folder):
        return int((folder / "sum").read_text())


def test_a_plug_in_s_step_is_cached_by_its_fields_listed_and_pruned():
    assert [toys.context().get(Sum((Sum((1, number)), 4))) for number in (2, 2, 3)] == [7, 7, 8]
    assert len(Sum.runs) == 4
    assert {entry.step for entry in bench.cache_entries()} == {"sum"}
    assert len(bench.prune_cache(["sum"], older_than=0)) == 4


@pytest.mark.slow
def test_keys_follow_the_seeding_and_not_the_wording_or_other_steps():
    root = Path(bench.__file__).parents[1]
    shutil.copytree(root / "bench", "bench", ignore=shutil.ignore_patterns("__pycache__"))
    script = "import bench.codehash as c, bench.steps.pretrain as p; print(c.code_digest(p.Pretrain))"

    def after(file, old, new):
        text = Path(file).read_text()
        assert old in text
        Path(file).write_text(text.replace(old, new))
        return subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, check=True).stdout

    first = after("bench/steps/pretrain.py", "Choose another source", "Choose another source")
    for file, old, new in [
        ("bench/training/loop.py", "came to differ", "differ"),
        ("bench/evaluation/metrics.py", "BINS = 15", "BINS = 10"),
        ("bench/tiles/ids.py", "[:15]", "[:14]"),
    ]:
        Path(file).write_text(Path(file).read_text().replace(old, new))
        assert new in Path(file).read_text()
    assert after("bench/steps/pretrain.py", "Choose another source", "Take another") == first
    assert after("bench/steps/pretrain.py", "reseed(self.seed)", "reseed(self.seed + 1)") != first


def test_a_step_s_key_holds_its_code(monkeypatch):
    [step] = toys.steps(toys.graph("vit-random"), Initialise)
    before = toys.context().entry(step)
    monkeypatch.setattr("bench.engine.step.code_digest", lambda kind: kind.__name__)
    assert toys.context().key(step)["code"] == "Initialise"
    assert toys.context().entry(step) != before


def test_a_sweep_gives_the_records_of_separate_runs_and_their_validation_scores():
    swept = toys.run(toys.Linear, sweep={"method.learning_rate": "0.1, 0.2,0.10"})
    alone = [toys.run(toys.Linear, settings={"method.learning_rate": lr})[0] for lr in (0.1, 0.2)]
    assert [record.to_json() for record in swept] == [record.to_json() for record in alone]
    assert all(len(record.validation.values) == 2 for record in swept)


def test_sweeps_multiply_and_leave_other_methods_alone():
    sweep = {"method.mask_ratio": [0.5, 0.6], "gcmae.negatives": "8,16"}
    planned = toys.graph(["gcmae", "mae", toys.Linear], sweep=sweep)
    assert [step.method.name for step in toys.steps(planned, Pretrain)] == [
        *["gcmae"] * 4,
        "mae",
        "mae",
        "linear",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sweep": {"method.mask_rate": "0.5"}}, "method.mask_ratio"),
        ({"sweep": {"epochs": "1,2"}}, "--sweep key"),
        ({"sweep": {"method.mask_ratio": ""}}, "no list"),
        ({"sweep": {"method.mask_ratio": "0.5,7"}}, "mask_ratio = '7'"),
        ({"sweep": {"mae.mask_ratio": "0.5"}, "settings": {"method.mask_ratio": 0.6}}, "both"),
    ],
)
def test_a_mistaken_sweep_stops_before_any_work(options, cause):
    with pytest.raises(bench.BenchError, match=cause):
        toys.graph("mae", **options)


def test_the_command_ends_with_the_validation_scores(cli):
    data = Path(toys.__file__).with_name("toy_tiles.py")
    place = "--suite", toys.SUITE, "--source", data, "--target", data, "--protocol", "transfer"
    done = cli("run", "--method", "mae", *place, "--sweep", "method.mask_ratio=0.3,0.6", "--seed", "0,1")
    assert done.code == 0
    records = [r for r in bench.read_results("results") if r.variant == {"mask_ratio": 0.3}]
    pooled = f"{100 * sum(record.validation.mean for record in records) / 2:.1f}"
    assert pooled in [line for line in done.out.splitlines() if "mask_ratio=0.3" in line][-1]


def test_a_key_can_be_set_for_one_protocol_by_its_name():
    planned = toys.graph("mae", protocol="noise,corruption", settings={"noise.kinds": "uniform"})
    assert [len(protocol.config.kinds) for protocol in planned.plan.protocols] == [1, 5]


def test_snapshots_are_the_weights_of_one_pretraining_after_each_epoch():
    states = []
    method = toys.spy(after_step=lambda self, progress: states.append(self.network[2].weight.clone()))[0]
    records = toys.run(method, protocol="epochs", settings={"epochs": 3})
    assert len(states) == 9
    assert [(r.setting["epoch"], r.cost.steps) for r in records] == [(0, 0), (1, 3), (2, 6), (3, 9)]
    assert [r.cost.flops for r in records] == [epoch * records[1].cost.flops for epoch in range(4)]
    planned = toys.graph(method, protocol="epochs", settings={"epochs": 3})
    for features, state in zip(toys.steps(planned, Features)[1:], states[2::3], strict=True):
        assert planned.context.get(features.model).load().network[2].weight.equal(state)
    for record, epochs in [(records[0], 0), (records[-1], 3)]:
        [plain] = toys.run(method, settings={"epochs": epochs})
        assert (record.provenance.weights, record.metrics) == (plain.provenance.weights, plain.metrics)


def test_a_snapshot_past_the_end_is_refused():
    with pytest.raises(bench.RunFailed, match="from 0 to 2"):
        toys.run(toys.Linear, protocol="epochs", settings={"protocol.epochs": "1,3"})
