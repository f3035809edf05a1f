"""Choosing the device, and torch's switches."""

import sys

import pytest
import torch

import bench
import toys
from bench.training.hardware import choose_hardware, tf32


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
def test_a_gpu_that_torch_cannot_use_is_never_passed_over_unasked(monkeypatch, tmp_path):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 535.104.05'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(bench.BenchError, match=r"Tesla T4 with the driver 535\.104.*--device cpu"):
        choose_hardware()
    assert choose_hardware("cpu").device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_hardware().device != "cuda"


@pytest.mark.parametrize(("capability", "is_refused"), [((7, 0), True), ((8, 9), False), ((13, 0), False)])
def test_a_gpu_older_than_the_build_s_kernels_is_refused(monkeypatch, capability, is_refused):
    facts = {"is_available": True, "get_device_capability": capability, "get_device_name": "V100"}
    for name, value in (facts | {"get_arch_list": ["sm_75", "sm_80", "sm_120", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    if is_refused:
        with pytest.raises(bench.BenchError, match="V100 is too old"):
            choose_hardware("auto", "fp32")
    else:
        assert choose_hardware("auto", "fp32").device == "cuda"


def test_a_script_s_own_tf32_switch_does_no_harm_and_is_kept(monkeypatch, one_floor, capsys):
    matmul = torch.backends.cuda.matmul
    with tf32(allowed=False):  # which puts all back as it was
        matmul.fp32_precision = "tf32"
        toys.run(toys.Linear)
        assert matmul.fp32_precision == "tf32"
        for allowed in (False, True):
            with tf32(allowed=allowed):
                assert matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == allowed
                assert torch.get_float32_matmul_precision() == ("high" if allowed else "highest")
    assert ", in fp32." in capsys.readouterr().err


def test_a_script_s_medium_precision_rounds_no_product_of_a_run_and_is_kept():
    with tf32(allowed=False):
        torch.set_float32_matmul_precision("medium")
        with tf32(allowed=False):
            assert torch.get_float32_matmul_precision() == "highest"
            assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert torch.get_float32_matmul_precision() == "medium"
