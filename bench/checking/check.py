"""`bench.check()`."""

import os
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from bench.checking.metrics import metrics_of
from bench.checking.references import Moved, Reference, References, listed_in, place_of
from bench.engine.graph import Graph
from bench.engine.method_spec import MethodSpec
from bench.engine.plan import Wanted, make_plan
from bench.engine.step import Context
from bench.engine.study import Study
from bench.errors import EXPECTED, BenchError, ImportFailed, some
from bench.interfaces.method import Method
from bench.interfaces.settings import Settings
from bench.progress import console, note
from bench.registry import METHODS
from bench.training.hardware import Hardware

SUITE = Path(__file__).with_name("check.toml")
BUILT_IN = Path(__file__).with_name("references.json")
CUSTOM = Path("bench-check.json")
RUNNING = "BENCH_CHECKING"
HARDWARE = Hardware("cpu", "fp32", compile="off")


class Checked(Settings):
    method: str
    references: str
    """The file."""
    moved: tuple[Moved, ...] = ()
    error: str | None = None
    """Why it did not run to its end."""
    updated: bool = False

    @property
    def passed(self) -> bool:
        return self.error is None and (self.updated or not self.moved)


def check(
    method: Wanted[Method] | None = None,
    *,
    references: str | os.PathLike[str] | None = None,
    update: bool = False,
) -> list[Checked]:
    """Trains each method anew for a few steps on generated tiles, and compares metrics with references.

    The default is every built-in method that trains, whose references come with the package, and every
    method in `bench-check.json`. `references` names one file for all, and `update` rewrites them.
    """
    with _empty_home():
        plan = make_plan(_everything(references) if method is None else method, None, str(SUITE), None, None)
        if plan.broken:
            raise ImportFailed("\n".join(map(str, plan.broken.values())))
        specs = [e for e in plan.methods if not e.implied and (e.trains or not e.optional)]
        files = [Path(references or (BUILT_IN if _is_built_in(e.method) else CUSTOM)) for e in specs]
        _require_references(specs, files, update)
        graph = Graph(plan, Context.on(HARDWARE))
        return [
            _checked(graph.study(plan.protocols[0], spec, 0), file, update)
            for spec, file in zip(specs, files, strict=True)
        ]


def _everything(references: str | os.PathLike[str] | None) -> list[type[Method]]:
    installed = METHODS.installed  # which fills `broken`
    if lost := [why for why in METHODS.broken.values() if " bench.methods." in why]:
        raise ImportFailed("\n".join(lost))
    listed = list(listed_in(Path(references or CUSTOM)))
    if references and listed and not any(map(_is_built_in, listed)):
        return listed
    return [*filter(_is_built_in, installed.values()), *listed]


def _is_built_in(method: type[Method]) -> bool:
    return method.__module__.startswith("bench.methods.") and bool(method.stages)


@contextmanager
def _empty_home() -> Iterator[None]:
    if os.environ.get(RUNNING):  # a script that defines a method may also update its references
        raise BenchError('A checked file starts the check. Put that call under `if __name__ == "__main__"`.')
    before = os.environ.get("BENCH_HOME")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ.update({"BENCH_HOME": home, RUNNING: "1"})
        try:
            yield
        finally:
            del os.environ["BENCH_HOME"], os.environ[RUNNING]
            if before is not None:
                os.environ["BENCH_HOME"] = before


def _require_references(specs: Sequence[MethodSpec], files: Sequence[Path], update: bool) -> None:
    for file in dict.fromkeys(files):
        names = [spec.method.name for spec, its in zip(specs, files, strict=True) if its == file]
        if (lacking := sorted(set(names) - References.load(file).methods.keys())) and not update:
            raise BenchError(
                f"{file} has no references for {some(lacking)}. Add --update once, and commit that file."
            )


def _checked(study: Study, file: Path, update: bool) -> Checked:
    name, known = study.spec.method.name, References.load(file)
    note(f"Checking {name}")
    was_quiet, console.quiet = console.quiet, True
    try:
        metrics = metrics_of(study)
        version, place = torch.__version__.partition("+")[0], place_of(study.spec.method, file)
        found = Reference(torch=version, file=place, figures=metrics)
    except Exception as error:  # the other methods are still worth checking
        reason = str(error) if isinstance(error, EXPECTED) else "".join(traceback.format_exception(error))
        return Checked(method=name, references=str(file), error=reason)
    finally:
        console.quiet = was_quiet
    before = known.methods.get(name)
    moved = tuple(known.moved(name, metrics)) if before else ()
    if file == BUILT_IN and before and not moved and before.figures.keys() == metrics.keys():
        update = False  # whoever updates their own method need not write to the package
    if update:
        known.model_copy(update={"methods": known.methods | {name: found}}).save(file)
    elif before and moved and before.torch != version:
        note(f"The references of {name} are from torch {before.torch}, and {version} may draw other numbers.")
    elif before and found.has_recipe and not before.has_recipe:
        note(f"The references of {name} do not cover its optimiser and schedule. Add --update once.")
    return Checked(method=name, references=str(file), moved=moved, updated=update)
