"""The memory and arithmetic of a step, counted on fake tensors, and the way of taking it that fits."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from bench.interfaces.method import Batch, Method
from bench.training.fake import fake_autocast, fake_copy, fake_like, fake_tensors
from bench.training.hardware import Hardware
from bench.training.layers import blocks_of
from bench.training.recompute import recomputing
from bench.training.sharing import alone
from bench.training.step import accumulates

LARGE_BATCH = 2**19
"""In pixels. A smaller one fits anywhere, and is not worth the seconds that counting takes."""
LIBRARIES = ("bench", "lightly", "timm", "torch", "torchvision", "transformers")
"""Their modules keep no tensor outside themselves, so counting leaves no fake one behind."""
USABLE = 0.9
"""Of a device's memory. The driver, the kernels' workspaces and fragments take the rest."""


class Footprint(NamedTuple):
    """An estimate."""

    memory: int
    """In bytes, at the peak."""
    flops: int
    """For one tile."""
    micro_batches: int = 1
    recomputes: bool = False


def is_large(batch_size: int, side: int) -> bool:
    return batch_size * side**2 >= LARGE_BATCH


def fitting(method: Method, hardware: Hardware, side: int, memory: int | None) -> Footprint:
    """The quickest way to take a step within `memory`, or else the leanest. `side` is that of the tiles."""
    rows = method.setup.batch_size // hardware.devices
    ways = [(1, False), (1, True)]
    if accumulates(method):
        counts = (hardware.accumulate * 2**doublings for doublings in range(rows.bit_length()))
        ways = [(count, False) for count in dict.fromkeys(min(count, rows) for count in counts)]
    for micro_batches, recomputes in ways:
        found = of_training(method, hardware, side, -(-rows // micro_batches), recomputes=recomputes)
        if memory is None or found.memory <= USABLE * memory:
            break
    return found._replace(micro_batches=micro_batches)


def of_training(method: Method, hardware: Hardware, side: int, rows: int, *, recomputes: bool) -> Footprint:
    """The weights, their gradients and Adam's two moments, and what a pass of so many `rows` holds."""
    _require_countable(method)
    memory, flops, shares = 0, 0.0, sum(stage.share for stage in method.stages)
    real = Batch(_tiles(rows, side), torch.arange(rows), torch.arange(rows))
    for stage in method.stages:
        with fake_tensors(), alone():
            copy = fake_copy(method, hardware.device).train()
            copy.start_stage(stage)
            batch = Batch._make(fake_like(part, hardware.device) for part in real if part is not None)
            with Tally(blocks_of(copy)) as tally, recomputing(copy) if recomputes else nullcontext():
                with torch.no_grad():
                    views = copy.views(batch)
                with fake_autocast(hardware):
                    copy(batch, views)
        weights = _bytes(copy.state_dict().values()) + 3 * _bytes(
            p for p in copy.parameters() if p.requires_grad
        )
        # Going back, a layer holds the gradients of its input and output, and a block may be run again.
        backward = 2 * tally.largest + (tally.largest_block if recomputes else 0)
        memory = max(memory, weights + max(tally.peak, tally.kept + backward))
        flops += (tally.flops + (3 if recomputes else 2) * tally.learning_flops) * stage.share / shares
    return Footprint(memory, round(flops / rows), recomputes=recomputes)


def of_features(encoder: nn.Module, device: str, side: int, rows: int) -> tuple[Footprint, int]:
    """With the number of features."""
    _require_countable(encoder)
    with fake_tensors(), torch.no_grad():
        copy = fake_copy(encoder, device).eval()
        with Tally(()) as tally:
            width = copy(fake_like(_tiles(rows, side), device)).shape[1]
    return Footprint(_bytes(encoder.state_dict().values()) + tally.peak, tally.flops // rows), width


class Tally(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it, for as long as each lives."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kept = self.peak = self.largest = self.largest_block = self.flops = self.learning_flops = 0
        self._live, self._made, self._known = 0, 0, set[int]()
        for block in blocks:
            block.register_forward_pre_hook(self._enter_block)
            block.register_forward_hook(self._leave_block)

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        outputs = func(*args, **(kwargs or {}))
        inputs = list(_tensors((args, kwargs)))
        known = self._known | {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in {id(s): s for s in map(Tensor.untyped_storage, _tensors(outputs))}.values():
            if id(storage) not in known:
                self._known.add(id(storage))
                weakref.finalize(storage, self._free, id(storage), size := storage.nbytes())
                self._live, self._made = self._live + size, self._made + size
                self.kept, self.peak = self._live, max(self.peak, self._live)
                self.largest = max(self.largest, size)
        count: Callable[..., int] | None = flop_registry.get(func.overloadpacket)
        if count:
            self.flops += (flops := count(*args, **(kwargs or {}), out_val=outputs))
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
                self.learning_flops += flops
        return outputs

    def _free(self, storage: int, size: int) -> None:
        self._known.remove(storage)
        self._live -= size

    def _enter_block(self, *_: object) -> None:
        self._made = 0

    def _leave_block(self, *_: object) -> None:
        self.largest_block = max(self.largest_block, self._made)


def _require_countable(model: nn.Module) -> None:
    packages = {type(module).__module__.partition(".")[0] for module in model.modules()}
    if not (packages <= set(LIBRARIES) or getattr(model, "countable", False)):
        raise TypeError(f"{type(model).__name__} has not said that it is countable")


def _tiles(rows: int, side: int) -> Tensor:
    return torch.empty(rows, 3, side, side, dtype=torch.uint8, device="meta")


def _tensors(nested: object) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
