"""A slide's thumbnail with a classifier's answers over it. The axes are in level-0 pixels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.results.figures import COLOURS, new_figure, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from bench.deployment.inputs import Cut

PANEL_INCHES, MOST_COLUMNS, MOST_PANELS = 4.2, 4, 20
OPACITY = 0.65


class Layer(NamedTuple):
    name: str
    values: NDArray[Any]
    """One for each tile."""
    colours: Any
    low: float
    high: float


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def heat_map(
    title: str, cut: "Cut", probabilities: NDArray[np.float64], classes: Sequence[str], synthetic: bool
) -> "Figure":
    """The thumbnail, what was left out, the likeliest class, and the probabilities that fit on the page."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    palette = list(map(colour_of, range(len(classes))))
    likeliest = probabilities.argmax(axis=1)
    layers = [Layer("Likeliest class", likeliest, ListedColormap(palette), -0.5, len(classes) - 0.5)]
    for number in np.sort(np.argsort(-probabilities.mean(axis=0))[: MOST_PANELS - 3]):
        layers.append(Layer(f"Probability of {classes[number]}", probabilities[:, number], "viridis", 0, 1))
    figure = _panels(title, cut, layers, "Probability", synthetic)
    patches = [Patch(facecolor=colour, alpha=OPACITY) for colour in palette]
    figure.legend(patches, list(map(plain, classes)), loc="outside lower center", ncols=8, frameon=False)
    return figure


def attention_map(title: str, cut: "Cut", weights: NDArray[np.float64], synthetic: bool) -> "Figure":
    relative = weights * len(weights)
    layer = Layer("Attention", relative, "viridis", 0, max(2, relative.max()))  # an even one stays calm
    return _panels(title, cut, [layer], "Times an even weight", synthetic)


def _panels(title: str, cut: "Cut", layers: Sequence[Layer], scale_label: str, synthetic: bool) -> "Figure":
    from matplotlib.patches import Patch

    from bench.slides.overview import left_out_picture

    bounds, found = cut.survey.bounds, cut.survey
    columns, rows = ((cut.corners - bounds[:2]) // found.span).T

    def extent(picture: NDArray[np.generic], step: int) -> tuple[int, int, int, int]:
        return bounds.x, bounds.x + picture.shape[1] * step, bounds.y + picture.shape[0] * step, bounds.y

    count = 2 + len(layers)
    down = -(-count // MOST_COLUMNS)
    across, shape = -(-count // down), np.clip(bounds.height / bounds.width, 0.4, 1.6)
    figure = new_figure(title, 1 + PANEL_INCHES * across, 1.2 + PANEL_INCHES * shape * down, synthetic)
    panels = list(figure.subplots(down, across, squeeze=False, sharex=True, sharey=True).flat)
    thumbnail, scale = found.thumbnail.pixels, found.thumbnail.scale
    grey = np.asarray(Image.fromarray(thumbnail).convert("L"))
    panels[0].imshow(thumbnail, extent=extent(thumbnail, scale))
    panels[0].set_title("Slide")
    picture, legend = left_out_picture(found, cut.left_out)
    panels[1].imshow(picture, extent=extent(thumbnail, scale))
    panels[1].set_title("Left out")
    if legend:
        patches = [Patch(facecolor=colour) for colour in legend.values()]
        panels[1].legend(patches, list(legend), loc="lower left", fontsize="x-small")
    for axes, layer in zip(panels[2:], layers, strict=False):
        grid = np.full((rows.max() + 1, columns.max() + 1), np.nan)
        grid[rows, columns] = layer.values
        axes.imshow(grey, "gray", vmin=0, vmax=255, extent=extent(grey, scale))
        place = extent(grid, found.span)
        drawn = axes.imshow(grid, layer.colours, vmin=layer.low, vmax=layer.high, alpha=OPACITY, extent=place)
        drawn.set_interpolation("nearest")
        axes.set_title(plain(layer.name))
    for axes in panels[count:]:
        axes.remove()
    panels[0].set(xlim=(bounds.x, bounds.x + bounds.width), ylim=(bounds.y + bounds.height, bounds.y))
    figure.colorbar(drawn, ax=panels[:count], shrink=0.6, aspect=30, pad=0.01, label=scale_label)
    return figure
