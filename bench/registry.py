"""Finds methods, datasets, protocols and evaluators: built in, from entry points, or in a file.

A built-in file is imported only when one of its classes is asked for. This module itself imports nothing slow
until then, so that listing names and rejecting a mistyped one are quick.
"""

import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from importlib import import_module, metadata
from os.path import normpath
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Generic, TypeVar

import bench
from bench.errors import BenchError, ImportFailed, unknown
from bench.interfaces.plugin import Plugin
from bench.plugin_index import Entry, Index, read_index

if TYPE_CHECKING:
    from bench import Dataset, Evaluator, Method, Protocol

P = TypeVar("P", bound=Plugin)
FOLDER = "export:"
"""The family of methods that a bare folder stands for."""


def register(name: str) -> Callable[[type[P]], type[P]]:
    """Gives a Method, Dataset, Protocol or Evaluator the name by which commands and records know it.

    `hub:MODEL` names a family: `hub:x` is then a subclass whose `argument()` is `x`.
    """
    if not isinstance(name, str):
        raise BenchError('@register needs a name. Write @bench.register("NAME").')
    require_name(re.sub(r":[A-Z]+$", "", name))

    def decorate(plugin: type[P]) -> type[P]:
        from bench.codehash import pin

        plugin.name = name
        pin(plugin)
        return plugin

    return decorate


def require_name(name: str) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name) or name == "all":
        raise BenchError(
            f"'{name}' cannot be a name: use lower-case letters, digits, - and _, and not 'all'."
        )


class Registry(Generic[P]):
    """The built-ins are in `modules`, by default those of the package `bench.KINDs`.

    That is also the name of the entry-point group.
    """

    def __init__(self, kind: str, modules: Sequence[str] | None = None) -> None:
        self.kind, self.group, self.modules = kind, f"bench.{kind}s", modules
        self.broken: dict[str, str] = {}
        """By file or entry point, those that have failed to load so far, with the reason."""
        self._loaded: dict[str, dict[str, type[P]]] = {}

    @cached_property
    def index(self) -> Index:
        if self.modules is not None:
            return read_index(self.modules)
        folder = import_module(self.group).__path__
        return read_index([module.name for module in pkgutil.iter_modules(folder, f"{self.group}.")])

    @cached_property
    def unindexed(self) -> dict[str, type[P]]:
        """Those whose names only an import tells, which are chiefly other packages' entry points."""
        found: dict[str, type[P]] = {}
        for point in (*map(self._point, self.index.unreadable), *metadata.entry_points(group=self.group)):
            found |= self._load(point, found)
        return found

    @cached_property
    def installed(self) -> dict[str, type[P]]:
        """Imports them all, and leaves out the broken ones."""
        return self._imported(self.entries)

    @property
    def entries(self) -> dict[str, Entry]:
        """By name, what is known of each without importing a built-in."""
        others = {name: Entry.of(plugin) for name, plugin in self.unindexed.items()}
        return dict(sorted((self.index.entries | others).items()))

    @property
    def names(self) -> list[str]:
        return list(self.entries)

    @property
    def floors(self) -> list[type[P]]:
        marked = [name for name, entry in self.entries.items() if entry.attributes.get("floor")]
        return [plugin for plugin in self._imported(marked).values() if getattr(plugin, "floor", False)]

    def require_known(self, text: str) -> None:
        """Raises what `find` would for a mistyped name. A broken plug-in is left for `find` to report."""
        if not text.endswith(".py") and text.lower() != "all":
            self._registered_name(text)

    def find(self, wanted: str | type[P]) -> list[type[P]]:
        """What a name, `all`, the path of a Python file or a class stands for."""
        if not isinstance(wanted, str):
            return [self._checked(wanted, self.unindexed)]
        if wanted.endswith(".py"):
            return self._in_file(wanted)
        if wanted.lower() == "all":
            return [one for name, one in self.installed.items() if ":" not in name and not one.on_request]
        name = self._registered_name(wanted)
        if (plugin := self._imported([name]).get(name)) is None:
            source = self._point(self.index.entries[name].module).name if name in self.index.entries else name
            raise ImportFailed(self.broken.get(source.replace("_", "-"), f"{name} was not registered."))
        return [_member(plugin, wanted) if ":" in name else plugin]

    def get(self, wanted: str | type[P]) -> type[P]:
        first, *others = self.find(wanted)
        if others:
            raise BenchError(f"'{wanted}' stands for {len(others) + 1} {self.kind}s. Name one.")
        return first

    def defining(self, name: str, attribute: str) -> type[P] | None:
        """The installed plug-in that a record names. A built-in that lacks the attribute is not imported."""
        if (entry := self.index.entries.get(name)) and attribute not in entry.attributes:
            return None
        return self._imported([name]).get(name)

    def _registered_name(self, wanted: str) -> str:
        """For a member of a family, the family's pattern."""
        name = wanted.lower()
        if name in self.index.entries and ":" not in name:
            return name
        prefix, _, argument = wanted.partition(":")
        for pattern in self.entries:
            if pattern.startswith(f"{prefix.lower()}:"):
                placeholder = pattern.partition(":")[2]
                if argument in ("", placeholder):
                    raise BenchError(f"Write {pattern} with your own {placeholder} after the colon.")
                return pattern
        if name in self.names or name.replace("_", "-") in self.broken:
            return name
        if Path(file := f"{wanted.replace('-', '_')}.py").is_file():
            raise BenchError(f"Unknown {self.kind} '{wanted}'. For the file, write {file}.")
        raise unknown(self.kind, wanted, self.names)

    def _in_file(self, file: str) -> list[type[P]]:
        from bench.plugin_files import execute, require_own_helpers

        path = Path(file).expanduser()
        plugins = list(self._within(execute(path)))
        if not plugins:
            raise BenchError(f'{file} defines no {self.kind}. Put @register("NAME") above its class.')
        for plugin in plugins:
            require_own_helpers(path, plugin)
        return [self._checked(plugin, self.unindexed) for plugin in plugins]

    def _imported(self, names: Iterable[str]) -> dict[str, type[P]]:
        found = {}
        for name in names:
            entry = self.index.entries.get(name)
            plugins = self._load(self._point(entry.module), {}) if entry else self.unindexed
            if name in plugins:
                found[name] = plugins[name]
        return found

    def _point(self, module: str) -> metadata.EntryPoint:
        return metadata.EntryPoint(module.rpartition(".")[2], module, self.group)

    def _load(self, point: metadata.EntryPoint, taken: dict[str, type[P]]) -> dict[str, type[P]]:
        from bench.progress import note

        if point.value not in self._loaded:
            found: dict[str, type[P]] = {}
            try:
                loaded = point.load()
                for plugin in self._within(loaded) if isinstance(loaded, ModuleType) else [loaded]:
                    found[plugin.name] = self._checked(plugin, taken | found)
            except (Exception, SystemExit) as error:  # one broken package must not take the others with it
                reason = (
                    f"The {self.kind} plug-in {point.value} failed to load: {type(error).__name__}: {error}"
                )
                self.broken[point.name.replace("_", "-")] = reason
                note(f"{reason}. It is left out.")
            self._loaded[point.value] = found
        return self._loaded[point.value]

    @property
    def _base(self) -> type[P]:
        base: type[P] = getattr(bench, self.kind.capitalize())
        return base

    def _within(self, module: ModuleType) -> Iterator[type[P]]:
        for value in vars(module).values():
            if self._is_registered(value) and value.__module__ == module.__name__:
                yield value

    def _is_registered(self, value: object) -> bool:
        return isinstance(value, type) and issubclass(value, self._base) and "name" in vars(value)

    def _checked(self, plugin: type[P], taken: dict[str, type[P]]) -> type[P]:
        from bench.interfaces.settings import Settings

        if not self._is_registered(plugin):
            raise BenchError(f'{plugin!r} must be a bench.{self._base.__name__} under @register("NAME").')
        built_in = self.index.entries.get(plugin.name)
        if taken.get(plugin.name, plugin) is not plugin or (built_in and not built_in.describes(plugin)):
            raise BenchError(f"There is a {self.kind} named '{plugin.name}' already. Register another name.")
        config = getattr(plugin, "Config", Settings)
        if not issubclass(config, Settings):
            raise ImportFailed(
                f"The Config of {plugin.name} has no base. Write `class Config(bench.Settings)`."
            )
        if required := [key for key, field in config.model_fields.items() if field.is_required()]:
            raise ImportFailed(
                f"The setting {required[0]} of {plugin.name} has no default. Give it one, such as None."
            )
        return plugin


