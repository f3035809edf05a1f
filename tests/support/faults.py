"""`python faults.py FAULT:STEP...` runs `COMMAND` in a folder of each name, and lets that befall that step.

A fault is a signal's name, or `full` for a disk that takes no more. Each leaves `code` and `err` behind.
"""

import io
import os
import resource
import signal
import sys
from importlib import import_module
from pathlib import Path

import toys
from bench import cache
from bench.cli import main
from bench.engine import run
from bench.registry import METHODS
from bench.training import loop

SUPPORT = Path(__file__).parent
COMMAND = [
    *(
        "run",
        "--method",
        "mae",
        "--protocol",
        "transfer,noise,fp16",
        "--eval",
        "probe,knn,finetune",
        "--suite",
        toys.SUITE,
    ),
    *("--source", str(SUPPORT / "toy_tiles.py"), "--target", str(SUPPORT / "toy_tiles.py")),
    *("--set", "stain=reinhard", "--set", "protocol.kinds=uniform", "--device", "cpu", "--precision", "fp32"),
]


def befall(fault, step):
    def around(work):
        def struck(*arguments):
            if fault == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (3, 3))
            work(*arguments)
            os.kill(os.getpid(), signal.Signals[fault])

        return struck

    def build(entry, about, fill, resumes, build=cache._build):
        build(entry, about, around(fill) if entry.parent.name == step else fill, resumes)

    cache._build = build
    if step == "record":
        run.write_record = around(run.write_record)
    if step == "checkpoint":
        loop.save_checkpoint = around(loop.save_checkpoint)


if __name__ == "__main__":
    loop.SECONDS_BETWEEN_CHECKPOINTS = 0
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    for method in METHODS.floors:
        method.floor = False
    for slow in ("torch._dynamo", "lightning_fabric", "matplotlib.figure", "timm", "bench.methods.mae"):
        import_module(slow)  # once, before the forks
    for case in sys.argv[1:]:
        Path(case).mkdir()
        read, write = os.pipe()
        if not os.fork():  # which saves importing torch again
            os.chdir(case)
            os.environ["BENCH_HOME"] = str(Path("home").absolute())
            os.dup2(write, 2)
            sys.stdout = io.StringIO()
            befall(*case.split(":"))
            main(COMMAND)
        os.close(write)
        with os.fdopen(read) as said:
            Path(case, "err").write_text(said.read())
        Path(case, "code").write_text(str(os.waitstatus_to_exitcode(os.wait()[1])))
