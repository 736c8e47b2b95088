"""Random shapes, strides and types against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import meshmul as mm

NAMES = "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
DTYPES = [np.dtype(name) for name in [*NAMES.split(), ml_dtypes.bfloat16]]
dtypes = st.sampled_from(DTYPES)
sizes = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 17])


@st.composite
def arrays(draw, shape, dtype, writable=False):
    """Small whole numbers, whose sums are exact, in any order and with any steps in memory."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1, -2])) for _ in shape]
    stored = tuple(shape[axis] * abs(steps[axis]) for axis in order)
    values = np.asarray(rng.integers(0 if dtype.kind in "bu" else -2, 3, stored))
    if dtype.kind == "c":
        values = np.asarray(values + 1j * rng.integers(-2, 3, stored))
    if dtype.kind != "V" and draw(st.integers(0, 9)) == 0:
        dtype = dtype.newbyteorder()
    slices = tuple(slice(None, None, step) for step in steps)
    array = values.astype(dtype).transpose(np.argsort(order))[(*slices, ...)]
    if not writable and array.size > 0 and shape and draw(st.integers(0, 9)) == 0:
        return np.broadcast_to(array[:1], shape)
    return array


def check(data, ours, numpys, shapes):
    first = data.draw(dtypes)
    types = [data.draw(st.just(first) | dtypes) for _ in shapes]
    operands = [data.draw(arrays(shape, dtype)) for shape, dtype in zip(shapes, types, strict=True)]
    placed = [mm.device_put(x) if data.draw(st.booleans()) else x for x in operands]
    result = ours(*placed)
    wide = complex if result.dtype.kind == "c" else np.int64
    exact = np.asarray(numpys(*(x.astype(wide) for x in operands)))
    with np.errstate(over="ignore"):
        expected = exact.astype(result.dtype)
    np.testing.assert_array_equal(np.asarray(result), expected, strict=True)
    return placed, expected


def check_with_out(data, ours, numpys, shapes):
    placed, expected = check(data, ours, numpys, shapes)
    out = data.draw(arrays(expected.shape, expected.dtype, writable=True))
    assert ours(*placed, out=out) is out
    np.testing.assert_array_equal(out, expected)


@given(st.data())
def test_matmul(data):
    shapes = hnp.mutually_broadcastable_shapes(
        signature=np.matmul.signature, min_side=0, max_side=9
    )
    check_with_out(data, mm.matmul, np.matmul, data.draw(shapes).input_shapes)


@given(st.data())
def test_dot(data):
    lhs, rhs = (data.draw(st.lists(sizes, max_size=3)) for _ in range(2))
    if lhs and rhs:
        rhs[max(len(rhs) - 2, 0)] = lhs[-1]
    check_with_out(data, mm.dot, np.dot, [tuple(lhs), tuple(rhs)])


@given(st.data())
def test_dot_general_and_tensordot(data):
    batch, rows, columns, depth = (
        data.draw(st.sampled_from([g[:0], g[:1], g[:1], g])) for g in ["ab", "ij", "mn", "xy"]
    )
    extents = {label: min(data.draw(sizes), 5) for label in batch + rows + columns + depth}
    lhs = "".join(data.draw(st.permutations(batch + rows + depth)))
    rhs = "".join(data.draw(st.permutations(batch + columns + depth)))
    result = batch + "".join(x for x in lhs + rhs if x in rows + columns)
    numbers = [[[side.index(x) for x in group] for side in (lhs, rhs)] for group in (depth, batch)]
    shapes = [tuple(extents[x] for x in side) for side in (lhs, rhs)]
    blocks = {f"blocksize_{x}": data.draw(st.none() | st.integers(1, 9)) for x in "mkn"}

    def numpys(a, b):
        return np.einsum(f"{lhs},{rhs}->{result}", a, b)

    check(data, lambda a, b: mm.dot_general(a, b, numbers, **blocks), numpys, shapes)
    if not batch:
        check_with_out(data, lambda *x, **out: mm.tensordot(*x, numbers[0], **out), numpys, shapes)


@given(st.data())
def test_einsum(data):
    extents = {label: min(data.draw(sizes), 5) for label in "abcXYz"}
    broadcast = data.draw(st.lists(st.integers(1, 3), max_size=2))
    terms, shapes = [], []
    for _ in range(data.draw(st.integers(1, 4))):
        term = data.draw(st.lists(st.sampled_from(sorted(extents)), max_size=3))
        ones = data.draw(st.sets(st.sampled_from(sorted(extents)), max_size=1))
        shape = [1 if label in ones else extents[label] for label in term]
        if data.draw(st.integers(0, 3)) == 0:
            at = data.draw(st.integers(0, len(term)))
            shape[at:at] = broadcast[data.draw(st.integers(0, len(broadcast))) :]
            term.insert(at, "...")
        terms.append(term)
        shapes.append(tuple(shape))
    spec = data.draw(st.sampled_from([",", " , "])).join(map("".join, terms))
    if data.draw(st.booleans()):
        used = sorted({label for term in terms for label in term})
        kept = [label for label in used if label == "..." or data.draw(st.booleans())]
        spec += "->" + "".join(data.draw(st.permutations(kept)))
    check_with_out(
        data, lambda *x, **out: mm.einsum(spec, *x, **out), lambda *x: np.einsum(spec, *x), shapes
    )


@given(
    st.lists(st.sampled_from(["i", "j", "K", ",", "->", "...", ".", " ", "-", "1"]), max_size=9),
    st.data(),
)
def test_einsum_refuses_what_numpy_refuses(pieces, data):
    spec = "".join(pieces)
    operands = [
        np.ones(data.draw(st.lists(st.integers(1, 3), max_size=2))) for _ in spec.split(",")
    ]
    try:
        expected = np.einsum(spec, *operands)
    except ValueError:
        with pytest.raises(ValueError, match="einsum"):
            mm.einsum(spec, *operands)
    else:
        np.testing.assert_array_equal(mm.einsum(spec, *operands), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "float16", "bfloat16"])
def test_error_bound(dtype):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(70, 3000)), rng.normal(size=(3000, 90))
    if dtype == "complex64":
        a, b = a * np.exp(1j * a), b * np.exp(2j * b)
    a, b = a.astype(dtype), b.astype(dtype)
    accumulator = np.dtype(dtype if a.itemsize > 2 else "float32")
    result = np.asarray(mm.matmul(a, b, preferred_element_type=accumulator))
    a, b = a.astype(complex), b.astype(complex)
    # Far inside the promised K + 2, so that a lower precision cannot hide.
    assert (abs(result - a @ b) <= 20 * np.finfo(accumulator).eps * (abs(a) @ abs(b))).all()
