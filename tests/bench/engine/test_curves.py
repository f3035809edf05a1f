from pathlib import Path

import pandas as pd
import pytest

import bench
import toys
from bench.outputs import RECEIPT
from bench.training import loop

pytestmark = pytest.mark.usefixtures("one_floor")


def curves():
    return sorted(Path("results/curves").glob("*.csv"))


def test_a_curve_holds_the_mean_loss_of_each_epoch_and_comes_from_the_cache_too():
    losses = []

    def noting(self, views, batch):
        found = toys.Linear.losses(self, views, batch)
        losses.append(found["error"].item())
        return found

    method, seen = toys.spy(losses=noting)
    toys.run(method)
    each = len(seen) // 2
    toys.run(method, out="results")
    [curve] = map(pd.read_csv, curves())
    assert list(curve) == ["step", "stage", "learning_rate", "loss", "loss_error", "feature_spread"]
    assert list(curve.step) == [each, 2 * each]
    assert list(curve.loss) == pytest.approx([sum(losses[n : n + each]) / each for n in (0, each)])


def test_each_seed_and_setting_has_its_own_curve():
    toys.run("mae", protocol="mask-ratio", out="results")
    assert len(curves()) == 2
    toys.run("mae", protocol="mask-ratio", seed=1, out="results")
    assert len(curves()) == 4


def test_the_curve_grows_during_training_and_tensorboard_gets_each_point_once(monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    lengths = set()
    method, _ = toys.spy(
        after_step=lambda self, progress: lengths.update(len(pd.read_csv(c)) for c in curves())
    )
    for _ in range(2):
        toys.run(method, settings={"epochs": 3}, out="results", tensorboard=True)
        [file] = curves()
        shown = events.EventAccumulator(str(file.with_suffix(""))).Reload().Scalars("loss")
        assert [point.step for point in shown] == list(pd.read_csv(file).step)
        assert [point.value for point in shown] == pytest.approx(list(pd.read_csv(file).loss))
    assert lengths == {1, 2}


def test_without_tensorboard_the_run_does_not_start(monkeypatch, home):
    monkeypatch.setattr("bench.engine.output.find_spec", lambda name: None)
    with pytest.raises(bench.BenchError, match=r"pip install '\.\[tensorboard\]'"):
        toys.run("mae", out="results", tensorboard=True)
    assert not toys.entries(home, "pretraining")


def test_a_rerun_keeps_a_curve_or_a_plot_that_was_edited():
    def written():
        toys.run("mae", out="results")
        return sorted([*curves(), *Path("results/plots").glob("*.png")])

    first = written()
    for receipt in Path("results").rglob(RECEIPT):  # version 0.1 wrote none
        receipt.unlink()
    assert written() == first
    for file in first:
        file.write_bytes(file.read_bytes() + b"mine")
    assert len(written()) == len(written()) == 2 * len(first)
    assert all(file.read_bytes().endswith(b"mine") for file in first)


def test_a_rerun_after_an_edit_keeps_the_earlier_curve():
    file = bench.new_method("mine")
    for _ in range(2):
        toys.run(file, out="results")
        file.write_text(file.read_text().replace("smallest=0.2", "smallest=0.3"))
    assert len(list(Path("results/curves").glob("*.csv"))) == 2
