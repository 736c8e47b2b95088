"""Sends JAX's products on the CPU to our kernels, and our programs to any of JAX's devices."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from meshmul import _jax_lowering as lowering
from meshmul._dropin import Stats, Switch
from meshmul._jax_programs import to_jax

__all__ = ["dot_general", "install", "installed", "stats", "to_jax", "uninstall"]


def _self_check() -> None:
    x = np.arange(96 * 96, dtype="f4").reshape(96, 96) % 5
    before = stats().taken
    with jax.default_device(jax.devices("cpu")[0]), jax.ensure_compile_time_eval():
        result = np.asarray(jax.jit(lambda x: (x.T @ x).T)(x))
    if stats().taken != before + 1 or not np.array_equal(result, x.T @ x):
        raise RuntimeError(f"version {jax.__version__} failed the self-check")


_switch = Switch(
    "JAX",
    lambda: lowering.take_all(True),
    lambda: lowering.take_all(False),
    None if lowering.IS_TESTED else _self_check,
)


def install() -> None:
    """Lowers every dot_general on the CPU to our kernels, and empties JAX's caches of programs.

    The first call on a machine compiles a small library.
    """
    _switch.install()


def uninstall() -> None:
    """Brings XLA's own products back."""
    _switch.uninstall()


def installed() -> contextlib.AbstractContextManager[None]:
    """Installs for the length of a `with` block."""
    return _switch.installed()


def stats() -> Stats:
    """Counts since the process started: each run that was taken, and each lowering that was not."""
    return Stats(lowering.count_taken(), dict(lowering.declined))


def dot_general(*args: Any, **kwargs: Any) -> Any:
    """`jax.lax.dot_general` on our kernels, with its gradients, whether installed or not."""
    if not lowering.takes_marked and not _switch.failure:
        with _switch.installed():  # which checks that it can work
            lowering.takes_marked = _switch.is_on
    with set_xla_metadata(**{lowering.MARK: "true"}):
        return jax.lax.dot_general(*args, **kwargs)
