"""Miniature copies of the public datasets' layouts."""

import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np

import scans
import toys

NCT_CLASSES = ("ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM")
CAMELYON = {
    "normal_001": False,
    "normal_101": False,
    "tumor_001": True,
    "tumor_002": True,
    "tumor_010": True,
    "test_001": True,
    "test_003": False,
}


def save(path, seed, side=32):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    toys.picture(seed, side=side).save(path)


def nct_crc(root, side=32):
    for part, stem in enumerate(["NCT-CRC-HE-100K", "NCT-CRC-HE-100K-NONORM", "CRC-VAL-HE-7K"]):
        for number, label in enumerate(NCT_CLASSES):
            for tile in range((2, 3, 1)[part]):
                name = f"{label}{'-TCGA' if part == 2 else ''}-{'ABC'[tile] * 8}.tif"
                save(Path(root, stem, label, name), [1, part, number, tile], side)
    return Path(root)


def breakhis(root, names=None, side=8):
    names = names or [
        f"SOB_{code}-14-{1000 + 10 * number + case}-{power}-001.png"
        for number, code in enumerate(["B_A", "B_F", "M_DC", "M_LC"])
        for case in range(3)
        for power in (40, 400)
    ]
    for number, name in enumerate(names):
        code, year, case, power, _ = name.split("-")
        kind = "benign" if "_B_" in code else "malignant"
        folder = Path(root, "BreaKHis_v1/histology_slides/breast", kind, "SOB", code, f"{code}_{year}-{case}")
        save(folder / f"{power}X" / name, [2, number], side)
    return Path(root)


def camelyon16(root, old=False):
    """Each slide has 3 x 2 tiles of tissue. A tumour, purple, is the left two, and on tumor_002 one."""
    root = Path(root)
    for number, (name, tumour) in enumerate(CAMELYON.items()):
        outline = 0, 0, 224, 224 if name == "tumor_002" else 448
        areas = [(0, 0, 672, 448, scans.PINK)]
        if tumour:
            areas.append((*outline, scans.PURPLE))
        part = "testing" if name.startswith("test") else "training"
        folder = ("testing/images" if part == "testing" else f"training/{name[:-4]}") if old else "images"
        file = root / folder / f"{name.capitalize() if old else name}.tif"
        scans.slide(file, scans.paint(896, 448, *areas, seed=number), (0.243, 0.226)[number % 2])
        if tumour:
            xml = scans.asap(
                root / "annotations" / f"{name}.xml", ("_0" if old else "Tumor", scans.square(*outline))
            )
            if old:
                with zipfile.ZipFile(root / part / "lesion_annotations.zip", "a") as archive:
                    archive.write(xml, xml.name)
    if old:
        shutil.rmtree(root / "annotations")
        (root / "testing/reference.csv").write_text("test_001,Tumor,IDC,Macro\ntest_003,Normal,DCIS,None\n")
    else:
        save(root / "masks/tumor_001_mask.tif", 0)
        rows = [
            f"{name}.tif,{'tumor,macro' if kind else 'normal,negative'},0" for name, kind in CAMELYON.items()
        ]
        (root / "evaluation").mkdir()
        (root / "evaluation/reference.csv").write_text("\n".join(["image,type,class,center", *rows]))
    return root


def pcam(root):
    """Returns the tiles by part. The odd ones are tumour."""
    Path(root).mkdir(parents=True, exist_ok=True)
    slides = {"train": "train_tumor_001", "valid": "train_normal_101", "test": "test_003"}
    tiles = {}
    for number, (part, slide) in enumerate(slides.items()):
        stem = f"{root}/camelyonpatch_level_2_split_{part}"
        tiles[part] = np.stack([toys.picture([3, number, row], row % 2) for row in range(6)])
        for key, values in [("x", tiles[part]), ("y", np.arange(6, dtype=np.uint8).reshape(6, 1, 1, 1) % 2)]:
            with h5py.File(f"{stem}_{key}.h5", "w") as file:
                file[key] = values
        rows = [f"{row},0,0,True,{bool(row % 2)},camelyon16_{slide}" for row in range(6)]
        header = ",coord_y,coord_x,tumor_patch,center_tumor_patch,wsi"
        Path(f"{stem}_meta.csv").write_text("\n".join([header, *rows]))
    return tiles
