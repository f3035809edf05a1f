"""Plug-ins in a user's Python file, which may import the files beside it."""

import sys
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from traceback import extract_tb
from types import ModuleType

from bench.cache import digest
from bench.codehash import own_files
from bench.errors import BenchError, ImportFailed
from bench.interfaces.plugin import Plugin

PREFIX = "bench_plugin_"
_helpers: set[str] = set()
"""Modules that a plug-in imported from its own folder."""


def execute(path: Path) -> ModuleType:
    """Runs the present text of the file and its helpers; an import could serve that from before an edit."""
    if not path.is_file():
        raise BenchError(f"There is no file {path}. Check the path.")
    path = path.resolve()
    module = module_from_spec(ModuleSpec(PREFIX + digest(str(path)), None))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    while _helpers:
        sys.modules.pop(_helpers.pop(), None)
    invalidate_caches()
    before = set(sys.modules)
    dont_write_bytecode = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # bytecode misses an edit within the second
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" at line {lines[-1]}" if lines else ""
        raise ImportFailed(f"{path} failed to import{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = dont_write_bytecode
        _helpers.update(name for name in sys.modules.keys() - before if _comes_from(path.parent, name))
    return module


def require_own_helpers(path: Path, plugin: type) -> None:
    """Python keeps one module for each name, so of two folders' `augment.py` one would serve both."""
    for name, file in own_files(plugin).items():
        if (beside := _beside(path.resolve().parent, name)) and not file.is_relative_to(beside):
            raise ImportFailed(f"{path} would import {file} in place of {beside}. Rename one of the two.")


def as_typed(plugin: type[Plugin]) -> str:
    """What stands for it in a command."""
    module = plugin.__module__
    return str(sys.modules[module].__file__) if module.startswith(PREFIX) else plugin.name


def as_shared(plugin: type[Plugin]) -> str:
    """The same without its folder."""
    return f"./{Path(as_typed(plugin)).name}" if plugin.__module__.startswith(PREFIX) else plugin.name


def _beside(folder: Path, module: str) -> Path | None:
    top = module.partition(".")[0]
    if top != "bench" and any((folder / top).glob("*.py")):
        return folder / top
    return folder / f"{top}.py" if top != "bench" and (folder / f"{top}.py").is_file() else None


def _comes_from(folder: Path, module: str) -> bool:
    beside, file = _beside(folder, module), getattr(sys.modules[module], "__file__", None)
    return beside is not None and (file is None or Path(file).is_relative_to(beside))
