"""The lowering rule that stands in for dot_general's on the CPU. The primitive stays as it is, so
gradients and batching need nothing."""

import collections
import ctypes
import dataclasses
import functools
import math
import string
from importlib import import_module
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from meshmul._dropin import has_matrix_units, load_glue, release_of
from meshmul._jax_sharding import Labels, partitioned

IS_TESTED = release_of(jax.__version__) in {"0.10"}
MARK = "meshmul"
TARGET = "meshmul_einsum"
FLOATS = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
# Below this, XLA's fused loop is quicker than a call.
MIN_MULTIPLY_ADDS = 1 << 17

declined: collections.Counter[str] = collections.Counter()
takes_all = False
takes_marked = False
_stock: Any = None


@functools.cache
def _glue() -> ctypes.PyDLL:
    version = import_module("jaxlib").__version__
    glue = load_glue("jax", version, [f"-I{jax.ffi.include_dir()}"])
    glue.meshmul_taken.restype = ctypes.c_int64
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(glue.meshmul_einsum), platform="cpu")
    return glue


def count_taken() -> int:
    return _glue().meshmul_taken() if _glue.cache_info().currsize else 0


def take_all(wanted: bool) -> None:
    """Our rule stays in place while it has products to take."""
    global takes_all, _stock
    takes_all = wanted
    tables = import_module("jax._src.interpreters.mlir")
    rules, primitive = tables._platform_specific_lowerings["cpu"], jax.lax.dot_general_p
    if wanted and _stock is None:
        _glue()
        _stock = rules[primitive]
        # A cached rule would not see what made its operands.
        mlir.register_lowering(primitive, _lower, platform="cpu", cacheable=False)
    elif not wanted and not takes_marked and _stock is not None:
        rules[primitive], _stock = _stock, None
        tables._uncacheable_primitives.discard(primitive)
    jax.clear_caches()


def _labels_of(numbers: Any, lhs_rank: int, rhs_rank: int) -> Labels:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
    lhs = string.ascii_letters[:lhs_rank]
    rhs = list(string.ascii_letters[lhs_rank : lhs_rank + rhs_rank])
    for left, right in zip((*lhs_summed, *lhs_batch), (*rhs_summed, *rhs_batch), strict=True):
        rhs[right] = lhs[left]
    free = [x for x in lhs if x not in rhs] + [x for x in rhs if x not in lhs]
    return Labels(lhs, "".join(rhs), "".join([lhs[axis] for axis in lhs_batch] + free))


def _is_one_device(context: Any) -> bool:
    if hasattr(context, "manual_axes"):
        mesh = context.mesh
        return all(size == 1 or axis in context.manual_axes for axis, size in mesh.shape.items())
    return bool(getattr(context, "num_devices", 1) == 1)


def _reason_to_decline(ctx: Any, numbers: Any, precision: Any) -> str | None:
    (lhs, rhs), (out,) = ctx.avals_in, ctx.avals_out
    module, parameters = ctx.module_context, ctx.module_context.lowering_parameters
    if parameters.for_export or not all(isinstance(x, int) for x in (*lhs.shape, *rhs.shape)):
        return "an exported program cannot call us"
    names = lhs.dtype.name, out.dtype.name
    is_widened = names in {("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32")}
    if lhs.dtype != rhs.dtype or not (is_widened or (names[0] == names[1] in FLOATS)):
        return "the types are not supported"
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return "it names an algorithm"
    if lhs.ndim + rhs.ndim > len(string.ascii_letters):
        return "it has too many axes"
    if lhs.dtype.itemsize <= 2 and has_matrix_units():
        return "XLA uses this CPU's matrix units"
    depth = math.prod(lhs.shape[axis] for axis in numbers[0][0])
    if depth * out.size < MIN_MULTIPLY_ADDS or depth == 1:
        return "XLA is quicker on a small product"
    context = module.axis_context
    if _is_one_device(context):
        return None
    if hasattr(context, "manual_axes"):
        return "it is in a partly manual shard_map"
    if not IS_TESTED or not jax.config.jax_use_shardy_partitioner:
        return "sharded programs are not tested with this JAX or partitioner"
    if context.num_devices > len(jax.devices("cpu")):
        return "the program is for more devices than there are"
    return None


def _before_transposes(value: Any, labels: str) -> tuple[Any, str]:
    """XLA would copy for a transpose, where we only read in another order."""
    while getattr(getattr(value.owner, "operation", None), "name", "") == "stablehlo.transpose":
        order = list(value.owner.attributes["permutation"])
        labels = "".join(labels[order.index(axis)] for axis in range(len(order)))
        value = value.owner.operands[0]
    return value, labels


def _emit_call(ctx: Any, lhs: Any, rhs: Any, *, labels: Labels) -> Any:
    lhs, left = _before_transposes(lhs, labels.lhs)
    rhs, right = _before_transposes(rhs, labels.rhs)
    types = {"operands": ctx.avals_in[0].dtype.name, "result": ctx.avals_out[0].dtype.name}
    return jax.ffi.ffi_lowering(TARGET)(
        ctx, lhs, rhs, spec=f"{left},{right}->{labels.out}", **types
    )


def _local_product(lhs: Any, rhs: Any, labels: Labels, dtype: np.dtype[Any]) -> Any:
    extents = dict(zip(labels.lhs + labels.rhs, lhs.shape + rhs.shape, strict=True))
    result = jax.ShapeDtypeStruct([extents[label] for label in labels.out], dtype)
    spec = f"{labels.lhs},{labels.rhs}->{labels.out}"
    call = jax.ffi.ffi_call(TARGET, result)
    return call(lhs, rhs, spec=spec, operands=lhs.dtype.name, result=dtype.name)


def _emit_partitioned(ctx: Any, lhs: Any, rhs: Any, labels: Labels) -> Any:
    # Partitioning needs some devices to name, and any will do. Asking JAX for the real ones would
    # make it refuse programs with an abstract mesh, or with two meshes.
    context = ctx.module_context.axis_context
    devices = context.device_assignment or tuple(jax.devices("cpu")[: context.num_devices])
    context = dataclasses.replace(context, device_assignment=devices)
    (out,) = ctx.avals_out

    def plain(avals: Any) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    inner = ctx.replace(
        module_context=ctx.module_context.replace(axis_context=context),
        avals_in=plain(ctx.avals_in),
        avals_out=plain(ctx.avals_out),
    )
    product = partitioned(_local_product, labels, out.dtype, devices)
    (result,) = mlir.lower_fun(product, multiple_results=False)(inner, lhs, rhs)
    tables = import_module("jax._src.interpreters.mlir")
    return [tables.lower_with_sharding_in_types(ctx, result, out)]


def _lower(ctx: Any, lhs: Any, rhs: Any, **parameters: Any) -> Any:
    is_marked = MARK in (getattr(ctx.jaxpr_eqn_ctx, "xla_metadata", None) or {})
    if not takes_all and not is_marked:
        return _stock.rule(ctx, lhs, rhs, **parameters)
    numbers = parameters["dimension_numbers"]
    if reason := _reason_to_decline(ctx, numbers, parameters["precision"]):
        declined[reason] += 1
        return _stock.rule(ctx, lhs, rhs, **parameters)
    labels = _labels_of(numbers, ctx.avals_in[0].ndim, ctx.avals_in[1].ndim)
    if _is_one_device(ctx.module_context.axis_context):
        return _emit_call(ctx, lhs, rhs, labels=labels)
    return _emit_partitioned(ctx, lhs, rhs, labels)
