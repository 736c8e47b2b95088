"""How the benchmark engine calls NumPy, PyTorch, JAX and users' functions."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from meshmul._core import Problem

# Takes the problem, a, b and out. Gives the call to time and one that completes `out`, or None.
Adapter = Callable[[Problem, Any, Any, Any], tuple[Callable[[], Any], Callable[[], Any]] | None]


def _nothing() -> None:
    pass


def adapt(function: Callable[..., Any]) -> Adapter:
    return lambda problem, a, b, out: (lambda: function(a, b, out=out), _nothing)


def _numpy(problem: Problem, a: Any, b: Any, out: Any) -> Any:
    # For other types it has only scalar loops, and beating those would mean nothing.
    if a.dtype.char not in "fdFD" or out.dtype != a.dtype:
        return None
    return lambda: np.matmul(a, b, out=out), _nothing


def _torch(problem: Problem, a: Any, b: Any, out: Any) -> Any:
    torch = import_module("torch")

    def tensor(x: Any) -> Any:
        if x.dtype.name == "bfloat16":
            return tensor(x.view("i2")).view(torch.bfloat16)
        return torch.from_numpy(x if x.flags.writeable else x.copy("K"))

    x, y, z = tensor(a), tensor(b), tensor(out)
    if x.dtype == z.dtype:
        return lambda: torch.matmul(x, y, out=z), _nothing
    if x.dtype == torch.int8 and z.dtype == torch.int32 and x.ndim == 2:
        return lambda: torch._int_mm(x, y, out=z), _nothing
    return lambda: torch.matmul(x.to(z.dtype), y.to(z.dtype), out=z), _nothing


def _jax(problem: Problem, a: Any, b: Any, out: Any) -> Any:
    jax = import_module("jax")
    x, y = jax.device_put((a, b), jax.devices("cpu")[0])
    if x.dtype != a.dtype:
        return None  # its 64-bit types are turned off
    product = jax.jit(lambda x, y: jax.numpy.matmul(x, y, preferred_element_type=out.dtype))
    last = [out]

    def call() -> None:
        last[0] = product(x, y).block_until_ready()

    return call, lambda: np.copyto(out, last[0])


REFERENCES: dict[str, Adapter] = {"numpy": _numpy, "torch": _torch, "jax": _jax}
