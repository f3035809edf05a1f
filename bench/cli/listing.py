"""`bench list`."""

from enum import StrEnum
from typing import Annotated, Any

from rich.table import Table
from typer import Argument

from bench.cli.output import Json, print_json, stdout


class Kind(StrEnum):
    methods = "methods"
    datasets = "datasets"
    protocols = "protocols"
    suites = "suites"


def command(kind: Annotated[Kind, Argument(case_sensitive=False)], json: Json = False) -> None:
    """Show what there is to choose from. With --json, also each one's settings."""
    entries = _entries(kind)
    if json:
        print_json(entries)
        return
    columns = [key for key, value in entries[0].items() if not isinstance(value, dict)]
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(column.capitalize(), no_wrap=column != "description")
    for entry in entries:
        table.add_row(*(_text(entry[column]) for column in columns))
    stdout().print(table)


def _text(value: object) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _entries(kind: Kind) -> list[dict[str, Any]]:
    from bench.registry import DATASETS, METHODS, PROTOCOLS
    from bench.suites.suite import BUILT_IN, load_suite
    from bench.tiles.catalogue import is_ready

    match kind:
        case Kind.methods:
            return [
                {"name": name, "trains": bool(method.stages), "floor": method.floor}
                | {"description": method.summary(), "settings": method.Config().model_dump(mode="json")}
                for name, method in METHODS.installed.items()
            ]
        case Kind.datasets:
            return [
                {"name": dataset.name, "ready": is_ready(dataset)}
                | {"description": dataset.summary(), "info": dataset.info.model_dump(mode="json")}
                for dataset in DATASETS.find("all")
            ]
        case Kind.protocols:
            return [
                {"name": name, "version": protocol.version}
                | {"description": protocol.summary(), "settings": protocol.Config().model_dump(mode="json")}
                for name, protocol in PROTOCOLS.installed.items()
            ]
        case Kind.suites:
            return [
                {"name": name, "description": suite.description}
                | {"settings": suite.model_dump(mode="json", exclude={"description"})}
                for name, suite in map(load_suite, BUILT_IN)
            ]
