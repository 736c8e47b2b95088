"""Tells XLA how to split our product over a mesh. It would otherwise gather the operands, and do
all of the work on every device."""

import math
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = tuple[str, ...]


class Labels(NamedTuple):
    """A letter for each axis, as in einsum."""

    lhs: str
    rhs: str
    out: str

    @property
    def summed(self) -> list[str]:
        return [label for label in self.lhs if label not in self.out]


def _prime_factorings(count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield ()
    for first in range(2, count + 1):
        if count % first == 0 and all(first % smaller for smaller in range(2, first)):
            yield from ((first, *rest) for rest in _prime_factorings(count // first))


def _spec_on(mesh: Mesh, array: Any) -> PartitionSpec | None:
    parse = import_module("jax._src.sharding_impls").parse_flatten_op_sharding
    try:
        (spec,) = parse(array.sharding._to_xla_hlo_sharding(array.ndim), mesh)
    except (AssertionError, KeyError, ValueError, NotImplementedError):
        return None
    return spec if NamedSharding(mesh, spec).is_equivalent_to(array.sharding, array.ndim) else None


def _decode(devices: Sequence[Any], arrays: Sequence[Any]) -> tuple[Mesh, list[Any]]:
    """XLA gives shardings as lists of devices. Any mesh's are those of a mesh with prime axes."""
    for shape in _prime_factorings(len(devices)):
        mesh = Mesh(np.reshape(devices, shape), [f"axis{i}" for i in range(len(shape))])
        specs = [_spec_on(mesh, array) for array in arrays]
        if all(spec is not None for spec in specs):
            break
    return mesh, [spec or () for spec in specs]


def _splits_of(labels: str, spec: Any) -> dict[str, Axes]:
    return {
        label: (entry,) if isinstance(entry, str) else tuple(entry)
        for label, entry in zip(labels, spec, strict=False)
        if entry
    }


def _choose_splits(labels: Labels, mesh: Mesh, specs: list[Any], lhs: Any) -> dict[str, Axes]:
    """Each mesh axis splits one label. Those on which two arrays agree choose first."""
    left, right, result = map(_splits_of, labels, specs)
    offers = [*result.items(), *left.items(), *right.items()]
    offers.sort(key=[*offers].count, reverse=True)
    extents = dict(zip(labels.lhs, lhs.shape, strict=True))
    chosen: dict[str, Axes] = {}
    for label, axes in offers:
        is_free = label not in chosen and not set(axes) & set().union(*chosen.values())
        # XLA pads uneven shards with rubbish, which must not be summed.
        is_uneven = label in labels.summed and extents[label] % math.prod(map(mesh.shape.get, axes))
        if is_free and not is_uneven:
            chosen[label] = axes
    return chosen


def partitioned(
    product: Callable[[Any, Any, Labels, np.dtype[Any]], Any],
    labels: Labels,
    dtype: np.dtype[Any],
    devices: Sequence[Any],
) -> Any:
    """`product` as a function of two global arrays."""

    def partition(_: Any, operands: Any, out: Any) -> Any:
        mesh, specs = _decode(devices, [*operands, out])
        splits = _choose_splits(labels, mesh, specs, operands[0])
        summing = tuple(axis for label in labels.summed for axis in splits.get(label, ()))

        def on_shards(lhs: Any, rhs: Any) -> Any:
            if not summing:
                return product(lhs, rhs, labels, dtype)
            sums = np.dtype("float32") if dtype.itemsize == 2 else dtype
            return jax.lax.psum(product(lhs, rhs, labels, sums), summing).astype(dtype)

        left, right, result = (
            NamedSharding(mesh, PartitionSpec(*map(splits.get, own))) for own in labels
        )
        return mesh, on_shards, result, (left, right)

    function = custom_partitioning(lambda lhs, rhs: product(lhs, rhs, labels, dtype))
    function.def_partition(
        partition=partition,
        decode_shardings=False,
        sharding_rule="{}, {} -> {}".format(*map(" ".join, labels)),
        reduction_factors=tuple(labels.summed),
    )
    return function
