"""Memory, threads and imports."""

import ast
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import threadpoolctl

import meshmul as mm


def output_of(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.check_output(command, text=True, env=os.environ | environment, timeout=120)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_contraction_copies_no_operand(dtype):
    grown = output_of(f"""
        import resource, numpy as np, meshmul as mm
        mm.set_num_threads(2)
        big = np.ones((96, 80, 64, 128), "{dtype}")  # 120 MiB at least
        small, out = np.ones((24, 80), "{dtype}"), np.ones((128, 24, 64, 96), "{dtype}")
        wide = big.reshape(7680, -1)
        corner = np.ones((200, 7680), "{dtype}")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        mm.einsum("aebd,ce->dcba", big[::-1], small, out=out)
        mm.einsum("abcd,abcd->db", big, big[:, ::-1])
        mm.matmul(wide[:200], wide.T, out=corner)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before >> 10)
        assert out.min() == out.max() == 80 and corner.min() == 8192
    """)
    assert int(grown) < 30


def test_the_gil_is_released():
    # With no forced switches, the main thread can run only if the product lets it.
    seen = output_of("""
        import sys, threading, numpy as np, meshmul as mm
        x, state = np.ones((2000, 2000)), []
        sys.setswitchinterval(1000)
        thread = threading.Thread(target=lambda: state.append(mm.matmul(x, x)))
        thread.start()
        print(len(state))
    """)
    assert seen == "0\n"


def test_threadpoolctl_limits_our_threads():
    before = mm.get_num_threads()
    with threadpoolctl.threadpool_limits(before + 1, user_api="blas"):
        assert mm.get_num_threads() == before + 1
    assert mm.get_num_threads() == before


def test_thread_variables():
    script = "import meshmul; print(meshmul.get_num_threads())"
    assert output_of(script, MESHMUL_NUM_THREADS="3", OMP_NUM_THREADS="5") == "3\n"
    assert output_of(script, MESHMUL_NUM_THREADS="", OMP_NUM_THREADS="5,2") == "5\n"


def test_the_import_loads_no_framework_and_starts_no_thread():
    script = """
        import os, sys, numpy
        before = len(os.listdir("/proc/self/task"))
        import meshmul
        heavy = {"jax", "torch", "ml_dtypes"} & set(sys.modules)
        print(len(os.listdir("/proc/self/task")) - before, heavy)
    """
    assert output_of(script) == "0 set()\n"


def test_the_stub_names_what_the_extension_has():
    def public(names):
        return {name for name in names if not name.startswith("_")}

    def declared(node):
        return {x.name: x for x in node.body if isinstance(x, ast.FunctionDef | ast.ClassDef)}

    stub = declared(ast.parse(Path(mm.__file__).with_name("_core.pyi").read_text()))
    assert public(stub) == public(dir(mm._core))
    for name in public(stub):
        assert getattr(mm._core, name).__doc__
        if isinstance(stub[name], ast.ClassDef):
            assert public(declared(stub[name])) == public(vars(getattr(mm._core, name))) - {"AUTO"}


def test_the_stub_allows_every_precision():
    with pytest.raises(ValueError, match="use one of") as refusal:
        mm.dot(1, 1, precision="none")
    known = ast.literal_eval(str(refusal.value).split("use one of ")[1])
    stub = Path(mm.__file__).with_name("_core.pyi").read_text()
    assert ast.literal_eval(re.search(r"_Precision:.*?Literal(\[.*?\])", stub, re.S)[1]) == [*known]
