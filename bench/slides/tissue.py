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
from skimage.morphology import isotropic_closing, isotropic_dilation, isotropic_erosion, isotropic_opening

SATURATED = 16
"""More stain counts as this much, so that dark tissue cannot push pale tissue over to the glass."""
LOWEST_THRESHOLD, HIGHEST_THRESHOLD = 4.0, 10.0
LEAST_CONTRAST = 4
NEAR, SMOOTH_BELOW = np.ones((3, 3), bool), 12
VIVID, DARK, ONE_DYE_BELOW = 73, 55, 0.011
"""Tissue with this much stain, or this little green, has a grain and two stains. Pen has neither."""
DARKEST_GLASS, STRONGEST_TINT, LEAST_GLASS = 165, 45, 0.01
WIDEST_WALL, SHORTEST_WALL, WIDEST_FAT_CELL = 25, 30, 150
"""In micrometres."""
FAINTEST_WALL, LEAST_WALL = 8, 0.06
"""In pixel values, and as a fraction of the area around a point."""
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
    pen = ((redness > 50) & (blueness < 0.12 * redness)) | (stain > VIVID) | (green < DARK)  # red to purple
    if pen.any():
        pen &= _is_smooth(red, green) | _is_one_dye(red, green, blue)
    ink = (
        ((green < 150) & (stain < np.minimum(0.08 * (255 - green), 8 + green / 4)))  # black, grey
        | (stain < -15)  # green, yellow
        | (bluer_than_haematoxylin & (blue - red > 25))
        | pen
    )
    return Colours(np.where(bluer_than_haematoxylin, np.minimum(stain, 0), stain), ink)


def _is_smooth(red: NDArray[np.float32], green: NDArray[np.float32]) -> NDArray[np.bool_]:
    return _local_range(red) + _local_range(green) < SMOOTH_BELOW


def _is_one_dye(*channels: NDArray[np.float32]) -> NDArray[np.bool_]:
    """However thickly a dye lies, each channel has the same fraction of its optical density."""
    red, green, blue = (np.log(250 / np.maximum(channel, 1)) for channel in channels)
    total = np.maximum(red + green + blue, 0.1)
    return _local_range(red / total) + _local_range(blue / total) < ONE_DYE_BELOW


def _local_range(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Within 3 x 3 pixels. It runs for each tile, and scipy's filters take several times as long."""
    padded, extremes = values, []
    for axis, length in enumerate(values.shape):
        padded = padded.take(np.arange(-1, length + 1), axis, mode="clip")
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


class Fat(NamedTuple):
    """Masks on the thumbnail."""

    cells: NDArray[np.bool_]
    walls: NDArray[np.bool_]
    mpp: float

    def within(self, box: tuple[float, float, float, float], side: int) -> NDArray[np.bool_]:
        """(side, side). A box of half the widest cell's width that no wall crosses is a gap of glass."""
        left, top, right, bottom = box
        # The neighbours' edges blur into the outermost pixels.
        walls = self.walls[math.ceil(top) + 1 : int(bottom) - 1, math.ceil(left) + 1 : int(right) - 1]
        if (right - left) * self.mpp >= 0.45 * WIDEST_FAT_CELL and not walls.any():
            return np.zeros((side, side), bool)
        centres = (np.arange(side) + 0.5) / side
        rows, columns = (
            (top + centres * (bottom - top)).astype(int),
            (left + centres * (right - left)).astype(int),
        )
        return self.cells.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")


def fat(thumbnail: NDArray[np.uint8], found: Colours, glass: Glass, mpp: float) -> Fat:
    """The empty cells within a mesh of thin stained walls. `mpp` is that of the thumbnail."""
    green, across = thumbnail[..., 1], 2 * max(1, round(WIDEST_WALL / mpp / 2)) + 1
    behind = ndimage.grey_closing(green, (across, across))
    is_on_glass = behind >= min(glass[1], 240) - 2 * FAINTEST_WALL
    walls = is_on_glass & (behind - green >= FAINTEST_WALL) & (found.stain >= 2)
    # The frayed edge of dense tissue or of ink is no wall, and neither is dust.
    is_dark = (found.stain >= HIGHEST_THRESHOLD) | found.ink
    is_dense = ndimage.uniform_filter(is_dark.astype(np.float32), 3 * across) > 0.5
    strands = _long(walls & ~found.ink, mpp)
    walls = _long(strands & ~ndimage.maximum_filter(is_dense, across), mpp)
    if not strands.any():
        return Fat(strands, strands, mpp)
    is_crossed = ndimage.uniform_filter(strands.astype(np.float32), 2 * across) > LEAST_WALL
    step = max(1, round(WIDEST_FAT_CELL / 15 / mpp))  # a coarser grid is enough from here on
    margin = int(radius := WIDEST_FAT_CELL / 2 / mpp / step) + 1
    walls, is_dense, is_stained, is_crossed = (
        np.pad(block_reduce(mask, step, np.max), margin)
        for mask in (walls, is_dense, strands | is_dense, is_crossed)
    )
    mesh = np.zeros_like(walls)
    if walls.any():
        mesh = isotropic_opening(isotropic_closing(walls, radius), radius / 2)  # a lone strand is no mesh
    if mesh.any():  # with the cells that border on dense tissue
        mesh |= isotropic_closing(mesh | is_dense, radius) & isotropic_dilation(mesh, radius) & ~is_dense
    if is_dense.any():  # a cell or two within it make no mesh, but a gap that walls cross
        inside = isotropic_erosion(isotropic_closing(is_stained, radius), 1)  # without a halo around it
        mesh |= inside & isotropic_dilation(is_dense, radius) & is_crossed
    mesh = mesh[margin:-margin, margin:-margin]
    return Fat(
        mesh.repeat(step, axis=0).repeat(step, axis=1)[: green.shape[0], : green.shape[1]], strands, mpp
    )


def _long(walls: NDArray[np.bool_], mpp: float) -> NDArray[np.bool_]:
    pieces, _ = ndimage.label(walls, NEAR)
    lengths = [math.hypot(*(side.stop - side.start for side in box)) for box in ndimage.find_objects(pieces)]
    return np.asarray((np.array([0, *lengths]) * mpp >= SHORTEST_WALL)[pieces])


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
