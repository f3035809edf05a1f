"""Which of the user's tiles a file of weights has been trained on. An export lists them in its metadata."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from bench.errors import BenchError
from bench.interfaces.method import Seen

KEY, FITTED = "seen", "fitted"
HASH_DIGITS = 16
SEEN = TypeAdapter(tuple[Seen, ...])


def as_metadata(seen: Sequence[Seen], fitted: Sequence[str]) -> dict[str, str]:
    """`fitted` has the tiles that its classifier learnt from."""
    return {KEY: SEEN.dump_json(tuple(seen)).decode(), FITTED: " ".join(fitted)}


def tiles_trained_on(file: Path) -> set[str] | None:
    """Those of the encoder and the classifier. `None` for an export before version 5, which does not tell."""
    with safe_open(file, "np") as opened:
        if (fitted := (opened.metadata() or {}).get(FITTED)) is None:
            return None
    return set(fitted.split()).union(*(seen.tiles or () for seen in seen_by(file)))


def seen_by(file: Path) -> tuple[Seen, ...]:
    """Nothing, for a file that is no export's."""
    if file.suffix.lower() != ".safetensors":
        return ()
    try:
        with safe_open(file, "np") as opened:
            metadata = opened.metadata() or {}
        return SEEN.validate_json(metadata[KEY]) if KEY in metadata else _by_origin(file)
    except (SafetensorError, ValueError, KeyError) as error:
        raise BenchError(f"{file} is damaged. Copy or export it again.") from error


def _by_origin(file: Path) -> tuple[Seen, ...]:
    """Before version 4, an export names its datasets and not their tiles."""
    config = file.with_name("config.json")
    about = json.loads(config.read_bytes()).get("gcmae_bench") if config.is_file() else None
    if file.name != "model.safetensors" or not about:
        return ()
    origin, seen = about["origin"], []
    if origin.get("source"):
        seen.append(Seen(dataset=origin["source"], labels=about["setup"]["classes"] > 0))
    if origin.get("evaluation") == "finetune":
        seen.append(
            Seen(dataset=origin["target"], labels=True, fixed_test=origin["target"] == origin["source"])
        )
    return tuple(seen)