def _member(family: type[P], wanted: str) -> type[P]:
    prefix, _, argument = wanted.partition(":")
    name = f"{prefix.lower()}:{argument}"
    if not (typed := family.path_in(argument)):
        return family.member(name)
    path = Path(normpath(Path(typed).expanduser().absolute()))  # a link keeps its own name
    if not path.exists():
        raise BenchError(f"There is no {typed}. Check the path.")
    # Records are shared, so a path outside the working folder keeps only its last two parts.
    shown = path.relative_to(Path.cwd()) if Path.cwd() in path.parents else Path(path.parent.name, path.name)
    return family.member(name.removesuffix(typed) + shown.as_posix(), path, name)


class MethodRegistry(Registry["Method"]):
    """Also takes the folder of an export. A method's name comes first, so `./NAME` is always the folder."""

    def require_known(self, text: str) -> None:
        super().require_known(self._spelt_out(text))

    def find(self, wanted: "str | type[Method]") -> "list[type[Method]]":
        return super().find(self._spelt_out(wanted) if isinstance(wanted, str) else wanted)

    def _spelt_out(self, text: str) -> str:
        place = Path(text).expanduser()
        if (place / "config.json").is_file() and text.lower() not in (*self.names, "all"):
            return FOLDER + text
        if text.endswith((".safetensors", ".pt", ".pth", ".bin", ".ckpt")) and place.is_file():
            raise BenchError(f"{text} does not say which network it fills. Write timm:ARCHITECTURE@{text}.")
        if "/" in text and ":" not in text and not text.endswith(".py"):
            raise BenchError(
                f"{text} is no folder of `bench export`. Check the path or, for the hub, write hf:{text}."
            )
        return text


class DatasetRegistry(Registry["Dataset"]):
    """Also knows the user's own data. That keeps its name even if a plug-in of that name comes later."""

    @property
    def names(self) -> list[str]:
        from bench.tiles.custom import dataset as custom

        return sorted({*self.entries, *custom.names()})

    def find(self, wanted: "str | type[Dataset]") -> "list[type[Dataset]]":
        from bench.tiles.custom import dataset as custom

        if isinstance(wanted, str) and wanted.lower() == "all":
            return [self.get(name) for name in sorted({*self.installed, *custom.names()}) if ":" not in name]
        if isinstance(wanted, str) and wanted.lower() in custom.names():
            return [custom.load(wanted.lower())]
        return super().find(wanted)


METHODS = MethodRegistry("method")
DATASETS = DatasetRegistry("dataset")
PROTOCOLS: "Registry[Protocol]" = Registry("protocol")
EVALUATORS: "Registry[Evaluator]" = Registry(
    "evaluator", [f"bench.evaluation.{name}" for name in ("linear", "knn", "finetune", "few_shot", "mil")]
)
