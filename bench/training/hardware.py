"""Choosing a device and a precision, and setting torch up for them."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.errors import BenchError, unknown

DEVICES = ("auto", "cpu", "cuda", "mps")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str

    @property
    def description(self) -> str:
        """For records: the kind of machine, never its name."""
        if self.device == "cuda":
            return torch.cuda.get_device_name()
        if self.device == "mps":
            return "Apple GPU"
        # Older versions of torch do not tell.
        chip = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name")  # type: ignore[call-overload]
        return f"{chip or platform.machine()} CPU, {torch.get_num_threads()} threads"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return ExitStack()
        return torch.autocast(self.device, dtype=DTYPES[self.precision])

    @contextmanager
    def tuned_for_training(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device == "cpu":
                _keep_freed_memory()
            if self.device == "cpu" and self.precision != "fp32":
                # In 16 bits, the backward pass of the CPU's flash attention is slower than the plain one.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield

    @contextmanager
    def private_randomness(self) -> Iterator[None]:
        """Leaves the caller's random generators as they were."""
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if self.device == "cuda" else []):
            yield


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    device, precision = device.lower(), precision.lower()
    if device not in DEVICES:
        raise unknown("device", device, DEVICES)
    if precision not in ("auto", *DTYPES):
        raise unknown("precision", precision, ("auto", *DTYPES))
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device == "auto":
        device = next(name for name, found in present.items() if found)
    if not present[device]:
        raise BenchError(
            f"--device {device} needs a GPU, and torch {torch.__version__} finds none of that kind. "
            "Use --device cpu, or check the driver and that this build of torch supports the GPU."
        )
    if precision == "fp16" and device != "cuda":
        raise BenchError("--precision fp16 needs loss scaling on a CUDA GPU. Use bf16 or fp32 here.")
    return Hardware(device, _fastest_precision(device) if precision == "auto" else precision)


def _fastest_precision(device: str) -> str:
    """16 bits only where the chip computes in them: emulation is slower than fp32."""
    if device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # torch has no public test
    return "bf16" if device == "cpu" and native else "fp32"


def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the system, and the next step faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for parameter in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(parameter, 2**30)
