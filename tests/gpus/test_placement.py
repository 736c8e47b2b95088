"""Where work runs when there is a GPU, and the command on it."""

import csv
import pickle

import numpy as np
import pytest

import meshmul as mm

pytestmark = [pytest.mark.cuda, pytest.mark.opencl]
X = np.arange(20 * 24, dtype="f4").reshape(20, 24) % 7
equal = np.testing.assert_array_equal


@pytest.fixture
def gpu():
    return mm.devices()[0]


def test_work_runs_where_its_operands_are(gpu):
    cpu = mm.devices("cpu")[0]
    x = mm.device_put(X)
    assert (x.device, x.committed) == (gpu, False)
    double = mm.jit(lambda x: x * 2)
    for result in (x @ X.T, X @ x.T, x + X, x.sum(), double(x), mm.jit(lambda y: y + x)(X)):
        assert result.device == gpu
    for result in (mm.matmul(X, X.T), double(X), mm.grad(mm.sum)(X), x + mm.device_put(X, cpu)):
        assert result.device == cpu
    assert mm.jit(lambda x: x * 2, backend=gpu.platform)(X).device == gpu
    assert double.lower(mm.ShapeDtypeStruct(X.shape, X.dtype)).compile()(X).device == gpu
    equal(x @ X.T, X @ X.T)
    equal(pickle.loads(pickle.dumps(x)), X)


def test_out_and_compute_on_bring_values_to_the_host(gpu):
    x = mm.device_put(X, gpu)
    out = np.empty((20, 20), "f4")
    equal(mm.matmul(x, x.T, out=out), X @ X.T)

    def f(x):
        with mm.compute_on("device_host"):
            y = x @ x.T
        return y + 1

    result = mm.jit(f)(x)
    assert result.device == gpu
    equal(result, X @ X.T + 1)


def test_any_host_view_can_be_placed(gpu):
    for view in (X.T, X[::-2, 3:], X[:0], np.broadcast_to(X[0], (3, 24)), np.float16(3)):
        equal(mm.device_put(view, gpu), view)


def test_running_out_of_memory_is_survived(gpu):
    x = mm.device_put(np.ones((200_000, 1), "f4"), gpu)
    with pytest.raises(MemoryError):
        x @ x.T
    assert (x.T @ x).item() == 200_000


def test_a_fused_layer_is_one_step(gpu):
    w, bias = X.T / 4, X[0, :20]
    layer = mm.jit(lambda x, w, b: mm.relu(x @ w - b) * 0.5)
    arguments = mm.device_put((X, w, bias), gpu)
    assert "2. " not in layer.lower(*arguments).compile().explain()
    equal(layer(*arguments), np.maximum(X @ w - bias, 0) / 2)


def test_bench_and_tune_in_python(gpu):
    report = mm.bench([40], device=gpu, kernels="general_dot", warmup=0, iters=1, rounds=1)
    assert report.all_right and report.rows[0].name == "general_dot"
    (tuned,) = mm.tune([40], device=gpu.platform, budget=0.1)
    assert tuned.default_seconds > 0 and not tuned.failures


def test_the_commands(gpu, command, tmp_path):
    def run(*arguments):
        return command(*arguments, "--device", gpu.platform, MESHMUL_CLBLAST="none").stdout

    assert f"On {gpu.platform}:0" in run("info")
    run("bench", "--sizes", "33x20x50", "--trans-a", "--rounds", 2, "-o", "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert {row["platform"] for row in rows} == {gpu.platform}
    assert "Highest sustained" in run("sweep", "--sizes", 24, "--chain", 3, "--iterations", 2)
    text = run("mfu", "--devices", 6, "--batch", 8, "--size", 24, "--relu", "--peak-tflops", 738)
    assert "6 x " in text and "is right" in text
    np.save(tmp_path / "x.npy", X)
    run("einsum", "ij,kj->ik", "x.npy", "x.npy", "-o", "y.npy")
    equal(np.load(tmp_path / "y.npy"), X @ X.T)
