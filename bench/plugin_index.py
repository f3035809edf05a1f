"""What the built-in files register, read from their syntax trees, since importing them would load torch."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from bench.interfaces.plugin import Plugin


class Entry(NamedTuple):
    module: str
    class_name: str
    summary: str
    attributes: Mapping[str, object]
    """What the class and its built-in bases assign or define. A value that is no literal is `...`."""

    @classmethod
    def of(cls, plugin: type[Plugin]) -> "Entry":
        attributes = {key: value for base in reversed(plugin.__mro__) for key, value in vars(base).items()}
        return cls(plugin.__module__, plugin.__name__, plugin.summary(), attributes)

    def describes(self, plugin: type[Plugin]) -> bool:
        return (self.module, self.class_name) == (plugin.__module__, plugin.__name__)


class Index(NamedTuple):
    entries: dict[str, Entry]
    unreadable: list[str]
    """Modules that have to be imported: they do not parse, compute a name, or use one that is taken."""


def read_index(modules: Sequence[str]) -> Index:
    index, trees = Index({}, []), {}
    for module in modules:
        try:
            trees[module] = ast.parse(Path(getattr(find_spec(module), "origin", None) or "").read_bytes())
        except (OSError, SyntaxError, ValueError):
            index.unreadable.append(module)
    for module, tree in trees.items():
        found = {name: node for name, node in _registered(tree) if name not in index.entries}
        if len(found) != sum(map(_calls_register, ast.walk(tree))):
            index.unreadable.append(module)
            continue
        for name, node in found.items():
            summary = (ast.get_docstring(node) or "").strip().partition("\n")[0]
            index.entries[name] = Entry(module, node.name, summary, _attributes(trees, module, node.name))
    return index


def _calls_register(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="register") | ast.Attribute(value=ast.Name(), attr="register")):
            return True
    return False


def _registered(tree: ast.Module) -> Iterator[tuple[str, ast.ClassDef]]:
    for node in tree.body:
        match node:
            case ast.ClassDef(decorator_list=[ast.Call(args=[ast.Constant(value=str(name))]) as call]):
                if _calls_register(call):
                    yield name, node


def _attributes(trees: Mapping[str, ast.Module], module: str, class_name: str) -> dict[str, object]:
    found: dict[str, object] = {}
    for node in trees[module].body if module in trees else ():
        if isinstance(node, ast.ImportFrom) and class_name in (alias.name for alias in node.names):
            home = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            return _attributes(trees, home, class_name)
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            for base in reversed(node.bases):
                found |= _attributes(trees, module, ast.unparse(base))
            for line in node.body:
                match line:
                    case ast.Assign([ast.Name(key)], value) | ast.AnnAssign(ast.Name(key), _, value) if value:
                        found[key] = _literal(value)
                    case ast.FunctionDef(key):
                        found[key] = ...
    return found


def _literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ...
