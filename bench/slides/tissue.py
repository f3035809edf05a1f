"""Telling H&E tissue from glass, ink and borders, by colour at low magnification.

Both stains absorb green most, so stain is measured as how far green lies below the mean of red and blue.
Grey of any brightness has none.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from skimage.filters import threshold_otsu
from skimage.morphology import dilation, erosion

SATURATED = 16
"""More stain counts as this much, so that dark tissue cannot push pale tissue over to the glass."""
LOWEST_THRESHOLD, HIGHEST_THRESHOLD = 4.0, 10.0
LEAST_CONTRAST = 4
NEAR, SMOOTH_BELOW = np.ones((3, 3), bool), 12


class Colours(NamedTuple):
    stain: NDArray[np.float32]
    ink: NDArray[np.bool_]
    """Pen marks and dark borders."""

    def tissue(self, threshold: float) -> NDArray[np.bool_]:
        return (self.stain >= threshold) & ~self.ink


def colours(pixels: NDArray[np.uint8]) -> Colours:
    """Of (H, W, 3) pixels, each several micrometres wide."""
    red, green, blue = np.moveaxis(pixels.astype(np.float32), -1, 0)
    redness, blueness = red - green, blue - green
    stain = (redness + blueness) / 2
    bluer_than_haematoxylin = redness < 0.08 * blueness
    red_ink = (redness > 80) & (blueness < 0.12 * redness)
    if red_ink.any():  # without the grain of blood
        red_ink &= sum(dilation(part, NEAR) - erosion(part, NEAR) for part in (red, green)) < SMOOTH_BELOW
    ink = (
        ((green < 150) & (stain < np.minimum(0.08 * (255 - green), 8 + green / 4)))  # black, grey
        | (stain < -15)  # green, yellow
        | (bluer_than_haematoxylin & (blue - red > 25))
        | red_ink
    )
    return Colours(np.where(bluer_than_haematoxylin, np.minimum(stain, 0), stain), ink)


def stain_threshold(thumbnail: NDArray[np.uint8]) -> float:
    """Otsu's, without ink and without pure white, which is padding or was not scanned."""
    found = colours(thumbnail)
    values = found.stain[~found.ink & (thumbnail.min(axis=-1) < 255)].clip(0, SATURATED)
    if not len(values) or values.min() == values.max():
        return HIGHEST_THRESHOLD
    stained = values > threshold_otsu(values)
    low, high = float(values[~stained].mean()), float(values[stained].mean())
    if high - low < LEAST_CONTRAST:  # Otsu finds two classes even in blank glass
        return HIGHEST_THRESHOLD
    # Where the classes lie apart, any value between them is an optimum; the middle one is the safest.
    return min(max((low + high) / 2, LOWEST_THRESHOLD), HIGHEST_THRESHOLD)
