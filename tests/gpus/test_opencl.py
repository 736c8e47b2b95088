"""Compiled programs on disk."""

import numpy as np
import pytest

pytestmark = pytest.mark.opencl


def test_programs_are_cached_and_a_damaged_one_is_rebuilt(command, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5, dtype="f4"))

    def run():
        command("einsum", "i,i", "x.npy", "x.npy", "-o", "y.npy", "--device", "opencl")
        assert np.load(tmp_path / "y.npy") == 30
        (entry,) = (tmp_path / "cache" / "opencl").iterdir()
        return entry, entry.stat().st_ino

    entry, written = run()
    assert entry.read_bytes().startswith(b"meshmul program 1\n")
    assert run() == (entry, written)
    damaged = entry.read_bytes().replace(b"run", b"rum")
    entry.write_bytes(damaged)
    run()
    assert entry.read_bytes() != damaged


def test_a_cpu_driver_is_never_the_default(command):
    assert "On cpu:0" in command("info", MESHMUL_PLATFORM="").stdout
