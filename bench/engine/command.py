"""The command that makes a record again."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from bench.engine.plan import Entrant, Plan
from bench.interfaces.protocol import Protocol
from bench.plugin_files import as_shared
from bench.suites.overrides import flat
from bench.training.hardware import Hardware, fastest_precision


def command_for(
    plan: Plan, protocol: Protocol, entrant: Entrant, hardware: Hardware, changes: Mapping[str, object]
) -> str:
    """A file stands in it by its name alone, since records are shared."""
    flags = {"method": as_shared(entrant.method), "protocol": as_shared(type(protocol)), **plan.flags}
    if plan.evaluations:
        flags["eval"] = ",".join(plan.evaluations_of(protocol))
    if plan.seed:
        flags["seed"] = str(plan.seed)
    if hardware.precision != fastest_precision(hardware.device):
        flags["precision"] = hardware.precision
    values = dict(flat(plan.suite.model_dump())) | dict(flat(protocol.config.model_dump(), "protocol."))
    values |= dict(flat(entrant.config.model_dump(), "method."))
    keys = sorted({*changes, *(f"method.{key}" for key in entrant.asked)})
    words = [word for flag, value in flags.items() for word in (f"--{flag}", value)]
    words += [word for key in keys if key in values for word in ("--set", f"{key}={_text(values[key])}")]
    return shlex.join(["bench", "run", *words])


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(_text, value))
    return value.name if isinstance(value, Path) else str(value)
