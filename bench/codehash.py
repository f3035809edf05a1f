"""A hash of the code behind a class or function, so that edited code never reuses a cached result."""

import ast
import re
import sys
import sysconfig
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

import bench
from bench.cache import digest
from bench.side_files import NATIVE_SUFFIXES, fingerprint, modified, read_on_import

# They plan, print, store, check and look up; no number depends on them, or on the modules below them.
INERT = (
    "bench.cache",
    "bench.codehash",
    "bench.contract",
    "bench.engine",
    "bench.errors",
    "bench.limits",
    "bench.plugin_files",
    "bench.progress",
    "bench.registry",
    "bench.side_files",
    "bench.storage",
    "bench.tiles.catalogue",
)
ERRORS = ("bench.BenchError", "bench.errors.BenchError", "bench.errors.Unavailable", "bench.errors.unknown")
EFFECTS = (ast.Call, ast.NamedExpr, ast.Starred, ast.comprehension, ast.Yield, ast.YieldFrom, ast.Await)
LIBRARIES = {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib")}

_distributions = cache(metadata.packages_distributions)
_pinned: WeakKeyDictionary[object, "Code"] = WeakKeyDictionary()
_read: dict[str, tuple[ModuleSpec | None, str, frozenset[str], frozenset[str]]] = {}


@dataclass(frozen=True)
class Code:
    parts: frozenset[str | None]
    modules: tuple[ModuleType, ...]
    """Those of the plug-in itself: not bench's, and no library's."""

    @classmethod
    def of(cls, thing: object) -> "Code":
        parts = _parts(thing)
        own = (name for name in parts.keys() & _read.keys() if name.partition(".")[0] != "bench")
        return cls(frozenset(parts.values()), tuple(sys.modules[name] for name in own if name in sys.modules))

    @cached_property
    def files(self) -> frozenset[str]:
        """Hashes of what those modules read on import. Asked for at first use, when the import has ended."""
        found: set[str] = set()
        for module in self.modules:
            for path, then in read_on_import.get(module, {}).items():
                is_as_read = modified(path) == then
                found.add(f"{path.name} {fingerprint(path)}" if is_as_read else uuid.uuid4().hex)
            beside = Path(module.__file__ or "").parent
            for name in _read[module.__name__][3] if module.__name__ in _read else ():
                places = [Path(name), beside / name, *(folder / name for folder in beside.glob("*/"))]
                found |= {f"{path.name} {fingerprint(path)}" for path in places if modified(path)}
        return frozenset(found)


def code_digest(*things: object) -> str:
    """Covers the modules that define `things` and all they import.

    It leaves out comments, docstrings, layout, `TYPE_CHECKING` blocks and the wording of errors and notes.
    It also covers the files that a plug-in's modules read on import. An installed library counts by its
    version. Code without a file, as in a notebook, gets a new hash every time.
    """
    parts = {part for code in map(_code, things) for part in code.parts | code.files}
    hashes = sorted(uuid.uuid4().hex if part is None else part for part in parts)
    return digest([hashes, [getattr(thing, "__qualname__", "") for thing in things]])


def pin(thing: object) -> None:
    """Fixes its hash now, while its files and their module names still stand for the code that will run."""
    _pinned[thing] = Code.of(thing)


def own_packages(plugin: type) -> set[str]:
    return {module.__name__.partition(".")[0] for module in _code(plugin).modules}


def _code(thing: object) -> Code:
    if thing not in _pinned and thing.__module__.startswith("bench."):
        pin(thing)
    return _pinned.get(thing) or Code.of(thing)


def own_files(plugin: type) -> dict[str, Path]:
    """By module, the files that its hash covers."""
    return {
        module: file for module in _parts(plugin) if not _is_installed(module) and (file := _file(module))
    }


def _parts(thing: object) -> dict[str, str | None]:
    """By module, its hash or its library's version. `None` if it has no file."""
    defining = {base.__module__ for base in getattr(thing, "__mro__", [thing])}
    own = {"bench", thing.__module__.partition(".")[0]}
    waiting, seen = set(defining), {"bench"}
    parts: dict[str, str | None] = {}
    while waiting - seen:
        module = min(waiting - seen)
        seen.add(module)
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names and package not in own:
            continue
        if module != thing.__module__ and _is_inert(module):
            continue
        if package not in own and (version := _version(package)):
            parts[package] = version
        elif (file := _file(module)) is not None:
            parts[module], imports = _parse(module, file)
            waiting |= imports
        elif module in defining:
            parts[module] = None
    return parts


def _is_inert(module: str) -> bool:
    return any(f"{module}.".startswith(f"{inert}.") for inert in INERT)


def _file(module: str) -> Path | None:
    origin = getattr(sys.modules.get(module), "__file__", None)
    if origin is None:
        parent = _file(module.rpartition(".")[0]) if "." in module else None
        if parent and parent.name != "__init__.py":  # it names a member, and looking would import the module
            return None
        with suppress(ImportError, ValueError, AttributeError):  # it may name a function, not a module
            origin = getattr(find_spec(module), "origin", None)
    return Path(origin) if origin and origin.endswith(".py") and Path(origin).is_file() else None


def _is_installed(module: str) -> bool:
    return _version(module.partition(".")[0]) is not None


def _version(package: str) -> str | None:
    """`None` unless an installer put it where it is. An editable install leaves the files as the user's."""
    if (file := _file(package)) is None:
        return None
    folder = file.parents[1] if file.name == "__init__.py" else file.parent
    versions = _versions_in(folder).get(package, [])
    if versions or folder in LIBRARIES or folder.name in ("site-packages", "dist-packages"):
        return " ".join([package, *sorted(versions or _unlisted_versions(package))])
    return None


@cache
def _versions_in(folder: Path) -> dict[str, list[str]]:
    """By package, those of the distributions that list files of it in this folder."""
    found = defaultdict(list)
    for distribution in metadata.distributions(path=[str(folder)]):
        files = sorted(
            line for line in (distribution.read_text("RECORD") or "").splitlines() if ".py," in line
        )
        origin, version = distribution.read_text("direct_url.json") or "", distribution.version
        if '"dir_info"' in origin or '"vcs_info"' in origin:  # no release, so one version has many texts
            version += f"+{digest(files)}"
        for package in {re.split(r"[/.]", line, maxsplit=1)[0] for line in files}:
            found[package].append(version)
    return found


def _unlisted_versions(package: str) -> list[str]:
    """A system's package manager may keep no list of files."""
    return [metadata.version(name) for name in set(_distributions().get(package, ()))]


def _parse(module: str, file: Path) -> tuple[str, frozenset[str]]:
    """Read once per import: what counts is the code that runs, not a later edit of its file."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    may_still_change = module not in sys.modules and not module.startswith("bench.")
    if module not in _read or _read[module][0] is not spec or may_still_change:
        tree = ast.parse(file.read_bytes())
        _strip(tree)
        nodes = list(ast.walk(tree))
        package = module if file.name == "__init__.py" else module.rpartition(".")[0]
        texts = (node.value for node in nodes if isinstance(node, ast.Constant))
        named = frozenset(text for text in texts if isinstance(text, str) and text.endswith(NATIVE_SUFFIXES))
        _read[module] = (spec, digest(ast.unparse(tree)), frozenset(_imports(nodes, package)), named)
    return _read[module][1:3]


def _strip(tree: ast.Module) -> None:
    """Removes what cannot move a number."""
    nodes = list(ast.walk(tree))
    origins = _origins(nodes)
    handlers = [node for node in nodes if isinstance(node, ast.ExceptHandler)]
    branches_on_errors = any(map(_inspects_its_error, handlers))
    messages = ("bench.progress.note",) if branches_on_errors else ("bench.progress.note", *ERRORS)

    def origin(node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{origin(node.value)}.{node.attr}"
        return origins.get(node.id, "") if isinstance(node, ast.Name) else ""

    def running(lines: list[ast.stmt]) -> Iterator[ast.stmt]:
        for line in lines:
            if isinstance(line, ast.If) and origin(line.test) == "typing.TYPE_CHECKING":
                yield from running(line.orelse)
            elif not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)):
                yield line

    for node in nodes:
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = list(running(body)) or [ast.Pass()]
        if isinstance(orelse := getattr(node, "orelse", None), list):
            orelse[:] = running(orelse)
        if isinstance(node, ast.Call) and origin(node.func) in messages:
            node.args = [effect for argument in node.args for effect in _effects(argument)]
        elif isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call) and not branches_on_errors:
            node.exc.args = [_unworded(argument) for argument in node.exc.args]
        elif isinstance(node, ast.Assert) and node.msg and not branches_on_errors:
            node.msg = _unworded(node.msg)
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            _unword_variables(node)


def _unword_variables(function: ast.FunctionDef) -> None:
    """Text in a local variable that only a message read, as in `hint = "Use less."`."""
    nodes = list(ast.walk(function))
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    if read & {"eval", "exec", "locals", "vars"}:
        return
    if any(isinstance(node, ast.ClassDef | ast.Global | ast.Nonlocal) for node in nodes):
        return
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) if name not in read:
                node.value = _unworded(node.value)


def _origins(nodes: Iterable[ast.AST]) -> dict[str, str]:
    """The full name behind each name that the module only ever binds by one import."""
    found = defaultdict(set)
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                found[name].add(alias.name if alias.asname else name)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                found[alias.asname or alias.name].add(f"{'.' * node.level}{node.module}.{alias.name}")
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found[node.id].add("")
        elif isinstance(node, ast.arg):
            found[node.arg].add("")
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name].add("")
    return {name: full.pop() for name, full in found.items() if len(full) == 1}


def _inspects_its_error(handler: ast.ExceptHandler) -> bool:
    """As in `if "memory" in str(error)`, where the wording decides what runs next."""
    tests: list[ast.AST] = [node.test for node in ast.walk(handler) if isinstance(node, ast.If | ast.IfExp)]
    tests += [node for node in ast.walk(handler) if isinstance(node, ast.Compare | ast.Match)]
    names = (node for test in tests for node in ast.walk(test) if isinstance(node, ast.Name))
    return any(name.id == handler.name for name in names)


def _unworded(argument: ast.expr) -> ast.expr:
    """An exception may also carry a value to its handler, so only text of several words is a message."""
    return ast.Tuple(list(_effects(argument)), ast.Load()) if _is_sentence(argument) else argument


def _is_sentence(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value=str(text)):
            return " " in text
        case ast.JoinedStr(values=pieces):
            return any(map(_is_sentence, pieces))
        case ast.BinOp(left=first, right=second) | ast.IfExp(body=first, orelse=second):
            return _is_sentence(first) or _is_sentence(second)
    return False


def _effects(node: ast.expr) -> Iterator[ast.expr]:
    """What is left of a message: a call in it may draw a random number or advance an iterator."""
    match node:
        case ast.JoinedStr() | ast.FormattedValue() | ast.BinOp() | ast.Call(func=ast.Name(id="len")):
            for child in ast.iter_child_nodes(node):
                if isinstance(child, ast.expr):
                    yield from _effects(child)
        case _ if any(isinstance(inner, EFFECTS) for inner in ast.walk(node)):
            yield node


def _imports(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module="bench", names=names, level=0):
                yield from (_home(alias.name) for alias in names)
            case ast.Attribute(value=ast.Name(id="bench"), attr=name):
                yield _home(name)
            case ast.ImportFrom(module=module, names=names, level=level) if package or not level:
                parent = resolve_name("." * level + (module or ""), package)
                yield parent
                if parent.partition(".")[0] not in sys.stdlib_module_names:
                    yield from (f"{parent}.{alias.name}" for alias in names)


def _home(name: str) -> str:
    """The module behind `bench.NAME`."""
    return bench._HOMES.get(name, f"bench.{name}")
