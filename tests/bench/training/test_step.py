"""A step is the same however its batch is divided, and never waits for a GPU."""

import os
import socket
import subprocess

import pytest
import torch
from torch.testing import assert_close

import bench
import stepping
import toys
from bench.evaluation.finetune import FineTuning
from bench.evaluation.recipes import FineTuneRecipe
from bench.interfaces.method import loss_scope
from bench.methods.gcmae import GCMAE
from bench.training.fabric import fabric_for
from bench.training.hardware import Hardware
from bench.training.step import TrainStep, accumulates

ACCUMULATING = ["dino", "gcmae", "gcmae-released", "mae", "vit-supervised"]


def assert_alike(ours, theirs, tolerance=1e-4):
    assert_close(ours["losses"], theirs["losses"], rtol=tolerance, atol=1e-6)
    for own, their in zip(ours["gradients"], theirs["gradients"], strict=True):
        assert (own - their).norm() < tolerance * their.norm()
    assert_close(ours["state"], theirs["state"], rtol=tolerance, atol=tolerance / 10)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, warm_python):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "LOCAL_RANK": "0"}
    environment = os.environ | meeting | {"OMP_NUM_THREADS": "1"}
    command = [warm_python, stepping.__file__, folder]
    workers = [subprocess.Popen(command, env=environment | {"NODE_RANK": str(rank)}) for rank in range(2)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", toys.TRAINABLE)
def test_two_processes_give_the_losses_gradients_and_state_of_one(name, ranks):
    assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0)
    # In a deep ResNet, rounding switches a few ReLUs.
    assert_alike(ranks[0][name], stepping.stepped(name), 1e-4 if name in ACCUMULATING else 1e-2)


def test_processes_take_their_rows_in_micro_batches(ranks):
    assert_alike(ranks[1]["accumulated"], stepping.stepped("gcmae"))


def test_processes_may_compile_or_recompute(ranks):
    assert_alike(ranks[1]["compiled"], stepping.stepped("gcmae"))
    assert_close(ranks[1]["recomputed"], ranks[1]["cs-co"], rtol=1e-5, atol=1e-7)


def test_a_buffer_that_differs_between_processes_is_found(ranks):
    assert ranks[0]["differing"] == ["running_mean"]


def test_only_methods_whose_tiles_never_meet_accumulate():
    assert [name for name in toys.TRAINABLE if accumulates(toys.build(name))] == ACCUMULATING
    assert loss_scope(type("Mine", (GCMAE,), {"losses": lambda *_: {}})) is None


def counting(sizes, fits=32):
    def hook(_, inputs):
        sizes.append(len(inputs[0].tiles))

    def afterwards(_, inputs, losses):
        if sizes[-1] > fits:
            raise torch.OutOfMemoryError

    return lambda method: (method.register_forward_pre_hook(hook), method.register_forward_hook(afterwards))


@pytest.mark.parametrize("name", ["dino", "gcmae", "mae", "vit-supervised", "simclr"])
def test_uneven_micro_batches_add_up_to_the_batch(name):
    sizes = []
    accumulated = stepping.stepped(name, Hardware("cpu", "fp32", accumulate=3), change=counting(sizes))
    assert sizes == 2 * ([11, 11, 10] if name in ACCUMULATING else [32])
    assert_alike(accumulated, stepping.stepped(name))


@pytest.mark.parametrize("name", ["gcmae", "dino"])
def test_out_of_memory_a_batch_is_divided_until_it_fits(name):
    sizes = []
    assert_alike(stepping.stepped(name, change=counting(sizes, fits=10)), stepping.stepped(name))
    assert sizes == [32, 16] + 8 * [8]


def test_out_of_memory_names_the_setting_where_micro_batches_would_change_the_method():
    def losses(self, views, batch):
        raise torch.OutOfMemoryError

    with pytest.raises(bench.RunFailed, match=r"out of memory at a batch of 24\. .*--set batch_size=12"):
        toys.run(toys.spy(losses=losses)[0])


def test_views_reach_the_losses_unrounded_under_mixed_precision():
    types = []

    def losses(self, views, batch):
        types.append((views[0].dtype, self.network(views[0]).dtype))
        return toys.Linear.losses(self, views, batch)

    toys.run(toys.spy(losses=losses)[0], precision="bf16")
    assert set(types[:6]) == {(torch.float32, torch.bfloat16)}  # the run's six steps


def stages_on(name, device):
    method = toys.build("mae" if name == "fine-tuning" else name)
    if name == "fine-tuning":
        method = FineTuning(FineTuneRecipe(epochs=1), method.setup, method.encoder(), lambda _: 0)
    method.to(device)
    for stage in method.stages:
        method.start_stage(stage)
        yield method, bench.Batch._make(part.to(device) for part in toys.batch())


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*toys.TRAINABLE, "fine-tuning"])
def test_a_step_does_not_wait_for_the_gpu(name):
    hardware = Hardware("cuda", "bf16")
    for method, batch in stages_on(name, "cuda"):
        take_step = TrainStep(method, fabric_for(hardware), hardware)
        take_step(batch, 0.5)
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = take_step(batch, 0.5)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(loss.isfinite() for loss in losses.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcmae", "moco-v2"])
def test_a_traced_step_is_the_plain_one(name):
    """Without generating code, which takes a minute. `make speed` compares what that computes."""
    torch.compiler.reset()
    traced = stepping.stepped(name, change=lambda method: method.compile(backend="eager", dynamic=False))
    assert_alike(traced, stepping.stepped(name))


@pytest.mark.slow
def test_compiling_leaves_the_gradient_of_a_loss_in_fp32_unrounded(monkeypatch, one_floor):
    def losses(self, views, batch):
        with torch.autocast("cpu", enabled=False):
            return {"error": (views[0].mean(dim=(2, 3)) @ self.network[2].weight).square().mean()}

    def compile(self, **options):
        torch.nn.Module.compile(self, backend="aot_eager", **options)

    def before_step(self, optimiser, progress):
        gradients.append(self.network[2].weight.grad.clone())

    method, gradients = toys.spy(losses=losses, compile=compile, before_step=before_step)[0], []
    for number, mode in enumerate(["off", "on"]):
        monkeypatch.setenv("BENCH_HOME", str(number))
        toys.run(method, precision="bf16", compile=mode)
    assert_close(gradients[0], gradients[len(gradients) // 2], rtol=1e-6, atol=0)
