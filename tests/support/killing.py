"""`python killing.py METHOD:STEP...` runs each in a home of that name, and kills it within that step."""

import os
import signal
import sys

import toys
from bench.registry import METHODS
from bench.training import loop


def run_until_killed(name, step):
    method, calls = METHODS.get(name), []
    after_step = method.after_step

    def fatal(self, progress):
        after_step(self, progress)
        calls.append(progress)
        if len(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    method.after_step = fatal
    toys.run(name)


if __name__ == "__main__":
    loop.SECONDS_BETWEEN_CHECKPOINTS, loop.STEPS_BETWEEN_LOGS = 0, 1
    for case in sys.argv[1:]:
        if not os.fork():  # which saves importing torch again
            os.environ["BENCH_HOME"] = case
            run_until_killed(case.partition(":")[0], int(case.partition(":")[2]))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
