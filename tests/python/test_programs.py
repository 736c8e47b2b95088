"""Random programs under random formats, against NumPy; their gradients, against differences."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import meshmul as mm
from support.programs import draw_program, formats, sizes


def place(data, arguments):
    return [mm.device_put(x, data.draw(st.none() | formats(x.ndim))) for x in arguments]


def assert_on_every_replica(result, expected):
    assert result.shape == np.shape(expected)
    for shard in result.addressable_shards:
        np.testing.assert_allclose(shard.data, np.asarray(expected)[shard.index], 1e-9, 1e-11)


@given(st.data())
def test_formats_round_trip(data):
    shape = data.draw(st.lists(sizes | st.just(0) | st.just(37), max_size=3))
    x = (
        np.arange(np.prod(shape))
        .reshape(shape)
        .astype(data.draw(st.sampled_from(["i1", "f2", "f4", "c16"])))
    )
    placed = x
    for _ in range(2):
        format = data.draw(formats(x.ndim))
        placed = mm.device_put(placed, format)
        assert placed.format == format
        assert_on_every_replica(placed, x)
    np.testing.assert_array_equal(placed, x)


@given(st.data())
def test_programs(data):
    program, arguments = draw_program(data)
    expected = program(np, *arguments)
    placed = place(data, arguments)
    outputs = [
        data.draw(st.sampled_from([None, mm.Format(mm.Layout.AUTO)]) | formats(np.ndim(x)))
        for x in expected
    ]
    compiled = mm.jit(lambda *x: program(mm, *x), out_shardings=outputs)
    for results in (compiled(*placed), program(mm, *placed)):
        for result, answer in zip(results, expected, strict=True):
            assert_on_every_replica(result, answer)


@given(st.data())
def test_first_and_second_derivatives(data):
    program, arguments = draw_program(data)
    rng = np.random.default_rng(0)
    directions = [rng.normal(size=x.shape) for x in arguments]

    def loss(xp, values):
        return sum(xp.sum(xp.sin(x)) for x in program(xp, *values))

    def slope(values):
        gradients = mm.grad(lambda values: loss(mm, values))(values)
        return sum(mm.sum(g * d) for g, d in zip(gradients, directions, strict=True))

    def difference(f):
        ahead, behind = (
            [x + step * d for x, d in zip(arguments, directions, strict=True)]
            for step in (1e-7, -1e-7)
        )
        return (float(f(ahead)) - float(f(behind))) / 2e-7

    placed = place(data, arguments)
    np.testing.assert_allclose(mm.jit(slope)(placed), difference(lambda x: loss(np, x)), 1e-4, 1e-4)
    (second,) = mm.vjp(slope, placed)[1](1.0)
    curvature = sum(np.sum(np.asarray(g) * d) for g, d in zip(second, directions, strict=True))
    np.testing.assert_allclose(curvature, difference(slope), 1e-4, 1e-4)


@given(st.data())
def test_vmap_and_its_gradient(data):
    program, arguments = draw_program(data)
    axes = [
        data.draw(st.integers(0, x.ndim) | (st.none() if i else st.nothing()))
        for i, x in enumerate(arguments)
    ]
    rows = [
        [x if axis is None else x * scale for x, axis in zip(arguments, axes, strict=True)]
        for scale in (1, 0.5, -0.7)
    ]
    stacked = [
        rows[0][i] if axis is None else np.stack([row[i] for row in rows], axis)
        for i, axis in enumerate(axes)
    ]
    mapped = mm.vmap(lambda *x: program(mm, *x)[0], axes, -1)
    assert_on_every_replica(
        mapped(*place(data, stacked)), np.stack([program(np, *row)[0] for row in rows], -1)
    )
    each = [mm.grad(lambda *x: program(mm, *x)[0].sum())(*row) for row in rows]
    assert_on_every_replica(mm.grad(lambda *x: mapped(*x).sum())(*stacked), np.stack(each, axes[0]))
