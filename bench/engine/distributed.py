"""One pretraining on several devices.

Rank 0 runs the graph. For each pretraining that it lacks, it has fresh workers started: all by itself under
`--devices`, or one by each of the processes that torchrun or srun started. A worker that fails or hangs can
so be killed, and the run goes on. Evaluation stays with rank 0, so no score depends on the world size.
"""

import gc
import itertools
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch.distributed import HashStore, PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from bench.allocator import keep_freed_memory
from bench.cache import cache_folder
from bench.engine.job import Failure, Job, JobFailed, is_importable
from bench.engine.step import Context, Node, Step, reported
from bench.errors import BenchError
from bench.interfaces.method import Method, loss_scope
from bench.storage import home
from bench.tiles.manifest import Subset
from bench.tiles.store import TileStore
from bench.training.hardware import Hardware

JOB, FAILURE = ".job.json", ".failure.json"
PATIENCE = timedelta(minutes=15)
"""For all of a launcher's processes to start."""
SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(frozen=True)
class ProcessGroup:
    """This process among those of torchrun or srun."""

    rank: int
    world_size: int
    local_rank: int
    address: str
    store: Store
    """It carries signals and the names of cache entries. What is to be run is read from the cache alone."""
    rounds: Iterator[int] = field(default_factory=itertools.count)

    def next_round(self) -> Store:
        return PrefixStore(f"bench/{next(self.rounds)}", self.store)


