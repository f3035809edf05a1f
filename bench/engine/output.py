"""Where a run puts what it writes."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from bench.engine.curves import OUTPUTS, Curve
from bench.errors import BenchError, Unavailable


@dataclass(frozen=True)
class Output:
    folder: Path
    """Holds the records."""
    tensorboard: bool = False

    @classmethod
    def made(cls, folder: Path, tensorboard: bool) -> Self:
        """Fails before any work is done, if it is going to."""
        if tensorboard and find_spec("tensorboard") is None:
            raise Unavailable("--tensorboard needs its package. In the clone: pip install '.[tensorboard]'")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BenchError(
                f"Cannot make the folder {folder}: {error.strerror}. Choose another --out."
            ) from error
        if not os.access(folder, os.W_OK):
            raise BenchError(f"Cannot write to {folder}. Choose another --out.")
        return cls(folder, tensorboard)

    @property
    def plots(self) -> Path:
        return self.folder / "plots"

    def curve(self, stem: str) -> Curve:
        return Curve(OUTPUTS.place_for(self.folder.absolute() / "curves" / f"{stem}.csv"), self.tensorboard)
