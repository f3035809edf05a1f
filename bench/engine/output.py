"""Where a run puts what it writes, and a pretraining's losses as a CSV file and for TensorBoard."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any, Self

from bench.errors import BenchError, Unavailable
from bench.outputs import Outputs
from bench.progress import note

Log = Sequence[Mapping[str, Any]]
CURVE = re.compile(rb"step,stage,learning_rate,loss(,loss_[^,\n]+|,feature_spread)*\n[-+.,\w\n]*")
CURVES = Outputs("run", recognises=lambda path: bool(CURVE.fullmatch(path.read_bytes())))


@dataclass(frozen=True)
class Output:
    folder: Path
    """Holds the records."""
    tensorboard: bool = False
    _shown: dict[Path, int] = field(default_factory=dict, compare=False)
    """For each curve, the entries that are among TensorBoard's events already."""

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

    def write_curve(self, stem: str, log: Log) -> None:
        """Takes the whole log each time. TensorBoard's events go into a folder named as the file is."""
        if not log:
            return
        rows = [{"step": entry["step"], "stage": entry["stage"]} | _scalars(entry) for entry in log]
        columns = list(dict.fromkeys(name for row in rows for name in row))
        table = csv.DictWriter(text := StringIO(), columns, lineterminator="\n")
        table.writeheader()
        table.writerows(rows)
        file = CURVES.place_for(self.folder.absolute() / "curves" / f"{stem}.csv")
        try:
            CURVES.write(file, text.getvalue())
            if self.tensorboard:
                self._show(file.with_suffix(""), log)
        except (OSError, BenchError) as error:  # as while a spreadsheet holds the file open
            note(f"The curve {file} is not up to date: {error}")

    def _show(self, folder: Path, log: Log) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if folder not in self._shown:  # or a rerun would draw each point twice
            for events in folder.glob("events.out.tfevents.*"):
                events.unlink()
        with SummaryWriter(str(folder)) as writer:
            for entry in log[self._shown.get(folder, 0) :]:
                for name, value in _scalars(entry).items():
                    writer.add_scalar(name, value, entry["step"])
        self._shown[folder] = len(log)


def _scalars(entry: Mapping[str, Any]) -> dict[str, float]:
    losses = {f"loss_{name}": value for name, value in entry["losses"].items()}
    spread = {"feature_spread": entry["spread"]} if "spread" in entry else {}
    return {"learning_rate": entry["rate"], "loss": sum(losses.values())} | losses | spread
