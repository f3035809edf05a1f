"""How long commands take that have nothing to compute, as multiples of importing torch."""

import subprocess
import sys
import time
from statistics import median

ROUNDS = 5
IMPORT_TORCH = ["-c", "import torch"]
RUN = "run --method gcmae --protocol transfer"
# Each with its command, exit code and goal.
COMMANDS = {
    "`bench list methods`": ("list methods", 0, 0.7),
    "A mistyped method": ("run --method gcmea --protocol transfer", 2, 0.7),
    "A wholly cached run": (RUN, 0, 3),
}


def seconds(arguments, code=0):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return time.perf_counter() - started


def test_start_up(report, home):
    seconds(["-m", "bench", *RUN.split()])
    cached = set(home.glob("cache/*/*"))
    baseline, taken = [], {title: [] for title in COMMANDS}
    for _ in range(ROUNDS):
        baseline.append(seconds(IMPORT_TORCH))
        for title, (command, code, _) in COMMANDS.items():
            taken[title].append(seconds(["-m", "bench", *command.split()], code))
    assert set(home.glob("cache/*/*")) == cached != set()
    for title, (_, _, goal) in COMMANDS.items():
        ratio = median(ours / theirs for ours, theirs in zip(taken[title], baseline, strict=True))
        times = f"{median(baseline):.3g} s", f"{median(taken[title]):.3g} s"
        report(f"{title} (right) over `import torch`", *times, f"{ratio:.2f}x", f"at most {goal}x")
