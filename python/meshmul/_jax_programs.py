"""Our programs as JAX functions, by way of StableHLO."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from meshmul._core import ShapeDtypeStruct, _flatten, _unflatten
from meshmul._jit import jit
from meshmul._transformations import vjp

_program_p = Primitive("meshmul_program")
_program_p.multiple_results = True
_program_p.def_abstract_eval(lambda *_, text, results: results)
_program_p.def_impl(
    lambda *leaves, **given: jax.jit(functools.partial(_program_p.bind, **given))(*leaves)
)


def _lower(ctx: Any, *operands: Any, text: str, results: Any) -> Any:
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import func

    module = ir.Module.parse(text)
    types = module.body.operations[0].type.results
    name = mlir.merge_mlir_modules(
        ctx.module_context.module, "meshmul", module, dst_symtab=ctx.module_context.symbol_table
    )
    return func.CallOp(list(types), ir.FlatSymbolRefAttr.get(name), list(operands)).results


mlir.register_lowering(_program_p, _lower)


def _run(function: Callable[..., Any], leaves: Any) -> list[Any]:
    """`function` takes arrays, and returns a list of them."""
    results: list[Any] = []

    def noting_results(*values: Any) -> Any:
        returned = function(*values)
        results.extend(jax.core.ShapedArray(x.shape, x.dtype) for x in returned)
        return returned

    types = [ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    text = jit(noting_results, backend="cpu").lower(*types).as_text()
    if wide := [x.dtype for x in results if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype]:
        raise TypeError(f"the program returns {wide[0]}; convert it, or set jax_enable_x64")
    return list(_program_p.bind(*leaves, text=text, results=tuple(results)))


def _is_inexact(x: Any) -> bool:
    return bool(jax.dtypes.issubdtype(x.dtype, np.inexact))


def _with_gradients(function: Callable[..., Any]) -> Any:
    """Our own gradient program serves as JAX's."""

    def backward(leaves: Any, cotangents: Any) -> Any:
        moving = [i for i, x in enumerate(leaves) if _is_inexact(x)]
        given = [i for i, x in enumerate(cotangents) if x.dtype != jax.dtypes.float0]

        def pull_back(*values: Any) -> Any:
            def of_moving(*primals: Any) -> Any:
                changed = dict(zip(moving, primals, strict=True))
                results = function(*(changed.get(i, values[i]) for i in range(len(leaves))))
                return [results[i] for i in given]

            return list(vjp(of_moving, *(values[i] for i in moving))[1]([*values[len(leaves) :]]))

        gradients = _with_gradients(pull_back)(*leaves, *(cotangents[i] for i in given))
        return tuple(map(dict(zip(moving, gradients, strict=True)).get, range(len(leaves))))

    wrapped = jax.custom_vjp(lambda *leaves: _run(function, leaves))
    wrapped.defvjp(lambda *leaves: (wrapped(*leaves), leaves), backward)
    return wrapped


def to_jax(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function of meshmul's operations as one of JAX's arrays, on whichever device JAX has.

    XLA does the multiplying. The result works under `jax.jit` and `jax.grad`. The layouts and
    shardings of `f` are left out, and every argument is an array.
    """

    @functools.wraps(f, updated=())
    def converted(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = _flatten((args, kwargs))
        returned = []

        def flat(*values: Any) -> Any:
            args, kwargs = _unflatten(structure, list(values))
            results, shape = _flatten(f(*args, **kwargs))
            returned.append(shape)
            return results

        results = _with_gradients(flat)(*leaves)
        return _unflatten(returned[0], results)

    return jax.jit(converted)  # type: ignore[no-any-return]
