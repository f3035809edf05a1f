"""The one way to hand work to another process: "run these steps", as JSON."""

import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from bench.codehash import code_digest
from bench.engine.output import Output
from bench.engine.step import Chip, Context, Node, Step, walk
from bench.errors import BenchError, Diverged, Skipped, Unavailable
from bench.interfaces.dataset import Dataset
from bench.interfaces.plugin import Plugin
from bench.plugin_files import PREFIX, execute
from bench.registry import DATASETS
from bench.training.hardware import Hardware, on_this_machine

ERRORS = {kind.__name__: kind for kind in (Diverged, Skipped, Unavailable, BenchError)}


class JobFailed(ChildProcessError):
    pass


class Failure(BaseModel):
    """An error on its way back."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        kind = next((name for name, known in ERRORS.items() if isinstance(error, known)), None)
        return cls(kind=kind or type(error).__name__, message=str(error))

    def error(self) -> Exception:
        if self.kind in ERRORS:
            return ERRORS[self.kind](self.message)
        return JobFailed(f"{self.kind}: {self.message}")


class Job(BaseModel):
    steps: list[str]
    """The ids of those to run, in order."""
    nodes: dict[str, dict[str, Any]]
    """They and their inputs, by id."""
    files: list[Path]
    """The plug-ins' files that define their classes."""
    import_path: list[Path]
    hardware: Hardware
    chip: Chip | None
    """`None` leaves the choice of device and precision to the job."""
    out: Path | None
    tensorboard: bool
    numbers: dict[str, int]

    @classmethod
    def of(cls, steps: Sequence[Step[Any]], context: Context) -> Self:
        files: set[Path] = set()
        nodes = {node.id: _encoded_fields(node, files) for node in walk(steps)}
        return cls(
            steps=[step.id for step in steps],
            nodes=nodes,
            files=sorted(files),
            import_path=[Path(folder).absolute() for folder in sys.path],
            hardware=context.hardware,
            chip=context.chip,
            out=context.output.folder.absolute() if context.output else None,
            tensorboard=bool(context.output and context.output.tensorboard),
            numbers=context.numbers,
        )

    def opened(self) -> tuple[list[Step[Any]], Context]:
        sys.path += [str(folder) for folder in self.import_path if str(folder) not in sys.path]
        for file in self.files:
            execute(file)
        nodes: dict[str, Any] = {}
        for name, encoded in self.nodes.items():
            values = {key: _decoded(value, nodes) for key, value in encoded.items()}
            nodes[name] = values.pop("")(**values)
            if nodes[name].id != name:
                raise _edited(str(nodes[name]))
        hardware = on_this_machine(self.hardware)
        output = Output(self.out, self.tensorboard) if self.out else None
        context = Context(hardware, self.chip or Chip.of(hardware), output, in_job=True, numbers=self.numbers)
        return [nodes[name] for name in self.steps], context


def is_importable(kind: type) -> bool:
    """A script's class would reach a job without its file, and so pass for unedited ever after."""
    return _address(kind) is not None and all(base.__module__ != "__main__" for base in kind.__mro__)


def require_importable(kind: type) -> None:
    if not is_importable(kind):
        name = getattr(kind, "name", kind.__qualname__)
        raise BenchError(f"Jobs cannot import {name} from this script. Give it as a file.")


def _address(kind: type) -> dict[str, Any] | None:
    module: object = sys.modules.get(kind.__module__)
    found = module
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    address = {"class": f"{kind.__module__}:{kind.__qualname__}"}
    # A file that was named twice ran twice, and its module holds the later classes.
    if isinstance(found, type) and getattr(found, "name", None) == getattr(kind, "name", None):
        return address
    if issubclass(kind, Dataset) and kind.name in DATASETS.names:
        return {"dataset": kind.name}
    if issubclass(kind, Plugin) and found is kind.__base__ and kind.argument():
        return address | {"member": kind.name, "file": kind.member_path and str(kind.member_path)}
    return None


def _encoded_fields(node: Node[Any], files: set[Path]) -> dict[str, Any]:
    """A plug-in's config is reached through its class, since it may come from a file beside the plug-in's."""
    values = {one.name: getattr(node, one.name) for one in fields(node)} | {"": type(node)}
    owners = {
        kind.Config: kind for kind in values.values() if isinstance(kind, type) and hasattr(kind, "Config")
    }
    return {name: _encoded(value, files, owners.get(type(value))) for name, value in values.items()}


def _encoded(value: object, files: set[Path], owner: type | None = None) -> object:
    if isinstance(value, Node):
        return {"node": value.id}
    if isinstance(value, tuple | list):
        return [_encoded(part, files) for part in value]
    if isinstance(value, BaseModel):
        return {
            "settings": _encoded(owner or type(value), files),
            "values": to_jsonable_python(value.model_dump()),
        }
    if isinstance(value, Path):
        return {"path": str(value)}
    if not isinstance(value, type):
        return {"value": value}
    require_importable(value)
    if value.__module__.startswith(PREFIX):
        files.add(Path(str(sys.modules[value.__module__].__file__)))
    return {**(_address(value) or {}), "code": None if issubclass(value, Dataset) else code_digest(value)}


def _decoded(value: Any, nodes: dict[str, Any]) -> Any:
    match value:
        case list():
            return tuple(_decoded(part, nodes) for part in value)
        case {"node": name}:
            return nodes[name]
        case {"settings": kind, "values": values}:
            found = _decoded(kind, nodes)
            return (found.Config if issubclass(found, Plugin) else found).model_validate(values)
        case {"path": path}:
            return Path(path)
        case {"dataset": name}:
            return DATASETS.get(name)
        case {"class": address, "code": code}:
            kind = pkgutil.resolve_name(address)
            if "member" in value:
                kind = kind.member(value["member"], value["file"] and Path(value["file"]))
            if code and code != code_digest(kind):
                raise _edited(getattr(kind, "name", kind.__qualname__))
            return kind
    return value["value"]


def _edited(name: str) -> BenchError:
    return BenchError(
        f"A job finds other code or settings for {name} than the run began with. "
        "Leave its files alone during a run, and install the same versions on all nodes."
    )
