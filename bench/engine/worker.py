"""A process that trains its share of each batch: `python -m bench.engine.worker JOB LOCAL_RANK`."""

import logging
import os
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from threading import Thread

from torch import distributed as dist

from bench.engine.joint import FAILURE, HISTORY, TRAINED, Failure, Job
from bench.engine.watching import watching
from bench.training.checkpoint import save_weights
from bench.training.fabric import fabric_for
from bench.training.loop import reseed, train


def work(file: Path, local_rank: int) -> None:
    job = Job.model_validate_json(file.read_bytes())
    method, config = job.method_and_config()
    fabric = fabric_for(job.hardware, job.hardware.devices, local_rank)
    reseed(job.seed)
    loader = job.loader(method.supervised)
    report = job.curve.write if job.curve else None
    with watching(method, config, file.parent):
        model = method(config, job.setup)
        history = train(model, loader, job.hardware, job.seed, job.checkpoint, job.title, fabric, report)
    if fabric.is_global_zero:
        save_weights(file.with_name(TRAINED), model)
        file.with_name(HISTORY).write_text(history.model_dump_json())
    fabric.barrier()
    dist.destroy_process_group()


def _end_with_parent() -> None:
    """Or it would go on writing checkpoints into an entry that a new run has taken over."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(file: Path, local_rank: int) -> None:
    Thread(target=_end_with_parent, daemon=True).start()
    for meant_for_parent in (signal.SIGINT, signal.SIGUSR2):  # Ctrl-C, and a scheduler's warning
        signal.signal(meant_for_parent, signal.SIG_IGN)
    logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
    # Its successor is not in all supported versions of torch.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    try:
        work(file, local_rank)
    except Exception as error:
        failure = Failure.of(error)
        # The first is the cause; the others fail because it has gone.
        with suppress(FileExistsError), file.with_name(FAILURE).open("x") as report:
            report.write(failure.model_dump_json())
            if failure.kind == "error":
                traceback.print_exc()
        os._exit(1)  # leaving the group in good order would wait for the others


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
