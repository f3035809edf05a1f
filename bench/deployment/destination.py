"""Which files an export may replace."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from math import isclose
from pathlib import Path
from typing import Any

from bench.deployment.bundle import CONFIG, KEY, WEIGHTS, load_model
from bench.engine.plan import Plan
from bench.errors import BenchError
from bench.outputs import Outputs, written_in
from bench.tiles.protected import dataset_files


def claim_export(folder: Path, plan: Plan, dtype: str, kept_out: Sequence[str], overwrite: bool) -> Outputs:
    """Refuses a folder that holds another model than the one that this plan exports."""
    spec, files = plan.methods[0], [folder / CONFIG, folder / WEIGHTS]
    origin = {
        "suite": plan.suite_name,
        "source": plan.sources[0].name if plan.sources and spec.trains else None,
        "seed": plan.seeds[0],
        "changes": dict(plan.changes),
        "target": plan.targets[0].name if plan.targets else None,
        "evaluation": plan.evaluators_of(plan.protocols[0])[0].name if plan.targets else None,
    }
    settings = {key: value for key, value in spec.config if key in spec.asked}
    job = [spec.method.name, settings, origin, dtype, sorted(kept_out)]
    is_earlier = CONFIG not in written_in(folder) and _is_export_of(folder, plan, dtype, origin)
    outputs = Outputs("export", job, overwrite, lambda path: is_earlier)
    outputs.claim(files, chain(_weights_read(plan), dataset_files(files)))
    return outputs


def _weights_read(plan: Plan) -> Iterator[Path]:
    """What the method's settings or its name point to: a checkpoint, or the folder of a model."""
    spec = plan.methods[0]
    paths = [value for _, value in spec.config if isinstance(value, Path)]
    if ":" in spec.method.name:
        paths.append(Path(spec.method.name.partition(":")[2].rpartition("@")[2]))
    for path in map(Path.expanduser, paths):
        yield from (path, path / CONFIG, path / WEIGHTS)


def _is_export_of(folder: Path, plan: Plan, dtype: str, origin: dict[str, Any]) -> bool:
    """Without a receipt, its config has to tell, and its weights must still be those of that config."""
    spec = plan.methods[0]
    if any(isinstance(value, Path) for _, value in spec.config):
        return False  # the config does not say which file it was
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, BenchError):
        about = json.loads((folder / CONFIG).read_bytes())[KEY]
        wanted, found = spec.config.model_dump(mode="json"), dict(about["settings"])
        if "learning_rate" in wanted.keys() - spec.given:
            searched = [wanted["learning_rate"] * factor for factor in plan.suite.search.factors]
            if any(isclose(lr, found["learning_rate"]) for lr in searched):
                del found["learning_rate"]
        if (
            (about["method"], about["dtype"]) == (spec.method.name, dtype)
            and {key: about["origin"].get(key) for key in origin} == json.loads(json.dumps(origin))
            and found == {key: wanted.get(key) for key in found}
        ):
            load_model(folder, method=spec.method)
            return True
    return False
