"""Choosing a device and a precision, and setting torch up for them."""

import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.errors import BenchError, counted, unknown

DEVICES = ("auto", "cpu", "cuda", "mps")
COMPILE = ("auto", "on", "off")
STEPS_THAT_REPAY_COMPILING = 1000
"""torch keeps what it has compiled on disk, where the other trials and seeds find it."""
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str
    devices: int = 1
    """That share the batches of a pretraining."""
    accumulate: int = 1
    """The number of micro-batches in which each device takes its rows of a batch."""
    compile: str = "auto"

    @property
    def key(self) -> dict[str, str]:
        """For the cache. The other fields, like the kind of chip, change only rounding and dropout."""
        return {"device": self.device, "precision": self.precision}

    @property
    def mkl_is_slow(self) -> bool:
        """torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD's chips. oneDNN uses it."""
        # With one thread, torch keeps small 1 x 1 convolutions from oneDNN too.
        if self.device != "cpu" or self.precision != "fp32" or torch.get_num_threads() == 1:
            return False
        has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
        return has_both and torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in self.description

    def compiles(self, steps: int, *, is_convolutional: bool) -> bool:
        if self.compile == "auto":
            # Where MKL is slow, linear layers run as convolutions too.
            gains_on_cpu = not (is_convolutional or self.mkl_is_slow)
            gains = self.device == "cuda" or (self.device == "cpu" and gains_on_cpu)
            return gains and steps >= STEPS_THAT_REPAY_COMPILING
        return self.compile == "on"

    @property
    def description(self) -> str:
        """For records: the kind of machine, never its name."""
        if self.device == "cuda":
            return torch.cuda.get_device_name()
        if self.device == "mps":
            return "Apple GPU"
        # Older versions of torch do not tell.
        chip = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name")  # type: ignore[call-overload]
        return f"{chip or platform.machine()} CPU, {counted(torch.get_num_threads(), 'thread')}"

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return ExitStack()
        return torch.autocast(self.device, dtype=DTYPES[self.precision])

    @contextmanager
    def tuned_for_training(self) -> Iterator[None]:
        """TF32 is left off, so that views are exact; a step turns it on for the networks."""
        with ExitStack() as stack:
            stack.enter_context(tf32(allowed=False))
            if self.device == "cuda":  # shapes never change, so timing the convolutions once pays
                stack.enter_context(_set(torch.backends.cudnn, "benchmark", True))
            if self.device == "cpu" and self.precision != "fp32":
                # In 16 bits, the backward pass of the CPU's flash attention is slower than the plain one.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield

    def private_randomness(self) -> AbstractContextManager[Any]:
        """Leaves the caller's random generators as they were."""
        return torch.random.fork_rng(range(torch.cuda.device_count()) if self.device == "cuda" else [])


@contextmanager
def tf32(*, allowed: bool) -> Iterator[None]:
    """Whether CUDA may round fp32 inputs to the ten bits of TF32. By default its convolutions do."""
    backends: Any = torch.backends
    cuda, cudnn, cpu = backends.cuda.matmul, backends.cudnn, backends.mkldnn.matmul
    before = [(switch, switch.fp32_precision) for switch in (cuda, cudnn.conv, cudnn.rnn, cpu)]
    overall = "high" if "tf32" in (cuda.fp32_precision, cpu.fp32_precision) else "highest"
    if cpu.fp32_precision == "bf16":
        overall = "medium"
    # Lightning and the compiler still read the older switches, which raise unless old and new agree.
    cuda.allow_tf32 = cudnn.allow_tf32 = allowed
    cuda.fp32_precision = cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if allowed else "ieee"
    cpu.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        cudnn.allow_tf32 = before[1][1] == "tf32"
        for switch, precision in before:
            switch.fp32_precision = precision


@contextmanager
def _set(backend: object, flag: str, value: bool) -> Iterator[None]:
    before = getattr(backend, flag)
    setattr(backend, flag, value)
    try:
        yield
    finally:
        setattr(backend, flag, before)


def wanted_hardware(
    device: str = "auto",
    precision: str = "auto",
    devices: int = 1,
    accumulate: int = 1,
    compile: str = "auto",
) -> Hardware:
    """Checked for mistakes, but not against this machine, and so with `auto` left in it."""
    wanted = Hardware(device.lower(), precision.lower(), devices, accumulate, compile.lower())
    for name, known in {"device": DEVICES, "precision": ("auto", *DTYPES), "compile": COMPILE}.items():
        if getattr(wanted, name) not in known:
            raise unknown(name, getattr(wanted, name), known)
    for name, count in {"devices": devices, "accumulate": accumulate}.items():
        if count < 1:
            raise BenchError(f"--{name} {count} is too few. Use 1 or more.")
    return wanted


def choose_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    return on_this_machine(wanted_hardware(device, precision))


def on_this_machine(wanted: Hardware) -> Hardware:
    device, precision = wanted.device, wanted.precision
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device in ("auto", "cuda") and (problem := _unusable_gpu()):
        raise BenchError(
            f"{problem} Install a build of torch that suits the GPU and its driver (pytorch.org lists them), "
            "or add --device cpu."
        )
    if device == "auto":
        device = next(name for name, found in present.items() if found)
    if not present[device]:
        raise BenchError(
            f"--device {device} needs a GPU, and torch {torch.__version__} finds none of that kind. "
            "Use --device cpu, or check the driver and that this build of torch supports the GPU."
        )
    if precision == "fp16" and device != "cuda":
        raise BenchError("--precision fp16 needs loss scaling on a CUDA GPU. Use bf16 or fp32 here.")
    return replace(
        wanted, device=device, precision=fastest_precision(device) if precision == "auto" else precision
    )


def fastest_precision(device: str) -> str:
    """16 bits only where the chip computes in them: emulation is slower than fp32."""
    if device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # torch has no public test
    return "bf16" if device == "cpu" and native else "fp32"


def _unusable_gpu() -> str | None:
    """Otherwise a run would take the CPU unasked, or fail in its first kernel."""
    build = f"torch {torch.__version__} ({f'CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'})"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
        if 10 * major + minor < oldest:
            return f"The {torch.cuda.get_device_name()} is too old for {build}."
        return None
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if is_hidden or not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, check=False)
    if listed.returncode or not listed.stdout.strip():
        return None
    name, _, driver = listed.stdout.splitlines()[0].partition(",")
    return f"This machine has a GPU, {name} with the driver {driver.strip()}, which {build} cannot use."


def memory_of(hardware: Hardware) -> int | None:
    """In bytes, for each process. `None` where the system does not tell."""
    if hardware.device == "cuda":
        return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // hardware.devices


def flops_per_second(hardware: Hardware) -> float:
    """The best of a few large matrix products."""
    side, seconds = 1024 if hardware.device == "cpu" else 8192, []
    square = torch.ones(side, side, dtype=DTYPES[hardware.precision], device=hardware.device)
    for _ in range(5):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)
