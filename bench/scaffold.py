"""Writing an adapter to start from."""

import os
import re
from pathlib import Path
from string import Template

from bench.errors import BenchError
from bench.outputs import Outputs
from bench.registry import METHODS
from bench.storage import write_text


def new_method(name: str, folder: str | os.PathLike[str] = ".", *, overwrite: bool = False) -> Path:
    """Writes NAME.py, with dashes as underscores."""
    name = name.lower().removesuffix(".py")
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name) or name == "all":
        raise BenchError(f"'{name}' cannot be a name: use up to 40 letters, digits, - and _, a letter first.")
    if name in METHODS.names:
        raise BenchError(f"There is a method named '{name}' already. Choose another name.")
    path = Path(folder) / f"{name.replace('-', '_')}.py"
    title = re.sub(r"[-_]", "", name.title()) + "Method"
    template = Template(Path(__file__).with_name("method.template").read_text())
    text = template.substitute(name=name, file=path.name, title=title)
    # The file is there to be edited, so it gets no receipt.
    Outputs("new", name, overwrite, lambda old: old.read_bytes() == text.encode()).claim([path])
    write_text(path, text)
    return path
