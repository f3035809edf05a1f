"""Telling label masks from the tiles that they lie beside."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from bench import limits

NAMED = re.compile(
    r"(?i)(?<![a-z])(masks?|labels?|label(map|led)s?|segs?|segmentations?|anno|annotations?|gt|ground.?truths?)"
    r"(?![a-z]|[-_ ]?\d+/)"
)
MASK_FOLDER = re.compile(r"(?i)(^|/)masks?/")
STEM = re.compile(r"(?is)(\D*)(\d(?:.*?\d)??)(\D*|\D*(?:mask|label|seg)[-_ ]?\d{1,2})")
"""What a mask shares with its tile lies between the words before and after it."""
SAMPLED, FEW_COLOURS, FLAT = 8, 16, 0.75


class Family(NamedTuple):
    """Files that are named alike. They are all masks or all tiles, so a few of them tell."""

    folder: str
    words: str
    suffix: str


def find_masks(root: Path, origins: Sequence[str]) -> set[str]:
    """Masks look drawn and are named after tiles. Blank tiles look drawn too, so that is not enough."""
    families: dict[Family, dict[str, str]] = defaultdict(dict)
    for origin in origins:
        folder, _, name = origin.rpartition("/")
        stem, _, suffix = name.rpartition(".")
        parts = STEM.fullmatch(stem)
        if parts:
            families[Family(folder, f"{parts[1]}*{parts[3]}", suffix.lower())][origin] = parts[2]
        else:
            words = "".join(found[0] for found in NAMED.finditer(stem))
            families[Family(folder, words, suffix.lower())][origin] = NAMED.sub("", stem).strip("-_ .")
    if len(families) == 1:
        return set()
    stems = Counter(stem for members in families.values() for stem in set(members.values()))
    namesakes = Counter(family.words for family in families)
    modes: dict[Family, set[str]] = defaultdict(set)
    for family, members in families.items():
        is_alone = len(members) == 1 and namesakes[family.words] == 1  # or every random name would be opened
        if _is_named(family) or (not is_alone and any(stems[stem] > 1 for stem in members.values())):
            modes[family] = _drawn_modes(root, list(members), family)
    tiles: dict[str, set[str]] = defaultdict(set)
    for family, members in families.items():
        if not modes[family]:
            tiles[family.folder].update(members.values())
    anywhere = set().union(*tiles.values())

    masks: set[str] = set()
    for family, members in families.items():
        if not modes[family] or not anywhere:
            continue
        twins = tiles[family.folder]
        if _is_named(family) or modes[family] - {"RGB", "RGBA"}:
            twins = anywhere
        paired = sum(stem in twins for stem in members.values())
        if paired > len(members) / 2 or MASK_FOLDER.search(f"{family.folder}/"):
            masks.update(members)
    return masks


def _is_named(family: Family) -> bool:
    return bool(NAMED.search(f"{family.folder}/{family.words}"))


def _drawn_modes(root: Path, origins: Sequence[str], family: Family) -> set[str]:
    """The modes of a sample of the images if they all look drawn, and else none."""
    modes = set()
    for origin in origins[:: max(1, len(origins) // SAMPLED)]:
        if not (mode := _drawn_mode(root / origin, family)):
            return set()
        modes.add(mode)
    return modes


def _drawn_mode(path: Path, family: Family) -> str | None:
    """A file that cannot be read counts as a tile, and is named when the tiles are checked."""
    tolerance = 8 if _is_named(family) and family.suffix in ("jpg", "jpeg") else 0
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError), Image.open(path) as image:
        if limits.IMAGE_PIXELS.excess(image.width * image.height):
            return None
        colours = [colour for _, colour in image.getcolors(FEW_COLOURS) or ()] if image.mode == "RGB" else []
        if len(colours) > 1 and not {(0, 0, 0), (255, 255, 255)}.isdisjoint(colours):
            return "P"  # a palette in all but name
        pixels = np.atleast_3d(np.asarray(image.crop((0, 0, min(image.width, 512), min(image.height, 512)))))
        steps = np.abs(np.diff(pixels.astype(np.float32), axis=1)).max(axis=2)
        if steps.size and (steps <= tolerance).mean() >= FLAT:
            return image.mode
        if len(image.getbands()) == 1:
            return image.mode if _is_named(family) or len(np.unique(pixels)) <= FEW_COLOURS else None
        return image.mode if image.getcolors(FEW_COLOURS) else None
    return None
