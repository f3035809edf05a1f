"""What a user asked to run, in a form that another process can take up."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bench.engine.plan import Plan, Wanted, make_plan
from bench.errors import BenchError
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
    seeds: tuple[int, ...]
    evaluation: str | Sequence[str] | None

    def plan(self) -> Plan:
        """That of the first seed."""
        return make_plan(
            method=self.method,
            protocol=self.protocol,
            suite=self.suite,
            source=self.source,
            target=self.target,
            settings=self.settings,
            seed=self.seeds[0],
            evaluation=self.evaluation,
        )


def seeds_of(wanted: int | Iterable[int]) -> tuple[int, ...]:
    seeds = list(wanted) if isinstance(wanted, Iterable) else [wanted]
    if not seeds or not all(isinstance(seed, int | np.integer) and seed >= 0 for seed in seeds):
        raise BenchError(f"{wanted!r} is no seed or list of seeds. Use whole numbers of 0 or more.")
    return tuple(dict.fromkeys(map(int, seeds)))
