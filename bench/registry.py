"""Finds methods, datasets and protocols: built in, from entry points, or in a file."""

import pkgutil
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Generic, TypeVar

import bench
from bench.codehash import pin
from bench.errors import BenchError, ImportFailed, unknown
from bench.interfaces.dataset import Dataset
from bench.interfaces.plugin import Plugin
from bench.interfaces.settings import Settings
from bench.plugin_files import execute, require_own_helpers
from bench.progress import note
from bench.tiles.custom import dataset as custom

if TYPE_CHECKING:
    from bench import Method, Protocol

P = TypeVar("P", bound=Plugin)


def register(name: str) -> Callable[[type[P]], type[P]]:
    """Gives a Method, Dataset or Protocol the name by which commands and records know it.

    `hub:MODEL` names a family: `hub:x` is then a subclass whose `argument()` is `x`.
    """
    if not isinstance(name, str):
        raise BenchError('@register needs a name. Write @bench.register("NAME").')
    require_name(re.sub(r":[A-Z]+$", "", name))

    def decorate(plugin: type[P]) -> type[P]:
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
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.broken: dict[str, str] = {}
        """By entry point, those that failed to load, with the reason."""

    @cached_property
    def installed(self) -> dict[str, type[P]]:
        """By name: those in the built-in folder, then those in the entry-point group of the same name."""
        group = f"bench.{self.kind}s"
        found: dict[str, type[P]] = {}
        modules = [module.name for module in pkgutil.iter_modules(import_module(group).__path__)]
        built_in = [metadata.EntryPoint(module, f"{group}.{module}", group) for module in modules]
        for point in (*built_in, *metadata.entry_points(group=group)):
            try:
                loaded = point.load()
                for plugin in self._within(loaded) if isinstance(loaded, ModuleType) else [loaded]:
                    found[plugin.name] = self._checked(plugin, found)
            except (Exception, SystemExit) as error:  # one broken package must not take the others with it
                reason = (
                    f"The {self.kind} plug-in {point.value} failed to load: {type(error).__name__}: {error}"
                )
                self.broken[point.name.replace("_", "-")] = reason
                note(f"{reason}. It is left out.")
        return dict(sorted(found.items()))

    @property
    def names(self) -> list[str]:
        return list(self.installed)

    def find(self, wanted: str | type[P]) -> list[type[P]]:
        """What a name, `all`, the path of a Python file or a class stands for."""
        if not isinstance(wanted, str):
            return [self._checked(wanted, self.installed)]
        if wanted.endswith(".py"):
            path = Path(wanted).expanduser()
            plugins = list(self._within(execute(path)))
            if not plugins:
                raise BenchError(f'{wanted} defines no {self.kind}. Put @register("NAME") above its class.')
            for plugin in plugins:
                require_own_helpers(path, plugin)
            return [self._checked(plugin, self.installed) for plugin in plugins]
        name = wanted.lower()
        if name == "all":
            return [plugin for name, plugin in self.installed.items() if ":" not in name]
        prefix, _, argument = wanted.partition(":")
        for pattern, family in self.installed.items():
            if pattern.startswith(f"{prefix.lower()}:"):
                if argument in ("", family.argument()):
                    raise BenchError(f"Write {pattern} with your own {family.argument()} after the colon.")
                body = {"name": f"{prefix.lower()}:{argument}", "__module__": family.__module__}
                return [type(family.__name__, (family,), body)]
        if name not in self.installed:
            if reason := self.broken.get(name.replace("_", "-")):
                raise ImportFailed(reason)
            if Path(file := f"{wanted.replace('-', '_')}.py").is_file():
                raise BenchError(f"Unknown {self.kind} '{wanted}'. For the file, write {file}.")
            raise unknown(self.kind, wanted, self.names)
        return [self.installed[name]]

    def get(self, wanted: str | type[P]) -> type[P]:
        first, *others = self.find(wanted)
        if others:
            raise BenchError(f"'{wanted}' stands for {len(others) + 1} {self.kind}s. Name one.")
        return first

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
        if not self._is_registered(plugin):
            raise BenchError(f'{plugin!r} must be a bench.{self._base.__name__} under @register("NAME").')
        if taken.get(plugin.name, plugin) is not plugin:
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


class DatasetRegistry(Registry[Dataset]):
    """Also knows the user's own data. That keeps its name even if a plug-in of that name comes later."""

    @property
    def names(self) -> list[str]:
        return sorted({*self.installed, *custom.names()})

    def find(self, wanted: str | type[Dataset]) -> list[type[Dataset]]:
        if isinstance(wanted, str) and wanted.lower() == "all":
            return [self.get(name) for name in self.names if ":" not in name]
        if isinstance(wanted, str) and wanted.lower() in custom.names():
            return [custom.load(wanted.lower())]
        return super().find(wanted)


METHODS: "Registry[Method]" = Registry("method")
DATASETS = DatasetRegistry("dataset")
PROTOCOLS: "Registry[Protocol]" = Registry("protocol")
