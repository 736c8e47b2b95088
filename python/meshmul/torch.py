"""Sends PyTorch's products on the CPU to our kernels."""

import atexit
import contextlib
import ctypes
import functools
import sys
import weakref
from pathlib import Path
from typing import Any

import torch

from meshmul._dropin import Stats, Switch, has_matrix_units, load_glue, release_of

__all__ = ["install", "installed", "pack_weights", "stats", "uninstall"]

TESTED_RELEASES = {"2.16"}
_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# In the order of the glue's outcomes, after its two counts of what was taken.
_REASONS = (
    "the type is not f32, f64, f16 or bf16",
    "PyTorch uses this CPU's matrix units",
    "the arguments are unusual or wrong",
    "PyTorch is as quick on a long dot product",
)
# By the identity of each packed parameter: what frees its packed form, which its death calls.
_packed: dict[int, Any] = {}


@functools.cache
def _glue() -> ctypes.PyDLL:
    root = Path(torch.__file__).parent
    flags = ["-fopenmp", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    for folder in (root, Path(sys.prefix)):  # conda keeps them in the second
        flags += [f"-I{folder / 'include'}", f"-L{folder / 'lib'}"]
    glue = load_glue("torch", torch.__version__, [*flags, "-ltorch_cpu", "-lc10"])
    glue.meshmul_install.restype = glue.meshmul_pack.restype = ctypes.c_char_p
    glue.meshmul_count.restype = ctypes.c_int64
    glue.meshmul_address.restype = ctypes.c_void_p
    atexit.register(uninstall)
    return glue


def _check(message: bytes | None) -> None:
    if message is not None:
        raise RuntimeError(message.decode(errors="replace"))


def _pointer(tensor: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor._cdata)


def _self_check() -> None:
    x = torch.arange(12, dtype=torch.float64, device="cpu").reshape(3, 4)
    expected = (x[:, None] * x[None]).sum(2)
    before = stats().taken
    results = [x @ x.T, torch.addmm(x[:, 0], x, x.T) - x[:, 0], torch.bmm(x[None], x.T[None])[0]]
    if stats().taken != before + 3 or not all(torch.equal(y, expected) for y in results):
        raise RuntimeError(f"version {torch.__version__} failed the self-check")


_switch = Switch(
    "PyTorch",
    lambda: _check(_glue().meshmul_install(has_matrix_units())),
    lambda: _glue().meshmul_uninstall() if _glue.cache_info().currsize else None,
    None if release_of(torch.__version__) in TESTED_RELEASES else _self_check,
)


def install() -> None:
    """Replaces the CPU kernels of mm, bmm, addmm, baddbmm, mv, addmv and dot, in every thread.

    The first call on a machine compiles a small library. Call it while no product is running.
    """
    _switch.install()


def uninstall() -> None:
    """Brings PyTorch's own kernels back."""
    _switch.uninstall()


def installed() -> contextlib.AbstractContextManager[None]:
    """Installs for the length of a `with` block."""
    return _switch.installed()


def stats() -> Stats:
    """Counts the calls since the process started."""
    if not _glue.cache_info().currsize:
        return Stats(0, {})
    counts = {reason: _glue().meshmul_count(2 + i) for i, reason in enumerate(_REASONS)}
    return Stats(_glue().meshmul_count(0), {key: count for key, count in counts.items() if count})


def _packed_calls() -> int:
    return int(_glue().meshmul_count(1))


def _pack(parameters: list[Any], is_transposed: bool) -> None:
    """The parameters are views of the same values, and stay so."""
    first = parameters[0]
    # Fresh memory, to which no NumPy array or other library already has a way in.
    with torch.inference_mode(first.is_inference()):
        fresh = first.detach().clone()
        original = torch._lazy_clone(fresh)
        operand = original.T if is_transposed else original
    _check(_glue().meshmul_pack(_pointer(operand)))
    for parameter in parameters:
        parameter.data = fresh
        if forget := _packed.get(id(parameter)):
            forget()
    address = ctypes.c_void_p(_glue().meshmul_address(_pointer(operand)))
    _packed[id(first)] = weakref.finalize(first, _forget, id(first), address)


def _forget(identity: int, address: ctypes.c_void_p) -> None:
    _packed.pop(identity, None)
    _glue().meshmul_forget(address)


def pack_weights(model: Any) -> Any:
    """Gives each linear layer's weight a second copy in our kernels' layout, and installs.

    It is for inference, and doubles those weights' memory. The model itself is as it was, and is
    returned. A weight that is changed afterwards is read in the ordinary way until this is called
    again.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"pack_weights takes a torch.nn.Module, not {type(model).__name__}")
    install()
    groups: dict[Any, tuple[list[Any], bool]] = {}
    for module in model.modules() if _switch.is_on else ():
        is_linear = isinstance(module, torch.nn.Linear)
        weight = module._parameters.get("weight")
        # Conv1D is the linear layer of Hugging Face's GPT-2, which stores its weight untransposed.
        if (is_linear or type(module).__name__ == "Conv1D") and _can_be_packed(weight):
            groups[_memory_of(weight)] = [], is_linear
    for parameter in filter(_can_be_packed, model.parameters()) if groups else ():
        if _memory_of(parameter) in groups:
            groups[_memory_of(parameter)][0].append(parameter)
    for parameters, is_transposed in groups.values():
        _pack(parameters, is_transposed)
    return model


def _can_be_packed(weight: Any) -> bool:
    return (
        type(weight) is torch.nn.Parameter
        and weight.device.type == "cpu"
        and weight.layout == torch.strided
        and weight.dtype in _TYPES
        and weight.dim() == 2
        and weight.numel() > 0
        and not (weight.is_shared() or (weight.element_size() == 2 and has_matrix_units()))
    )


def _memory_of(weight: Any) -> tuple[Any, ...]:
    return _glue().meshmul_address(_pointer(weight)), weight.shape, weight.stride(), weight.dtype
