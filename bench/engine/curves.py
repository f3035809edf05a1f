"""A pretraining's losses, as a CSV file and for TensorBoard."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bench.errors import BenchError
from bench.outputs import Outputs
from bench.progress import note

Log = Sequence[Mapping[str, Any]]


def _is_curve(path: Path) -> bool:
    return (
        re.fullmatch(
            rb"step,stage,learning_rate,loss(,loss_[^,\n]+|,feature_spread)*\n[-+.,\w\n]*", path.read_bytes()
        )
        is not None
    )


OUTPUTS = Outputs("run", recognises=_is_curve)


@dataclass
class Curve:
    file: Path
    tensorboard: bool = False
    """The events go into a folder named as the file is."""
    shown: int = 0
    """The entries that are among the events already."""

    def write(self, log: Log) -> None:
        """Takes the whole log each time."""
        if not log:
            return
        rows = [{"step": entry["step"], "stage": entry["stage"]} | _figures(entry) for entry in log]
        try:
            OUTPUTS.write(self.file, pd.DataFrame(rows).to_csv(index=False, lineterminator="\n"))
            if self.tensorboard:
                self._show(log)
        except (OSError, BenchError) as error:  # as while a spreadsheet holds the file open
            note(f"The curve {self.file} is not up to date: {error}")

    def _show(self, log: Log) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = self.file.with_suffix("")
        if not self.shown:  # or a rerun would draw each point twice
            for events in folder.glob("events.out.tfevents.*"):
                events.unlink()
        with SummaryWriter(str(folder)) as writer:
            for entry in log[self.shown :]:
                for name, value in _figures(entry).items():
                    writer.add_scalar(name, value, entry["step"])
        self.shown = len(log)


def _figures(entry: Mapping[str, Any]) -> dict[str, float]:
    losses = {f"loss_{name}": value for name, value in entry["losses"].items()}
    spread = {"feature_spread": entry["spread"]} if "spread" in entry else {}
    return {"learning_rate": entry["rate"], "loss": sum(losses.values())} | losses | spread
