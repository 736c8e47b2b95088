import platform
import re

import pytest

QUICK = ["--rounds", 2, "--iters", 1, "--warmup", 0]


@pytest.fixture
def rival(prefix):
    return ["--blas", f"plain={prefix}/lib/libtest_rival.so"]


def test_info_and_kernels(command):
    assert "f32_4x8_portable" in command("info", MESHMUL_ISA="portable").stdout
    assert re.search(r"threads +3", command("info", "--threads", 3).stdout)
    assert re.search(r"f64_\S+_portable.* yes", command("kernels").stdout)
    assert "MESHMUL_ISA" in command("info", status=2, MESHMUL_ISA="sse9").stderr


def test_a_race_against_a_rival(command, rival):
    done = command(
        "bench",
        "--sizes",
        48,
        "5x7x90",
        "--trans-b",
        "--kernels",
        "meshmul,meshmul_blas",
        *QUICK,
        *rival,
    )
    for wanted in [
        "OpenBLAS 0.0.1",
        "Prescott",
        "5x7x90 NT",
        "meshmul_blas",
        "geometric mean",
        "is right",
    ]:
        assert wanted in done.stdout
    if platform.machine() == "x86_64":
        assert "warning: plain runs its Prescott kernel" in done.stderr


@pytest.mark.parametrize("fault", ["wrong", "idle", "crash"])
def test_a_faulty_rival_is_a_failure(command, rival, fault):
    done = command("bench", "--sizes", 32, 33, *QUICK, *rival, status=1, RIVAL_FAULT=fault)
    assert "FAILED: plain at 32" in done.stdout and "FAILED: plain at 33" in done.stdout
    assert "FAILED: meshmul" not in done.stdout


@pytest.mark.parametrize(
    "text",
    [
        b"m,n,k,trans_a,trans_b\n3,4,5,0,1\n",
        b"\xef\xbb\xbfMy shapes;;;\r\n\r\n K ;N;M;Trans_B\r\n5;4;3;TRUE\r\n;;;\r\n",
        'm\tn\tk\ttrans_b\r\n"3"\t4\t5\t1'.encode("utf-16"),
    ],
)
def test_shapes_as_spreadsheets_save_them(command, tmp_path, text):
    (tmp_path / "shapes.csv").write_bytes(text)
    assert (
        "3x4x5 NT" in command("bench", "--shapes", "shapes.csv", "--skip-reference", *QUICK).stdout
    )


def test_a_spreadsheets_error_is_no_comment(command, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k\n# small\n1,2,3\n#N/A,2,3\n")
    assert "line 4" in command("bench", "--shapes", "shapes.csv", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--sizes", "0"], "0"),
        (["--sizes", "3x4"], "3x4"),
        (["--sizes", "9999999"], "memory"),
        (["--rounds", "0"], "rounds"),
        (["--threads", "0"], "thread"),
        (["--dtype", "f8"], "f8"),
        (["--device", "tpu"], "tpu"),
        (["--kernels", "meshmull"], "did you mean: meshmul"),
        (["--groups", "auto"], "did you mean: autokernel"),
        (["--baseline", "absent"], "absent"),
        (["--peak-tflops", "nan"], "positive"),
        (["-o", "/proc/no/x.csv"], "cannot write"),
        (["--blas", "x=/no/such.so"], "/no/such.so"),
        (["--shapes", "absent.csv"], "absent.csv"),
    ],
)
def test_bad_usage(command, arguments, cause):
    assert cause in command("bench", *arguments, status=2).stderr
