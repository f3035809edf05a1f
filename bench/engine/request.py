"""What a user asked to run, in a form that another process can take up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bench.engine.plan import Plan, Wanted, make_plan
from bench.interfaces.dataset import Dataset
from bench.interfaces.method import Method
from bench.interfaces.protocol import Protocol


@dataclass(frozen=True)
class Request:
    method: Wanted[Method] | None
    protocol: Wanted[Protocol] | None
    suite: str
    source: Wanted[Dataset] | None
    target: Wanted[Dataset] | None
    settings: Mapping[str, object]
    seed: int
    evaluation: str | Sequence[str] | None

    def plan(self) -> Plan:
        return make_plan(**vars(self))
