"""Steps of a method, with all that they compute. As a script, it is one of two processes that take them."""

import sys
from contextlib import ExitStack
from unittest.mock import patch

import torch

import toys
from bench.suites.suite import load_suite
from bench.training.batch_norm import share_batch_norm
from bench.training.fabric import fabric_for
from bench.training.footprint import fitting
from bench.training.hardware import Hardware
from bench.training.layers import set_drop_path
from bench.training.loop import STEP, reseed
from bench.training.recompute import recomputing
from bench.training.sharing import differing_state, mean_over_processes, processes, rank
from bench.training.step import TrainStep

CPU = Hardware("cpu", "fp32")


@patch("torch.nn.functional.dropout", lambda inputs, *_: inputs)  # each process draws its own
def stepped(name, hardware=CPU, fabric=None, change=lambda method: None):
    """Two steps in each stage. The rate is nil, so that the second does not amplify the first's rounding."""
    settings = load_suite(toys.SUITE)[1].methods.get(name, {})
    method, seen = toys.build(name, facts={"batch_size": 32}, **settings), {"losses": [], "gradients": []}
    set_drop_path(method, 0)
    change(method)
    if processes() > 1:
        share_batch_norm(method)
    method.schedule = lambda progress: 0
    method.before_step = lambda *_: seen["gradients"].append(
        torch.cat([weight.grad.flatten() for weight in method.parameters() if weight.grad is not None])
    )
    for stage in method.stages:
        method.start_stage(stage)
        take_step = TrainStep(method, fabric or fabric_for(hardware), hardware)
        for step in range(2):
            reseed(0, STEP, step)
            losses = take_step(toys.batch(32)._replace(indices=torch.randperm(64)[:32]), 0.5)
            seen["losses"].append({name: mean_over_processes(loss) for name, loss in losses.items()})
    return seen | {"state": method.state_dict()}


if __name__ == "__main__":
    joined = fabric_for(CPU, processes=2)
    found = {name: stepped(name, fabric=joined) for name in toys.TRAINABLE}
    found["accumulated"] = stepped("gcmae", Hardware("cpu", "fp32", accumulate=3), joined)
    found["compiled"] = stepped("gcmae", fabric=joined, change=lambda one: one.compile(backend="aot_eager"))
    with ExitStack() as stack:
        found["recomputed"] = stepped("cs-co", CPU, joined, lambda one: stack.enter_context(recomputing(one)))
    fitting(toys.build("moco-v2"), Hardware("cpu", "fp32", devices=2), 32, 1)  # which waits for no other
    norm = torch.nn.BatchNorm1d(2)
    norm.running_mean += rank()
    found["differing"] = differing_state(norm, joined.device)
    torch.save(found, f"{sys.argv[1]}/{rank()}.pt")
    torch.distributed.destroy_process_group()
