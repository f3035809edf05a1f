"""A confusion matrix, and a sheet of wrong tiles."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bench.interfaces.dataset import Sample
from bench.results.figures import new_figure, plain
from bench.results.record import Record
from bench.tiles.images import load, square

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_NAMED, MOST_WRITTEN = 60, 20
"""Of classes, on the axes and in the cells."""
COLUMNS, SIDE, NAME = 8, 160, 24


def confusion_plot(title: str, counts: NDArray[np.int64], classes: Sequence[str], record: Record) -> "Figure":
    side = min(12, 4.5 + 0.45 * len(classes))
    figure = new_figure(title, side + 1, side, record.synthetic)
    axes, fractions = figure.add_subplot(), counts / counts.sum(axis=1, keepdims=True).clip(1)
    drawn = axes.imshow(100 * fractions, "Blues", vmin=0, vmax=100)
    if len(classes) <= MOST_NAMED:
        names = list(map(plain, classes))
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
    if len(classes) <= MOST_WRITTEN:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if fractions[row, column] > 0.55 else "black"
            text = f"{fractions[row, column]:.0%}\n{count:,}" if count else ""
            axes.text(column, row, text, color=colour, ha="center", va="center", fontsize=9)
    axes.set(xlabel="Predicted", ylabel="Label")
    label = f"Percent of the label's {record.unit}s, in all repeats"
    if record.predictions and record.predictions.hospital is not None:
        label += ", not reweighted"
    figure.colorbar(drawn, shrink=0.7, label=label)
    return figure


def mistakes_sheet(
    title: str, mistakes: Sequence[tuple[Sample, str, str, float]], synthetic: bool
) -> "Figure":
    """Each is a tile with its label, its prediction and that one's probability."""
    lines = -(-len(mistakes) // COLUMNS)
    figure = new_figure(f"The surest mistakes of {title}", 1.5 * COLUMNS, 0.7 + 1.95 * lines, synthetic)
    for place, (sample, label, predicted, probability) in enumerate(mistakes, start=1):
        axes = figure.add_subplot(lines, COLUMNS, place, xticks=[], yticks=[])
        axes.imshow(square(load(sample), SIDE))
        axes.set_title(
            plain(f"{label[:NAME]}\ntaken for {predicted[: NAME // 2]} {probability:.0%}"), fontsize=8
        )
        name = sample.origin if len(sample.origin) <= NAME else f"…{sample.origin[1 - NAME :]}"
        axes.set_xlabel(plain(name), fontsize=6)
    return figure