@cache
def process_group() -> ProcessGroup | None:
    environment = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        rank, local_rank, world_size = (
            int(environment[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")
        )
        address, port = environment["MASTER_ADDR"], int(environment["MASTER_PORT"])
    elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # a batch script has SLURM_NTASKS even alone
        from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

        rank, local_rank, world_size, job, step = (
            int(environment[f"SLURM_{name}"])
            for name in ("PROCID", "LOCALID", "STEP_NUM_TASKS", "JOB_ID", "STEP_ID")
        )
        first = SLURMEnvironment.resolve_root_node_address(environment["SLURM_STEP_NODELIST"])
        address = environment.get("MASTER_ADDR", first)
        port = int(environment.get("MASTER_PORT", 15_000 + (100 * job + step) % 15_000))
    else:
        return None
    if world_size == 1:
        return None
    store, _, _ = next(rendezvous(f"tcp://{address}:{port}", rank, world_size, timeout=PATIENCE))
    restarts = environment.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives its processes
    return ProcessGroup(rank, world_size, local_rank, address, PrefixStore(restarts, store))


@contextmanager
def on_rank_zero(request: str) -> Iterator[bool]:
    """True for the process that does the run. Any other has served it to its end when it is told False.

    `request` is a hash of what this process was asked for.
    """
    if (group := process_group()) is None:
        yield True
        return
    requests = group.next_round()
    requests.set(str(group.rank), request)
    agree = all(requests.get(str(rank)) == request.encode() for rank in range(group.world_size))
    if group.rank:
        _serve(group)
        yield False
        return
    try:
        if not agree:
            raise BenchError(
                f"The {group.world_size} processes that were started together share one run, and were given "
                "different arguments. Start separate runs as separate jobs, or with srun --ntasks=1 each."
            )
        yield True
    finally:
        last = group.next_round()
        last.set("job", "")
        _wait_for_others(group, last, seconds=10)  # they read it from a store that may end with this process


def with_world_size(hardware: Hardware) -> Hardware:
    """With the number of devices that there are to be, once it is known that they are there."""
    if group := process_group():
        if hardware.devices > 1 and group.world_size % hardware.devices:
            raise BenchError(
                f"--devices {hardware.devices} does not fit the {group.world_size} processes that were "
                "started. Leave it out: each takes one device."
            )
        hardware = replace(hardware, devices=group.world_size)
    elif hardware.device == "cuda" and hardware.devices > (found := torch.cuda.device_count()):
        raise BenchError(
            f"--devices {hardware.devices} is more than the {found} that torch finds. Use fewer."
        )
    if hardware.device == "mps" and hardware.devices > 1:
        raise BenchError("Apple's GPU cannot be shared among processes. Leave out --devices.")
    return hardware


@dataclass(frozen=True)
class StoredTiles(Node[TileStore]):
    folder: Path

    def compute(self, context: Context) -> TileStore:
        return TileStore.open(self.folder)


@dataclass(frozen=True)
class ListedRows(Node[Subset]):
    store: StoredTiles
    rows: tuple[int, ...]

    def compute(self, context: Context) -> Subset:
        return Subset(context.get(self.store).manifest, np.array(self.rows))


def why_not_distributed(method: type[Method], batch_size: int, world_size: int) -> str | None:
    if loss_scope(method) is None:
        return "its losses are marked neither @bench.per_tile nor @bench.gathering"
    if batch_size % world_size:
        return f"its {batch_size} tiles do not divide among {world_size} devices"
    if not is_importable(method):
        return "other processes cannot import its class; give the method as a file"
    return None


def run_distributed(step: Step[Any], context: Context, folder: Path) -> None:
    """Has a worker on each device run the step into its unfinished cache entry, which all nodes must see."""
    job = Job.of([step], context)
    gc.collect()
    torch.cuda.empty_cache()  # the first worker shares this process's GPU
    try:
        (folder / JOB).write_text(job.model_dump_json())
        if death := _start_workers(folder.absolute(), context.hardware.devices):
            if not death.endswith("status -9"):  # after a kill, the others only report a lost connection
                with suppress(FileNotFoundError, ValidationError):
                    raise Failure.model_validate_json((folder / FAILURE).read_bytes()).error()
            raise JobFailed(f"{death}. A rerun goes on from the last checkpoint.")
    finally:
        for name in (JOB, FAILURE):
            (folder / name).unlink(missing_ok=True)


def _start_workers(folder: Path, devices: int) -> str | None:
    """Returns how a worker died, if one did."""
    with socket.create_server(("", 0)) as free:
        port = free.getsockname()[1]
    if (group := process_group()) is None:
        threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // devices))}
        ranks = {rank: rank for rank in range(devices)}
        return _supervise(folder, ranks, _rendezvous("127.0.0.1", port) | threads, HashStore())
    store = group.next_round()
    store.set("job", f"{folder.name} {port}")
    try:
        return _supervise(folder, {0: group.local_rank}, _rendezvous(group.address, port), store)
    finally:
        _wait_for_others(group, store, seconds=60)


def _serve(group: ProcessGroup) -> None:
    while True:
        store = group.next_round()
        while not store.check(["job"]):  # rank 0 may evaluate for days, and `get` would give up
            time.sleep(SECONDS_BETWEEN_LOOKS)
        if job := re.fullmatch(r"(\w+\.partial) (\d+)", store.get("job").decode()):
            folder = cache_folder() / "pretraining" / job[1]
            _supervise(folder, {group.rank: group.local_rank}, _rendezvous(group.address, int(job[2])), store)
        store.add("ended", 1)
        if not job:
            return


def _wait_for_others(group: ProcessGroup, store: Store, seconds: float) -> None:
    limit = time.monotonic() + seconds
    while store.add("ended", 0) < group.world_size - 1 and time.monotonic() < limit:
        time.sleep(SECONDS_BETWEEN_LOOKS)


def _rendezvous(address: str, port: int) -> dict[str, str]:
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


def _supervise(folder: Path, ranks: dict[int, int], settings: dict[str, str], store: Store) -> str | None:
    """Starts a worker for each rank, on its local device. All die once any, on any node, has failed."""
    if not (folder / JOB).exists():
        store.compare_set("failed", "", "a node does not see the cache; set BENCH_HOME to a shared folder")
        return store.get("failed").decode()
    launcher = ("TORCHELASTIC_", "SLURM_", "GROUP_RANK", "RANK", "WORLD_SIZE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(launcher)}
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "BENCH_HOME": str(home())}
    with ExitStack() as stack:
        workers = {}
        for rank, local_rank in ranks.items():
            workers[rank] = worker = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, folder, str(local_rank)],
                env=inherited | paths | settings | {"NODE_RANK": str(rank), "LOCAL_RANK": "0"},
                stdin=subprocess.PIPE,  # which closes when this process dies, however it does
                stdout=2,
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)
        while not store.check(["failed"]):
            codes = {rank: worker.poll() for rank, worker in workers.items()}
            if all(code == 0 for code in codes.values()):
                return None
            for rank in sorted((rank for rank in codes if codes[rank]), key=lambda rank: codes[rank] or 0):
                store.compare_set("failed", "", f"process {rank} ended with status {codes[rank]}")
            time.sleep(SECONDS_BETWEEN_LOOKS)
    return store.get("failed").decode()


def _work(folder: Path, local_rank: int) -> None:
    from bench.training.fabric import fabric_for

    [step], context = Job.model_validate_json((folder / JOB).read_bytes()).opened()
    context.fabric = fabric_for(context.hardware, context.hardware.devices, local_rank)
    step.run(context, folder)
    context.fabric.barrier()
    torch.distributed.destroy_process_group()


def _end_with_parent() -> None:
    """Or it would go on writing checkpoints into an entry that a new run has taken over."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _worker(folder: Path, local_rank: int) -> None:
    Thread(target=_end_with_parent, daemon=True).start()
    for meant_for_parent in (signal.SIGINT, signal.SIGUSR2):  # Ctrl-C, and a scheduler's warning
        signal.signal(meant_for_parent, signal.SIG_IGN)
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    # Its successor is not in all supported versions of torch.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    keep_freed_memory()
    try:
        _work(folder, local_rank)
    except Exception as error:
        # The first is the cause; the others fail because it has gone.
        with suppress(FileExistsError), (folder / FAILURE).open("x") as report:
            report.write(Failure.of(reported(error)).model_dump_json())
        os._exit(1)  # leaving the group in good order would wait for the others


if __name__ == "__main__":
    _worker(Path(sys.argv[1]), int(sys.argv[2]))
