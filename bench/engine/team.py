"""The processes that share a pretraining, and who starts them.

One process leads the run. For each pretraining that it lacks, it has fresh workers started: all by itself
under `--devices`, or one by each of the processes that torchrun or srun started. A worker that fails or
hangs can so be killed, and the run goes on. Evaluation stays with the leader, so no score depends on the
number of processes.
"""

import itertools
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from pathlib import Path

import torch
from torch.distributed import HashStore, PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from bench.cache import cache_folder
from bench.errors import BenchError
from bench.storage import home
from bench.training.hardware import Hardware

JOB = ".job.json"
PATIENCE = timedelta(minutes=15)
"""For all of a launcher's processes to start."""
SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(frozen=True)
class Launch:
    """This process among those of torchrun or srun."""

    rank: int
    size: int
    local_rank: int
    address: str
    store: Store
    """It carries signals and the names of cache entries. What is to be run is read from the cache alone."""
    orders: Iterator[int] = field(default_factory=itertools.count)

    def next_order(self) -> Store:
        return PrefixStore(f"bench/{next(self.orders)}", self.store)


@cache
def launch() -> Launch | None:
    environment = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        rank, local_rank, size = (int(environment[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
        address, port = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
    elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # a batch script has SLURM_NTASKS even alone
        from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

        rank, local_rank, size, job, step = (
            int(environment[f"SLURM_{name}"])
            for name in ("PROCID", "LOCALID", "STEP_NUM_TASKS", "JOB_ID", "STEP_ID")
        )
        first = SLURMEnvironment.resolve_root_node_address(environment["SLURM_STEP_NODELIST"])
        address = environment.get("MASTER_ADDR", first)
        port = int(environment.get("MASTER_PORT", 15_000 + (100 * job + step) % 15_000))
    else:
        return None
    if size == 1:
        return None
    store, _, _ = next(rendezvous(f"tcp://{address}:{port}", rank, size, timeout=PATIENCE))
    restarts = environment.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives its processes
    return Launch(rank, size, local_rank, address, PrefixStore(restarts, store))


@contextmanager
def leading(request: str) -> Iterator[bool]:
    """True for the process that does the run. Any other has served it to its end when it is told False.

    `request` is a hash of what this process was asked for.
    """
    if (team := launch()) is None:
        yield True
        return
    roll = team.next_order()
    roll.set(str(team.rank), request)
    agree = all(roll.get(str(rank)) == request.encode() for rank in range(team.size))
    if team.rank:
        _serve(team)
        yield False
        return
    try:
        if not agree:
            raise BenchError(
                f"The {team.size} processes that were started together share one run, and were given "
                "different arguments. Start separate runs as separate jobs, or with srun --ntasks=1 each."
            )
        yield True
    finally:
        last = team.next_order()
        last.set("job", "")
        _wait_for_helpers(team, last, seconds=10)  # they read it from a store that may end with this process


def with_team(hardware: Hardware) -> Hardware:
    """With the number of devices that there are to be, once it is known that they are there."""
    if team := launch():
        if hardware.devices > 1 and team.size % hardware.devices:
            raise BenchError(
                f"--devices {hardware.devices} does not fit the {team.size} processes that were started. "
                "Leave it out: each takes one device."
            )
        hardware = replace(hardware, devices=team.size)
    elif hardware.device == "cuda" and hardware.devices > (found := torch.cuda.device_count()):
        raise BenchError(
            f"--devices {hardware.devices} is more than the {found} that torch finds. Use fewer."
        )
    if hardware.device == "mps" and hardware.devices > 1:
        raise BenchError("Apple's GPU cannot be shared among processes. Leave out --devices.")
    return hardware


def work_on(folder: Path, devices: int) -> str | None:
    """Runs the job in this unfinished cache entry on all devices. Returns how a worker died, if one did."""
    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    if (team := launch()) is None:
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // devices))}
        ranks = {rank: rank for rank in range(devices)}
        return _supervise(folder, ranks, _meeting("127.0.0.1", port) | threads, HashStore())
    order = team.next_order()
    order.set("job", f"{folder.name} {port}")
    try:
        return _supervise(folder, {0: team.local_rank}, _meeting(team.address, port), order)
    finally:
        _wait_for_helpers(team, order, seconds=60)


def _serve(team: Launch) -> None:
    while True:
        order = team.next_order()
        while not order.check(["job"]):  # the leader may evaluate for days, and `get` would give up
            time.sleep(SECONDS_BETWEEN_LOOKS)
        if job := re.fullmatch(r"(\w+\.partial) (\d+)", order.get("job").decode()):
            folder = cache_folder() / "pretraining" / job[1]
            _supervise(folder, {team.rank: team.local_rank}, _meeting(team.address, int(job[2])), order)
        order.add("ended", 1)
        if not job:
            return


def _wait_for_helpers(team: Launch, order: Store, seconds: float) -> None:
    limit = time.monotonic() + seconds
    while order.add("ended", 0) < team.size - 1 and time.monotonic() < limit:
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _meeting(address: str, port: int) -> dict[str, str]:
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


def _supervise(folder: Path, ranks: dict[int, int], settings: dict[str, str], order: Store) -> str | None:
    """Starts a worker for each rank, on its local device. All die once any, on any node, has failed."""
    if not (folder / JOB).exists():
        order.compare_set("failed", "", "a node does not see the cache; set BENCH_HOME to a shared folder")
        return order.get("failed").decode()
    launcher = ("TORCHELASTIC_", "SLURM_", "GROUP_RANK", "RANK", "WORLD_SIZE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(launcher)}
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "BENCH_HOME": str(home())}
    with ExitStack() as stack:
        workers = {}
        for rank, local_rank in ranks.items():
            workers[rank] = worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "bench.engine.worker", folder / JOB, str(local_rank)],
                env=inherited | paths | settings | {"NODE_RANK": str(rank), "LOCAL_RANK": "0"},
                stdin=subprocess.PIPE,  # which closes when this process dies, however it does
                stdout=2,
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
        while not order.check(["failed"]):
            codes = {rank: worker.poll() for rank, worker in workers.items()}
            if all(code == 0 for code in codes.values()):
                return None
            for rank in sorted((rank for rank in codes if codes[rank]), key=lambda rank: codes[rank] or 0):
                order.compare_set("failed", "", f"process {rank} ended with status {codes[rank]}")
            time.sleep(SECONDS_BETWEEN_LOOKS)
    return order.get("failed").decode()
