"""A training that is too large for its device is divided or recomputed, and stays the same training."""

from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import bench
import stepping
import toys
from bench.steps.evaluate import Evaluate, Outputs
from bench.training.footprint import Tally, fitting, of_training
from bench.training.hardware import Hardware
from bench.training.recompute import recomputing
from bench.training.taps import without_idle_taps

CPU = Hardware("cpu", "fp32")


@pytest.mark.parametrize("name", ["transpath", "cs-co", "moco-v2", "dinov2"])
def test_recomputing_keeps_the_losses_the_gradients_and_batch_norm_s_statistics(name):
    with ExitStack() as stack:
        again = stepping.stepped(name, change=lambda method: stack.enter_context(recomputing(method)))
    assert_close(again, stepping.stepped(name), rtol=1e-5, atol=1e-7)


def test_recomputing_draws_the_same_dropout():
    def gradients(context):
        method = toys.build("transpath")
        with context(method):
            sum(method(toys.batch()).values()).backward()
        return [weight.grad for weight in method.parameters() if weight.requires_grad]

    assert_close(gradients(recomputing), gradients(nullcontext))


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (2, 2), (2, 1), (3, 2)])
def test_a_convolution_without_its_idle_taps_is_torch_s(side, stride):
    layer, maps = torch.nn.Conv2d(3, 5, 3, stride, 1), torch.randn(4, 3, side, side, requires_grad=True)

    def results():
        outputs = layer(maps)
        return outputs, torch.autograd.grad(outputs.square().sum(), [maps, *layer.parameters()])

    with without_idle_taps(layer):
        ours = results()
    assert_close(ours, results())
    assert "forward" not in vars(layer)


@pytest.mark.parametrize(("name", "recomputes"), [("gcmae", False), ("simclr", False), ("cs-co", True)])
def test_the_estimate_is_near_what_a_real_step_holds(name, recomputes):
    method, batch = toys.build(name, "small", facts={"batch_size": 32}), toys.batch(32, 64)
    estimate = of_training(method, CPU, 64, 32, recomputes=recomputes).memory
    method.start_stage(method.stages[-1])
    optimiser = method.optimiser()
    with Tally(()) as tally, recomputing(method) if recomputes else nullcontext():
        for _ in range(2):
            sum(method(batch).values()).backward()
            optimiser.step()
    real = tally.peak + sum(tensor.nbytes for tensor in method.state_dict().values())
    assert 0.95 * real < estimate < 1.5 * real


@pytest.mark.parametrize(("name", "way"), [("mae", (2, False)), ("simclr", (1, True))])
def test_the_quickest_way_that_fits_is_taken(name, way):
    method = toys.build(name, "small", facts={"batch_size": 64})
    plain = fitting(method, CPU, 64, None)
    assert fitting(method, CPU, 64, 2 * plain.memory) == plain
    assert fitting(method, CPU, 64, plain.memory)[2:] == way


@pytest.fixture
def memory(monkeypatch):
    """Makes every batch count as large, on a machine with so many bytes."""

    def limit(size):
        monkeypatch.setattr("bench.training.footprint.LARGE_BATCH", 1)
        for module in ("training.loop", "engine.needs"):
            monkeypatch.setattr(f"bench.{module}.memory_of", lambda hardware: size)

    return limit


def planned(method, **options):
    steps = toys.dry_run(method, **options)
    return {step.step: step for step in steps if step.subject.startswith(getattr(method, "name", method))}


def test_a_plug_in_meets_fake_tensors_only_if_it_says_that_it_may():
    def views(self, batch):
        kinds.append(type(batch.tiles))
        return toys.Linear.views(self, batch)

    kinds = []
    assert (planned(toys.spy(views=views)[0])["pretrain"].memory, kinds) == (None, [])
    assert planned(toys.spy(views=views, countable=True)[0])["pretrain"].memory > 0


def test_a_run_that_cannot_fit_stops_before_it_trains(memory, home, one_floor):
    toys.run("colour-histogram")
    memory(1000)
    assert "of memory" in planned("simclr")["pretrain"].advice
    with pytest.raises(bench.BenchError, match="Nothing was trained"):
        toys.run("simclr")
    assert len(toys.entries(home, "pretraining")) == 1


def test_a_dry_run_s_disk_is_what_the_run_writes_and_the_run_recomputes_to_fit(
    memory, home, one_floor, capsys
):
    bench.describe_dataset(toys.TOY)
    steps = planned("simclr", evaluation="probe,finetune")
    assert all(step.seconds > 0 and step.disk is not None for step in steps.values() if step.state == "to do")
    memory(int(1.1 * steps["pretrain"].memory))
    toys.run("simclr", evaluation="probe")
    assert "each block runs again" in capsys.readouterr().err
    largest = max(file.stat().st_size for file in home.glob("cache/pretraining/*/weights.safetensors"))
    assert steps["pretrain"].disk == pytest.approx(largest, rel=0.2)


def test_a_probe_that_does_not_fit_the_gpu_takes_the_cpu(monkeypatch, one_floor):
    def placed(self, features, device):
        if device == "cuda":
            raise torch.OutOfMemoryError
        return features.clone()

    [step] = toys.steps(graph := toys.graph("colour-histogram", evaluation="probe"), Evaluate)
    expected = graph.context.get(step).folds[0].probabilities
    graph.context.hardware = Hardware("cuda", "fp32")
    monkeypatch.setattr(Evaluate, "placed", placed)
    step.run(graph.context, Path())
    assert np.array_equal(Outputs.load(Path()).folds[0].probabilities, expected)
