"""`bench.run()`."""

import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bench.engine.data import prepare_data
from bench.engine.plan import Plan, Wanted, make_plan
from bench.engine.study import Study
from bench.errors import BenchError, Unavailable
from bench.interfaces.dataset import Dataset
from bench.interfaces.method import Method
from bench.interfaces.protocol import Protocol
from bench.progress import note
from bench.results.files import Results, write_record
from bench.results.plots import write_plots
from bench.training.hardware import choose_hardware
from bench.training.loop import Diverged


class RunFailed(Exception):
    """Some methods failed. The others ran, and their records are saved and kept in `results`."""

    def __init__(self, results: Results, failures: Mapping[str, Exception]) -> None:
        super().__init__("\n".join(f"{name} failed: {error}" for name, error in failures.items()))
        self.results = results
        self.failures = failures


def run(
    method: Wanted[Method] | None = None,
    protocol: Wanted[Protocol] | None = None,
    *,
    suite: str | os.PathLike[str] = "demo",
    source: Wanted[Dataset] | None = None,
    target: Wanted[Dataset] | None = None,
    evaluation: str | Sequence[str] | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    out: str | os.PathLike[str] | None = "results",
) -> Results:
    """Runs each protocol for each method and for the floors, computing only what is not cached.

    Without `method` or `protocol`, the suite's defaults run. `evaluation` is `--eval`, and `settings` takes
    the keys of `--set`. Each record is written under `out` as soon as it is known, and each protocol's plot
    under `out`/plots; with `out=None`, nothing is. Raises BenchError for a mistake in the request and
    RunFailed if a method fails.
    """
    hardware = choose_hardware(device, precision)
    plan = make_plan(method, protocol, os.fspath(suite), source, target, settings or {}, seed, evaluation)
    sources, targets = prepare_data(plan, hardware)
    folder = None if out is None else _writable(Path(out))
    results = Results()
    failures: dict[str, Exception] = dict(plan.broken)
    for problem in plan.broken.values():
        note(f"{problem}\nGoing on with the other methods.")
    plots = folder and folder / "plots"
    for experiment in applicable_protocols(plan, results):
        before = len(results), len(failures)
        for entrant in plan.entrants:
            if entrant.implied and (len(results), len(failures)) == before:
                continue  # the floors would stand beside nothing
            study = Study(plan, experiment, entrant, hardware, sources, targets, results, plots)
            try:
                for record in experiment.run(study):
                    results.append(record)
                    if folder:
                        write_record(folder, record)
            except Exception as error:  # days of other methods' work should not end with it
                if entrant.optional and isinstance(error, Unavailable):
                    results.skip(entrant.method.name, str(error))
                    continue
                name = f"{entrant.method.name} under {experiment.name}"
                expected = isinstance(error, BenchError | Diverged | OSError)
                note(f"{name} failed: {error if expected else traceback.format_exc()}")
                failures[name] = error.with_traceback(None)  # which would hold its tensors
        if plots:
            results.plots += write_plots(plots, results[before[0] :])
    if failures:
        raise RunFailed(results, failures)
    return results


def applicable_protocols(plan: Plan, results: Results) -> Iterator[Protocol]:
    """Tells `results` of the evaluations that a protocol lacks."""
    for protocol in plan.protocols:
        if lacking := [name for name in plan.evaluations if name not in protocol.evaluations]:
            reason = f"The protocol has only {', '.join(protocol.evaluations)}."
            results.skip(f"{', '.join(lacking)} under {protocol.name}", reason)
        if plan.evaluations_of(protocol):
            yield protocol


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(
            f"Cannot make the folder {folder}: {error.strerror}. Choose another --out."
        ) from error
    if not os.access(folder, os.W_OK):
        raise BenchError(f"Cannot write to {folder}. Choose another --out.")
    return folder
