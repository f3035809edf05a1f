import ctypes
import platform

import pytest

import toys


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has mallopt")
def test_the_command_tunes_the_allocator_and_a_library_call_does_not(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(
        ctypes.CDLL, "mallopt", lambda self, *arguments: calls.append(arguments), raising=False
    )
    toys.keep_floors(monkeypatch)
    toys.run(toys.Linear)
    assert not calls
    cli("--version")
    assert calls
