"""Whether a run's rows would stand on a published board."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from bench.cache import NotCached
from bench.engine.graph import Graph
from bench.errors import BenchError, Skipped, some
from bench.plugin_files import as_typed
from bench.results.published import PublishedBoard, published_boards
from bench.results.record import bearing_on
from bench.steps.record import Cell, setting_text


def against_published(graph: Graph) -> Iterator[tuple[str, bool, str]]:
    """For each published board of the run's suite and protocols: its name, whether it matches, and a hint."""
    plan = graph.plan
    if any(spec.init for spec in plan.methods):
        return  # such a row is set against its start
    for protocol, board in product(plan.protocols, published_boards()):
        ours = plan.suite_name, protocol.name, protocol.version
        if ours != (board.suite, board.protocol, board.protocol_version):
            continue
        cells = [cell for one in graph.experiments if one.study.protocol is protocol for cell in one.cells]
        cells = [cell for cell in cells if _has_source_of(board, cell)] or cells
        try:
            differing = _other_data(cells, board, graph)
        except (NotCached, BenchError, Skipped):  # the steps say what is missing
            continue
        changes: dict[str, object] = {}
        for cell in cells:
            changed = plan.changes_for(protocol, cell.evaluation.evaluator)
            changes |= bearing_on(cell.setting["evaluation"], changed, plan.suite.budget)
        subject = f"the published board {board.name}"
        causes = []
        if differing:
            causes.append(f"It has other tiles or splits, or none, of {some(differing)}.")
        if other := sorted(k for k in changes | board.changes if changes.get(k) != board.changes.get(k)):
            causes.append(f"It ran with another {some(other)}.")
        if cells and not any(cell.setting["evaluation"] in board.evaluations for cell in cells):
            causes.append(f"It has scores only of {some(board.evaluations)}.")
        if causes:
            command = _rivals(graph, board, changes)
            yield subject, False, f"{' '.join(causes)} This runs its rivals on your terms:\n  {command}"
        elif cells:
            yield subject, True, " ".join(_about_a_match(cells, board))


def _has_source_of(board: PublishedBoard, cell: Cell) -> bool:
    """A run's other sources add cells of their own, and keep no row from joining."""
    source = cell.evaluation.models[0].source
    return source is not None and source.name in board.fingerprints["source"]


def _about_a_match(cells: Sequence[Cell], board: PublishedBoard) -> Iterator[str]:
    yield "Your data and settings match it, so your rows can join it."
    if sources := [name for name in board.fingerprints["source"] if name not in board.sources_apart]:
        yield f"It was pretrained on {some(sources)}."
    if board.sources_apart:
        yield f"Rows from {some(board.sources_apart)} are ranked apart."
    tested = {cell.evaluation.target.name for cell in cells}
    if lacking := sorted(board.fingerprints["target"].keys() - tested):
        yield f"Without {some(lacking)}, they get no overall rank."
    if board.precisions:
        yield f"Its rows were trained in {' and '.join(board.precisions)}."


def _other_data(cells: Sequence[Cell], board: PublishedBoard, graph: Graph) -> list[str]:
    names = set()
    for cell in cells:
        datasets = {"source": cell.evaluation.models[0].source, "target": cell.evaluation.target}
        for role, fingerprint in cell.fingerprints(graph.context).items():
            dataset = datasets[role]
            if dataset and fingerprint not in board.fingerprints[role].get(dataset.name, ()):
                names.add(dataset.name)
    return sorted(names)


def _rivals(graph: Graph, board: PublishedBoard, changes: Mapping[str, object]) -> str:
    plan = graph.plan
    flags = {
        "suite": [plan.flags["suite"]],
        "protocol": [board.protocol],
        "method": board.rivals,
        "source": list(map(as_typed, plan.named_sources)),
        "target": list(map(as_typed, plan.targets)),
        "eval": [as_typed(type(plan.evaluators[name])) for name in plan.evaluations],
        "seed": list(map(str, board.seeds)),
    }
    words = [word for flag, values in flags.items() if values for word in (f"--{flag}", ",".join(values))]
    for key, value in sorted(changes.items()):
        words += ["--set", f"{key}={setting_text(value)}"]
    return shlex.join(["bench", "run", *words])
