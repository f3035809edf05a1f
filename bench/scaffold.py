"""Writing an adapter to start from."""

import os
import re
from pathlib import Path
from string import Template

from bench.errors import BenchError
from bench.registry import METHODS


def new_method(name: str, folder: str | os.PathLike[str] = ".") -> Path:
    """Writes NAME.py, with dashes as underscores. It never replaces a file."""
    name = name.lower().removesuffix(".py")
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name) or name == "all":
        raise BenchError(f"'{name}' cannot be a name: use up to 40 letters, digits, - and _, a letter first.")
    if name in METHODS.installed:
        raise BenchError(f"There is a method named '{name}' already. Choose another name.")
    path = Path(folder) / f"{name.replace('-', '_')}.py"
    title = re.sub(r"[-_]", "", name.title()) + "Method"
    text = Template(Path(__file__).with_name("method.template").read_text())
    try:
        with path.open("x") as file:
            file.write(text.substitute(name=name, file=path.name, title=title))
    except FileExistsError:
        raise BenchError(f"{path} exists. Choose another name, or move that file.") from None
    return path
