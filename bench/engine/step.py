"""The nodes of a run's graph, their cache keys, and the context that runs them."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

from bench.cache import Busy, NotCached, cached, content_of, digest, entry_of
from bench.codehash import code_digest, pin
from bench.errors import EXPECTED, Skipped
from bench.progress import note
from bench.training.hardware import Hardware, fastest_precision

if TYPE_CHECKING:
    from lightning_fabric import Fabric

    from bench.engine.output import Output

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Node(Generic[T_co]):
    """A value that is quick to compute, and so is not cached. Its fields are its settings and its inputs.

    A field with `compare=False`, such as a label, is part of no id or key.
    """

    verb: ClassVar[str] = ""
    """What a dry run calls it. A step without one is too small to be listed."""

    def compute(self, context: "Context") -> T_co:
        raise NotImplementedError(f"{type(self).__name__} needs compute()")

    def depends_on(self, context: "Context") -> Mapping[str, object]:
        """Whatever shapes its result, beside its fields and the code of its file."""
        return {}

    def key(self, context: "Context") -> Mapping[str, object]:
        def resolved(part: object) -> object:
            if isinstance(part, Node):
                return part.content(context)
            return [getattr(part, "name", ""), code_digest(part)] if isinstance(part, type) else part

        own = {name: _mapped(value, resolved) for name, value in self._fields().items()}
        return {**own, "code": code_digest(type(self)), **self.depends_on(context)}

    def content(self, context: "Context") -> object:
        """What stands for it in the keys of later steps."""
        return digest(self.key(context))

    @cached_property
    def id(self) -> str:
        """Equal for equal nodes, in any process. Unlike a key, it is known before anything has run."""

        def named(part: object) -> object:
            if isinstance(part, Node):
                return part.id
            if isinstance(part, type):
                return [part.__module__, getattr(part, "name", part.__qualname__)]
            return [type(part).__qualname__, part]

        own = {name: _mapped(value, named) for name, value in self._fields().items()}
        return digest([named(type(self)), own])

    @cached_property
    def inputs(self) -> tuple["Node[Any]", ...]:
        parts: list[object] = []
        _mapped(tuple(self._fields().values()), parts.append)
        return tuple(part for part in parts if isinstance(part, Node))

    def _fields(self) -> dict[str, object]:
        return {one.name: getattr(self, one.name) for one in fields(self) if one.compare}

    def __str__(self) -> str:
        """What it is about, such as `mae on pcam`."""
        return str(self.inputs[0]) if self.inputs else type(self).__name__


@dataclass(frozen=True)
class Step(Node[T_co]):
    """A node whose result is kept in the cache: `run` fills a folder, and `load` reads it."""

    kind: ClassVar[str]
    """Its folder in the cache."""
    trains: ClassVar[bool] = False
    """It resumes from what an interrupted run left in its folder, and on a cluster it gets its own job."""
    distributes: ClassVar[bool] = False
    """It can use all of `--devices`."""
    may_diverge: ClassVar[bool] = False
    """If it does, a later node takes that for a result."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        pin(cls)

    def run(self, context: "Context", folder: Path) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs run()")

    def load(self, context: "Context", folder: Path) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} needs load()")

    def compute(self, context: "Context") -> T_co:
        def build(folder: Path) -> None:
            with context.hardware.private_randomness():
                self.run(context, folder)

        key = context.key(self)
        entry = cached(
            self.kind, key, build, resumes=self.trains, subject=str(self), waits=not context.in_job
        )
        return self.load(context, entry)

    def content(self, context: "Context") -> object:
        context.get(self)
        return content_of(context.entry(self))


@dataclass(frozen=True)
class Chip:
    """The device, as keys and records know it. A login node hears of it from its first job."""

    description: str
    fastest_precision: str

    @classmethod
    def of(cls, hardware: Hardware) -> Self:
        return cls(hardware.description, fastest_precision(hardware.device))


@dataclass(eq=False)
class Context:
    """Computes each node once. A node that fails passes its error on to those that ask for it."""

    hardware: Hardware
    chip: Chip
    output: "Output | None" = None
    in_job: bool = False
    """A job waits for no other process: a step that one is running raises `Busy`."""
    fabric: "Fabric | None" = None
    """In a worker of a distributed pretraining."""
    numbers: dict[str, int] = field(default_factory=dict)
    """Of the steps, by id."""
    failures: dict[str, Exception] = field(default_factory=dict)
    _values: dict[str, object] = field(default_factory=dict)
    _keys: dict[str, Mapping[str, object]] = field(default_factory=dict)

    @classmethod
    def on(cls, hardware: Hardware) -> Self:
        return cls(hardware, Chip.of(hardware))

    def get(self, node: Node[T]) -> T:
        if node.id not in self._values and node.id not in self.failures:
            try:
                self._values[node.id] = node.compute(self)
            except (NotCached, Busy):
                raise
            except (Exception, SystemExit) as error:  # days of other work should not end with it
                if self.in_job and isinstance(error, SystemExit):
                    raise  # submitit ends a pre-empted job so
                inherited = (known for known in self.failures.values() if known is error)
                self.failures[node.id] = next(inherited, None) or reported(error)
        if node.id in self.failures:
            raise self.failures[node.id].with_traceback(None)
        return cast(T, self._values[node.id])

    def forget(self, nodes: Iterable[Node[Any]]) -> None:
        for node in nodes:
            self._values.pop(node.id, None)

    def key(self, step: Step[Any]) -> Mapping[str, object]:
        if step.id not in self._keys:
            self._keys[step.id] = step.key(self)
        return self._keys[step.id]

    def entry(self, step: Step[Any]) -> Path:
        """Its folder in the cache. Its inputs must have finished."""
        return entry_of(step.kind, self.key(step))

    def title(self, step: Step[Any], doing: str) -> str:
        """For its progress, as in `Step 12 of 87: Pretraining mae on pcam`."""
        if step.id not in self.numbers:
            return f"{doing} {step}"
        return f"Step {self.numbers[step.id]} of {len(self.numbers)}: {doing} {step}"


def reported(error: Exception | SystemExit) -> Exception:
    """Prints the traceback of an unexpected error, and keeps it as text, since its frames hold tensors."""
    failure = error if isinstance(error, Exception) else RuntimeError(f"It called {error!r}.")
    if not isinstance(error, (*EXPECTED, Skipped)):
        failure.add_note(text := "".join(traceback.format_exception(error)))
        note(text)
    failure.__context__ = failure.__cause__ = None
    return failure.with_traceback(None)


def walk(roots: Iterable[Node[Any]], seen: set[str] | None = None) -> Iterator[Node[Any]]:
    """Each node once, after its inputs. It leaves out the ids in `seen`, and adds to them."""
    seen = set() if seen is None else seen
    for node in roots:
        if node.id not in seen:
            seen.add(node.id)
            yield from walk(node.inputs, seen)
            yield node


def _mapped(value: object, change: Callable[[object], object]) -> object:
    if isinstance(value, tuple | list):
        return [_mapped(part, change) for part in value]
    return change(value)
