"""Which software made a record."""

import json
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import bench

PACKAGES = (
    "gcmae-bench",
    "lightly",
    "numpy",
    "pillow",
    "pytorch-lightning",
    "scikit-learn",
    "timm",
    "torch",
    "torchvision",
    "transformers",
)


@cache
def packages() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@cache
def commit() -> str:
    """Of the checkout or the git install, with `-dirty` after uncommitted edits. Empty if unknown."""
    checkout = Path(bench.__file__).parents[1]
    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError, KeyError):
        if (checkout / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=checkout, capture_output=True, text=True, check=True
            ).stdout.strip()
        origin = json.loads(metadata.distribution("gcmae-bench").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"])
    return ""
