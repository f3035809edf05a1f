"""A slide's thumbnail with a classifier's probabilities over it. The axes are in level-0 pixels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.results.figures import COLOURS, new_figure, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from bench.slides.reader import Box
    from bench.slides.survey import Survey

PANEL_INCHES, MOST_COLUMNS, MOST_PANELS = 4.2, 4, 20
OPACITY = 0.65


def heat_map(
    title: str,
    bounds: "Box",
    found: "Survey",
    corners: NDArray[np.int64],
    probabilities: NDArray[np.float64],
    classes: Sequence[str],
    synthetic: bool,
) -> "Figure":
    """The thumbnail, the likeliest class, and the probability of each class that fits on the page."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    columns, rows = ((corners - bounds[:2]) // found.span).T
    grid = np.full((rows.max() + 1, columns.max() + 1, 1 + len(classes)), np.nan)
    grid[rows, columns] = np.column_stack([probabilities.argmax(axis=1), probabilities])

    def extent(picture: NDArray[np.generic], step: int) -> tuple[int, int, int, int]:
        return bounds.x, bounds.x + picture.shape[1] * step, bounds.y + picture.shape[0] * step, bounds.y

    shown = np.sort(np.argsort(-probabilities.mean(axis=0))[: MOST_PANELS - 2])
    across = min(MOST_COLUMNS, 2 + len(shown))
    down, shape = -(-(2 + len(shown)) // across), np.clip(bounds.height / bounds.width, 0.4, 1.6)
    figure = new_figure(title, 1 + PANEL_INCHES * across, 1.2 + PANEL_INCHES * shape * down, synthetic)
    panels = list(figure.subplots(down, across, squeeze=False, sharex=True, sharey=True).flat)
    thumbnail, scale = found.thumbnail.pixels, found.thumbnail.scale
    grey = np.asarray(Image.fromarray(thumbnail).convert("L"))
    panels[0].imshow(thumbnail, extent=extent(thumbnail, scale))
    panels[0].set_title("Slide")

    palette = [COLOURS[number % len(COLOURS)] for number in range(len(classes))]
    layers = [("Likeliest class", 0, ListedColormap(palette), -0.5, len(classes) - 0.5)]
    layers += [(f"Probability of {classes[number]}", 1 + number, "viridis", 0, 1) for number in shown]  # type: ignore[misc]
    for axes, (name, layer, colours, low, high) in zip(panels[1:], layers, strict=False):
        axes.imshow(grey, "gray", vmin=0, vmax=255, extent=extent(grey, scale))
        place = extent(grid, found.span)
        drawn = axes.imshow(grid[..., layer], colours, vmin=low, vmax=high, alpha=OPACITY, extent=place)
        drawn.set_interpolation("nearest")
        axes.set_title(plain(name))
    for axes in panels[1 + len(layers) :]:
        axes.remove()
    panels[0].set(xlim=(bounds.x, bounds.x + bounds.width), ylim=(bounds.y + bounds.height, bounds.y))
    figure.colorbar(drawn, ax=panels[: 1 + len(layers)], shrink=0.6, aspect=30, pad=0.01, label="Probability")
    patches = [Patch(facecolor=colour, alpha=OPACITY) for colour in palette]
    figure.legend(patches, list(map(plain, classes)), loc="outside lower center", ncols=8, frameon=False)
    return figure
