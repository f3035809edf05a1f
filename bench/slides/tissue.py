"""Telling H&E tissue from glass, ink and borders, by colour at low magnification.

Both stains absorb green most, so stain is measured as how far green lies below the mean of red and blue.
Grey of any brightness has none, and the slide's own glass is made grey first.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.measure import block_reduce
from skimage.morphology import isotropic_closing, isotropic_dilation, isotropic_opening

SATURATED = 16
"""More stain counts as this much, so that dark tissue cannot push pale tissue over to the glass."""
LOWEST_THRESHOLD, HIGHEST_THRESHOLD = 4.0, 10.0
LEAST_CONTRAST = 4
NEAR, SMOOTH_BELOW = np.ones((3, 3), bool), 12
VIVID = 73
"""Tissue with this much stain has a grain. Pen has none."""
DARKEST_GLASS, STRONGEST_TINT, LEAST_GLASS = 185, 30, 0.01
WIDEST_WALL, SHORTEST_WALL, WIDEST_FAT_CELL = 25, 30, 150
"""In micrometres."""
FAINTEST_WALL = 8
Glass = tuple[float, float, float]
WHITE: Glass = (255, 255, 255)


class Colours(NamedTuple):
    stain: NDArray[np.float32]
    ink: NDArray[np.bool_]
    """Pen marks and dark borders."""

    def tissue(self, threshold: float) -> NDArray[np.bool_]:
        return (self.stain >= threshold) & ~self.ink


def colours(pixels: NDArray[np.uint8], glass: Glass = WHITE) -> Colours:
    """Of (H, W, 3) pixels, each several micrometres wide."""
    red, green, blue = np.moveaxis(pixels * (max(glass) / np.array(glass, np.float32)), -1, 0)
    redness, blueness = red - green, blue - green
    stain = (redness + blueness) / 2
    bluer_than_haematoxylin = redness < 0.08 * blueness
    pen = ((redness > 80) & (blueness < 0.12 * redness)) | (stain > VIVID)  # red, pink, purple
    if pen.any():
        pen &= _is_smooth(red, green)
    ink = (
        ((green < 150) & (stain < np.minimum(0.08 * (255 - green), 8 + green / 4)))  # black, grey
        | (stain < -15)  # green, yellow
        | (bluer_than_haematoxylin & (blue - red > 25))
        | pen
    )
    return Colours(np.where(bluer_than_haematoxylin, np.minimum(stain, 0), stain), ink)


def _is_smooth(red: NDArray[np.float32], green: NDArray[np.float32]) -> NDArray[np.bool_]:
    return _local_range(red) + _local_range(green) < SMOOTH_BELOW


def _local_range(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Within 3 x 3 pixels. It runs for each tile, and scipy's filters take several times as long."""
    padded, extremes = np.pad(values, 1, mode="edge"), []
    for pick in (np.maximum, np.minimum):
        rows = pick(pick(padded[:-2], padded[1:-1]), padded[2:])
        extremes.append(pick(pick(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]))
    return np.asarray(extremes[0] - extremes[1])


def glass_colour(thumbnail: NDArray[np.uint8]) -> Glass:
    """That of the brightest smooth area, other than pure white. `WHITE` if no glass shows."""
    red, green, blue = np.moveaxis(thumbnail.astype(np.float32), -1, 0)
    is_scanned = thumbnail.min(axis=-1) < 255
    is_pale = (green >= DARKEST_GLASS) & (np.abs((red + blue) / 2 - green) <= STRONGEST_TINT)
    pale = thumbnail[is_scanned & is_pale & _is_smooth(red, green)]
    if len(pale) <= (least := int(LEAST_GLASS * is_scanned.sum())):
        return WHITE
    brightest = pale[pale[:, 1] >= int(np.sort(pale[:, 1])[-1 - least]) - 4]
    r, g, b = np.median(brightest, axis=0).tolist()
    return r, g, b


def fat(thumbnail: NDArray[np.uint8], found: Colours, glass: Glass, mpp: float) -> NDArray[np.bool_]:
    """The empty cells within a mesh of thin stained walls. `mpp` is that of the thumbnail."""
    green, across = thumbnail[..., 1], 2 * max(1, round(WIDEST_WALL / mpp / 2)) + 1
    behind = ndimage.grey_closing(green, (across, across))
    is_on_glass = behind >= max(DARKEST_GLASS, min(glass[1], 240) - 2 * FAINTEST_WALL)
    walls = is_on_glass & (behind - green >= FAINTEST_WALL) & (found.stain >= 2)
    # The frayed edge of dense tissue or of ink is no wall, and neither is dust.
    is_dark = (found.stain >= HIGHEST_THRESHOLD) | found.ink
    is_dense = ndimage.uniform_filter(is_dark.astype(np.float32), 3 * across) > 0.5
    walls &= ~found.ink & ~ndimage.maximum_filter(is_dense, across)
    pieces, _ = ndimage.label(walls, NEAR)
    lengths = [math.hypot(*(side.stop - side.start for side in box)) for box in ndimage.find_objects(pieces)]
    walls = (np.array([0, *lengths]) * mpp >= SHORTEST_WALL)[pieces]
    if not walls.any():
        return np.zeros(green.shape, bool)
    step = max(1, round(WIDEST_FAT_CELL / 15 / mpp))  # a coarser grid is enough from here on
    margin = int(radius := WIDEST_FAT_CELL / 2 / mpp / step) + 1
    walls, is_dense = (np.pad(block_reduce(mask, step, np.max), margin) for mask in (walls, is_dense))
    mesh = isotropic_opening(isotropic_closing(walls, radius), radius / 2)  # a lone strand is no mesh
    if mesh.any():  # with the cells that border on dense tissue
        mesh |= isotropic_closing(mesh | is_dense, radius) & isotropic_dilation(mesh, radius) & ~is_dense
    mesh = mesh[margin:-margin, margin:-margin]
    return np.asarray(mesh.repeat(step, axis=0).repeat(step, axis=1)[: green.shape[0], : green.shape[1]])


def stain_threshold(thumbnail: NDArray[np.uint8], glass: Glass) -> float:
    """Otsu's, without ink and without pure white, which is padding or was not scanned."""
    found = colours(thumbnail, glass)
    values = found.stain[~found.ink & (thumbnail.min(axis=-1) < 255)].clip(0, SATURATED)
    if not len(values) or values.min() == values.max():
        return HIGHEST_THRESHOLD
    stained = values > threshold_otsu(values)
    low, high = float(values[~stained].mean()), float(values[stained].mean())
    if high - low < LEAST_CONTRAST:  # Otsu finds two classes even in blank glass
        return HIGHEST_THRESHOLD
    # Where the classes lie apart, any value between them is an optimum; the middle one is the safest.
    return min(max((low + high) / 2, LOWEST_THRESHOLD), HIGHEST_THRESHOLD)
