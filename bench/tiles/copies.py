"""Finding copies of a tile, also flipped, turned by right angles, resized or saved again with loss."""

import hashlib
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE, DIGEST = 16, 8
SKETCH_BYTES = SIDE * SIDE + DIGEST
"""Registrations store sketches, so a change to `sketch` needs a new version of their format."""
BLANK = bytes(SKETCH_BYTES)
GLASS, BLACK = 215, 15

LEAST_CORRELATION = 0.985
LEAST_DETAIL_CORRELATION = 0.9
LEAST_DETAIL = 1.0
"""In pixel values. Below it, a lossy copy cannot be told from another blank or evenly shaded tile."""
HASHES, BITS = 12, 32
CHUNK = 4096

Sketches = NDArray[np.uint8]
Pairs = NDArray[np.int64]
Thumbnails = NDArray[np.float32]


def sketch(image: Image.Image) -> bytes:
    """A grey thumbnail, then a hash of the colour histogram, which no flip or turn changes."""
    counts = image.histogram()
    if len(counts) - counts.count(0) == 3:  # one colour
        values = np.flatnonzero(counts) % 256
        if values.min() >= GLASS or values.max() <= BLACK:
            return BLANK
    thumbnail = image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return thumbnail.tobytes() + hashlib.sha256(struct.pack(f"<{len(counts)}I", *counts)).digest()[:DIGEST]


def find_copies(sketches: Sketches) -> NDArray[np.int64]:
    """A number for each tile, equal for copies of one picture."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    thumbnails = sketches[:, :-DIGEST].reshape(-1, SIDE, SIDE)
    histograms = sketches[:, -DIGEST:].copy().view("<u8").ravel()
    detail = np.concatenate([_detail(part).std(axis=(1, 2)) for part in _chunks(thumbnails)])

    lossless = _neighbours(np.flatnonzero(histograms), histograms, detail)
    textured = np.flatnonzero(detail >= LEAST_DETAIL)
    lossy = np.concatenate([_neighbours(textured, keys, detail) for keys in _hashes(thumbnails).T])
    links = [
        part[alike(*thumbnails[part.T].astype(np.float32))]
        for pairs, alike in [(lossless, _equal), (np.unique(lossy, axis=0), _correlated)]
        for part in np.array_split(pairs, 1 + len(pairs) // CHUNK)
    ]
    first, second = np.concatenate(links).T
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(len(sketches), len(sketches)))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _hashes(thumbnails: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """(N, HASHES). A bit is the side of a random plane, so that copies nearly always share some hash.

    Each hash is the least over the eight orientations.
    """
    half = SIDE // 2
    planes = np.random.default_rng(0).standard_normal((HASHES * BITS, half, half), np.float32)
    planes -= planes.mean(axis=(1, 2), keepdims=True)
    turned = np.concatenate(list(_orientations(planes))).reshape(-1, half * half)
    found = []
    for part in _chunks(thumbnails):
        sides = _pooled(part, half).reshape(len(part), half * half) @ turned.T > 0
        found.append(np.packbits(sides).view("<u4").reshape(len(part), 8, HASHES).min(axis=1))
    return np.concatenate(found)


def _neighbours(
    rows: NDArray[np.intp], keys: NDArray[np.unsignedinteger], detail: NDArray[np.float32]
) -> Pairs:
    """(P, 2): each row with the next that has its key. All pairs would take quadratic time."""
    rows = rows[np.lexsort((detail[rows], keys[rows]))]
    pairs = np.column_stack([rows[:-1], rows[1:]])
    return np.asarray(pairs[keys[rows[:-1]] == keys[rows[1:]]])


def _equal(first: Thumbnails, second: Thumbnails) -> NDArray[np.bool_]:
    """But for rounding, which depends on the orientation."""
    gaps = [np.abs(first - turned).max(axis=(1, 2)) for turned in _orientations(second)]
    return np.asarray(np.min(gaps, axis=0) <= 1)


def _correlated(first: Thumbnails, second: Thumbnails) -> NDArray[np.bool_]:
    """In the whole and in the detail, since unrelated tiles at an edge of the tissue agree in the whole."""

    def correlations(one: Thumbnails, other: Thumbnails) -> NDArray[np.float32]:
        one, other = _standardised(one), _standardised(other)
        return np.stack([(one * turned).mean(axis=(1, 2)) for turned in _orientations(other)])  # (8, P)

    whole = correlations(first, second) >= LEAST_CORRELATION
    detail = correlations(_detail(first), _detail(second)) >= LEAST_DETAIL_CORRELATION
    return np.asarray((whole & detail).any(axis=0))


def _detail(thumbnails: Thumbnails) -> Thumbnails:
    """What is left without any shading that is a cubic in x and in y."""
    cubics = np.linalg.qr(np.vander(np.linspace(-1, 1, SIDE), 4)).Q
    smoothing = (cubics @ cubics.T).astype(np.float32)
    return np.asarray(thumbnails - smoothing @ thumbnails @ smoothing)


def _standardised(thumbnails: Thumbnails) -> Thumbnails:
    centred = thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True)
    return np.asarray(centred / centred.std(axis=(1, 2), keepdims=True))


def _pooled(thumbnails: Thumbnails, side: int) -> Thumbnails:
    means = np.eye(side, dtype=np.float32).repeat(SIDE // side, axis=1)
    return means @ thumbnails @ means.T


def _orientations(images: Thumbnails) -> Iterator[Thumbnails]:
    for face in (images, images.transpose(0, 2, 1)):
        for turns in range(4):
            yield np.rot90(face, turns, axes=(1, 2))


def _chunks(thumbnails: NDArray[np.uint8]) -> Iterator[Thumbnails]:
    for part in np.array_split(thumbnails, 1 + len(thumbnails) // CHUNK):
        yield part.astype(np.float32)
