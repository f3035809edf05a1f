import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bench
import toys
from bench.registry import METHODS
from bench.training import loop
from bench.training.checkpoint import load_checkpoint
from bench.training.hardware import choose_hardware

pytestmark = pytest.mark.usefixtures("one_floor")


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=4), st.integers(4, 1000))
def test_stages_share_the_steps_and_none_is_empty(shares, steps):
    parts = [part for _, part in loop.stage_steps([bench.Stage("", share) for share in shares], steps)]
    assert all(parts)
    assert [step for part in parts for step in part] == list(range(steps))


@pytest.mark.parametrize(
    ("name", "stop"),
    [("gcmae-released", 3), ("simclr", 3), ("dino", 3)],
)
def test_a_resumed_run_equals_the_uninterrupted_one(name, stop, monkeypatch, tmp_path, capsys):
    whole = toys.record_of(toys.run(name), name)
    monkeypatch.setenv("BENCH_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(loop, "STEPS_BETWEEN_LOGS", 1)
    method, calls = METHODS.get(name), []
    views = method.views

    def interrupted(self, batch):
        calls.append(batch)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return views(self, batch)

    monkeypatch.setattr(method, "views", interrupted)
    with pytest.raises(KeyboardInterrupt):
        toys.run(name)
    resumed = toys.record_of(toys.run(name), name)
    assert f"resuming after step {stop - 1} of 6" in capsys.readouterr().err
    assert len(calls) == 8  # one step twice, and the count of operations
    assert resumed.provenance.weights == whole.provenance.weights


def test_a_killed_run_ends_with_the_weights_of_an_uninterrupted_one(home, forked, monkeypatch, capsys):
    cases = ["gcmae:3", "moco-v2:5", "cs-co:3", "cs-co:5", "cs-co:6"]  # its second stage begins with step 5
    subprocess.run([sys.executable, Path(toys.__file__).with_name("killing.py"), *cases], check=True)
    toys.keep_floors(monkeypatch)
    for case in cases:
        name, _, step = case.partition(":")
        weights = []
        for folder in (home, case):
            monkeypatch.setenv("BENCH_HOME", str(folder))
            weights.append(toys.record_of(toys.run(name), name).provenance.weights)
        assert f"resuming after step {int(step) - 1} of 6" in capsys.readouterr().err
        assert weights[0] == weights[1]


@pytest.mark.parametrize(("chance", "noted"), [(0.0, True), (100.0, False)])
def test_a_loss_no_better_than_guessing_is_noted(chance, noted):
    record = toys.record_of(toys.run(toys.spy(chance=lambda self: chance)[0]), "spy")
    assert any("guessing" in note for note in record.notes) == noted


def test_a_loss_that_is_not_finite_stops_that_method_alone():
    with pytest.raises(
        bench.RunFailed, match=r"linear under transfer failed: .*Lower method\.learning_rate"
    ) as stop:
        toys.run([toys.Linear], settings={"method.learning_rate": 1e30})
    assert {record.floor for record in stop.value.results} == {True}


def test_the_schedule_sets_each_step_s_rate():
    rates = []
    hooks = {
        "schedule": lambda self, at: at,
        "before_step": lambda s, o, at: rates.append(o.param_groups[0]["lr"]),
    }
    toys.run(toys.spy(**hooks)[0])
    assert rates == pytest.approx([0.01 * (step + 0.5) / 6 for step in range(6)])


def test_each_epoch_shows_each_tile_once_under_its_own_index():
    method, seen = toys.spy()
    toys.run(method)
    first, second = (torch.cat([batch.indices for batch in epoch]) for epoch in (seen[:3], seen[3:6]))
    assert (
        sorted(first.tolist())
        == sorted(second.tolist())
        == list(range(72))
        != first.tolist()
        != second.tolist()
    )
    tiles = torch.cat([batch.tiles for batch in seen])
    assert torch.equal(tiles[:72][first.argsort()], tiles[72:][second.argsort()])


@pytest.mark.cuda
def test_a_gpu_is_chosen_and_learns_what_the_cpu_does():
    assert choose_hardware().device == "cuda"
    gpu, cpu = (toys.record_of(toys.run(toys.Linear, device=device), "linear") for device in ("cuda", "cpu"))
    assert gpu.provenance.device == torch.cuda.get_device_name()
    assert gpu.metrics["auc"].mean == pytest.approx(cpu.metrics["auc"].mean, abs=0.02)


@pytest.mark.cuda
def test_hooks_see_true_gradients_under_loss_scaling():
    norms = []
    method, _ = toys.spy(before_step=lambda self, *_: norms.append(self.network[2].weight.grad.norm().item()))
    toys.run(method, device="cuda", precision="fp16")
    assert 0 < min(norms) < 100


def test_a_diverged_run_keeps_its_last_good_checkpoint(home, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)

    def losses(self, views, batch):
        return {"error": toys.Linear.losses(self, views, batch)["error"] * (torch.nan if seen[3:] else 1)}

    method, seen = toys.spy(losses=losses)
    with pytest.raises(bench.RunFailed, match="The last good checkpoint is") as stop:
        toys.run(method)
    [file] = home.rglob("checkpoint.pt")
    saved = load_checkpoint(file)
    assert (saved.step, str(file) in str(stop.value)) == (3, True)
    assert all(tensor.isfinite().all() for tensor in saved.method.values())
    assert [error.__context__ for error in stop.value.failures.values()] == [None]  # or it holds the model


def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_a_damaged_one():
    Path("cut.pt").write_bytes(b"PK\x03\x04")
    assert load_checkpoint(Path("cut.pt")) is None
    with pytest.raises(IsADirectoryError):
        load_checkpoint(Path())


def test_no_batch_is_a_last_single_tile():
    method, seen = toys.spy()
    source = toys.dataset("odd", toys.samples(seed=1, groups=2, each=25, tested=1))
    assert toys.record_of(toys.run(method, source=source), "spy").cost.tiles == 25
    assert [len(batch.tiles) for batch in seen] == [24, 24]
