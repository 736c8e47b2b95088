import shutil
import subprocess

import pytest


def test_an_installation_works_after_it_is_moved(prefix, repository, tmp_path):
    if not (prefix / "CMakeCache.txt").exists():
        pytest.skip("the package under test is not a build folder")

    def run(*command):
        return subprocess.check_output(command, text=True, cwd=tmp_path)

    run("cmake", "--install", prefix, "--prefix", tmp_path / "first")
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    assert "f32" in run(moved / "bin" / "meshmul", "kernels")
    run(
        "cmake",
        "-S",
        repository / "examples" / "cpp",
        "-B",
        "example",
        f"-DCMAKE_PREFIX_PATH={moved}",
    )
    run("cmake", "--build", "example")
    assert run(tmp_path / "example" / "products").splitlines() == [
        "22 28 49 64",
        "44 56 98 128",
        "14 32 32 77",
    ]
