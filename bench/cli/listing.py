"""`bench list`."""

from enum import StrEnum
from typing import Annotated, Any

from rich.table import Column
from typer import Argument

from bench import registry
from bench.cli.output import Json, print_json, print_rows
from bench.registry import DATASETS, EVALUATORS, METHODS, PROTOCOLS


class Kind(StrEnum):
    methods = "methods"
    datasets = "datasets"
    protocols = "protocols"
    evaluators = "evaluators"
    suites = "suites"


def command(kind: Annotated[Kind, Argument(case_sensitive=False)], json: Json = False) -> None:
    """Show what there is to choose from. With --json, also each one's settings."""
    rows = _rows(kind)
    if json:
        print_json([row | details for row in rows if (details := _details(kind, row["name"]))])
    else:
        columns = [Column(key.capitalize(), no_wrap=key != "description") for key in rows[0]]
        print_rows(columns, (map(_text, row.values()) for row in rows))


def _text(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _rows(kind: Kind) -> list[dict[str, Any]]:
    """Imports no built-in method or protocol, and so no torch."""
    match kind:
        case Kind.methods:
            return [
                {
                    "name": name,
                    "trains": bool(entry.attributes.get("stages", True)),
                    "floor": bool(entry.attributes.get("floor")),
                    "description": entry.summary,
                }
                for name, entry in METHODS.entries.items()
            ]
        case Kind.datasets:
            from bench.tiles.catalogue import is_ready

            return [
                {"name": dataset.name, "ready": is_ready(dataset), "description": dataset.summary()}
                for dataset in DATASETS.find("all")
            ]
        case Kind.protocols:
            return [
                {"name": name, "version": entry.attributes.get("version"), "description": entry.summary}
                for name, entry in PROTOCOLS.entries.items()
            ]
        case Kind.evaluators:
            return [{"name": name, "description": one.summary} for name, one in EVALUATORS.entries.items()]
        case Kind.suites:
            from bench.suites.suite import BUILT_IN, load_suite

            return [
                {"name": name, "description": suite.description} for name, suite in map(load_suite, BUILT_IN)
            ]


def _details(kind: Kind, name: str) -> dict[str, Any] | None:
    """What --json adds to a row. `None` for a plug-in that fails to load."""
    from bench.suites.suite import load_suite

    if kind == Kind.suites:
        return {"settings": load_suite(name)[1].model_dump(mode="json", exclude={"description"})}
    if kind == Kind.datasets:
        return {"info": DATASETS.get(name).info.model_dump(mode="json")}
    plugin = getattr(registry, kind.upper()).installed.get(name)
    return {"settings": plugin.Config().model_dump(mode="json")} if plugin else None
