"""Generated inputs that both sides of a compare get."""

import io

import numpy as np
import tifffile
import timm
import torch
from PIL import Image
from torch.nn import functional as F

import toys
from bench.datasets.synthetic import SyntheticColon, draw_tile
from bench.tiles.store import write_store

BATCH, NEGATIVES, WIDTH, BANK = 128, 8192, 768, 100_000
CLASSES, FIT, VALIDATION, TEST = 9, 16_000, 2000, 2000


def pictures(count, side):
    """Mosaics of generated tissue, with its grain."""
    shapes, random = list(SyntheticColon.classes.values()), np.random.default_rng(0)
    pieces = np.stack([draw_tile(shapes[number % 3], 0, 0, number) for number in range(256)])
    across = -(-side // 32)
    for _ in range(count):
        chosen = pieces[random.integers(len(pieces), size=(across, across))]
        yield Image.fromarray(chosen.swapaxes(1, 2).reshape(32 * across, -1, 3)[:side, :side])


def image_folder(folder, count, side):
    for number, picture in enumerate(pictures(count, side)):
        (folder / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"class{number % 2}" / f"{number:06}.jpg", quality=90)
    return folder


def store(folder, count, side):
    folder.mkdir()
    tiles = [np.asarray(picture).transpose(2, 0, 1).tobytes() for picture in pictures(min(count, 512), side)]
    manifest = toys.manifest(np.arange(count) % 2)
    write_store(folder, manifest, side, (tiles[number % len(tiles)] for number in range(count)))
    return folder


def slide(path, blocks=40, side=256):
    """A scan as Aperio's are laid out: JPEG blocks at 0.5 um/px, with a disc of tissue on glass."""
    y, x = np.mgrid[:blocks, :blocks] - blocks / 2
    whole = Image.new("RGB", (blocks * side,) * 2, (243, 242, 243))
    places = np.argwhere(np.hypot(x, y) < 0.42 * blocks)
    for (row, column), picture in zip(places, pictures(len(places), side), strict=True):
        whole.paste(picture, (column * side, row * side))

    def encoded(level):
        for top in range(0, level.height, side):
            for left in range(0, level.width, side):
                level.crop((left, top, left + side, top + side)).save(
                    file := io.BytesIO(), "JPEG", quality=80
                )
                yield file.getvalue()

    with tifffile.TiffWriter(path) as file:
        for downsample in (1, 4, 16):
            level = whole.reduce(downsample)
            file.write(
                encoded(level),
                shape=(level.height, level.width, 3),
                dtype=np.uint8,
                tile=(side, side),
                compression="zlib",  # tifffile would want a JPEG encoder, though the blocks are encoded
                photometric="ycbcr",
                subfiletype=int(downsample > 1),
                resolution=(2e4, 2e4),
                resolutionunit="CENTIMETER",
                metadata=None,
            )
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages:
            page.tags["Compression"].overwrite(tifffile.COMPRESSION.JPEG)
            page.tags["YCbCrSubSampling"].overwrite((2, 2))
    return path


def contrast_inputs(device):
    bank, queries = (F.normalize(torch.randn(count, WIDTH), dim=1) for count in (BANK, BATCH))
    compared = torch.randint(BANK, (BATCH, 1 + NEGATIVES))
    return bank.to(device), queries.to(device).requires_grad_(), compared.to(device)


def probe_inputs():
    """Features with a falling spectrum, as an encoder's have, and three draws of fit and validation rows."""
    labels = torch.randint(CLASSES, (FIT + VALIDATION + TEST,))
    factors = 0.11 * torch.randn(CLASSES, WIDTH)[labels] + torch.randn(len(labels), WIDTH)
    features = (factors * torch.arange(1, WIDTH + 1) ** -0.5) @ torch.randn(WIDTH, WIDTH)
    test = np.arange(FIT + VALIDATION, len(labels))
    draws = [(*np.split(torch.randperm(FIT + VALIDATION).numpy(), [FIT]), test) for _ in range(3)]
    return features, labels.numpy(), draws


def network(name):
    """Random weights, with BatchNorm's statistics from random tiles, cost what trained ones do."""
    model = timm.create_model(name, num_classes=0, **({"zero_init_last": False} if "resnet" in name else {}))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model.eval()
