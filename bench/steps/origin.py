"""What is known of weights that were trained elsewhere."""

from dataclasses import dataclass
from typing import Self

from bench.interfaces.method import Method
from bench.steps.resolution import own_input_size


@dataclass(frozen=True)
class Origin:
    """The defaults are those of a network that the suite trains from scratch."""

    outside_data: str | None = None
    licence: str | None = None
    input_size: int | None = None
    """Set for an encoder that gets tiles at their own resolution."""

    @classmethod
    def of(cls, model: Method, suite_size: int | None = None) -> Self:
        """`suite_size` is the side of the suite's tiles, for a model that the suite does not train."""
        is_checkpoint = getattr(model.config, "checkpoint", None) is not None and bool(model.stages)
        outside_data = "a checkpoint" if is_checkpoint else model.outside_data
        return cls(
            outside_data=outside_data,
            licence=(model.licence or "unknown") if outside_data else None,
            input_size=own_input_size(model, suite_size) if suite_size else None,
        )
