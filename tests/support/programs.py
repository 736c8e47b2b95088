"""Random programs that run on NumPy and on meshmul."""

import numpy as np
from hypothesis import strategies as st

import meshmul as mm

sizes = st.sampled_from([1, 2, 3, 4, 5, 8])


def formats(rank):
    @st.composite
    def draw_format(draw):
        shape = draw(st.sampled_from([(2, 2, 2)] * 4 + [(4, 2, 1), (1, 1, 8)]))
        entries = [[] for _ in range(rank)]
        for name in draw(st.permutations("xyz")):
            if rank and draw(st.booleans()):
                entries[draw(st.integers(0, rank - 1))].append(name)
        sharding = mm.NamedSharding(mm.make_mesh(shape, tuple("xyz")), mm.PartitionSpec(*entries))
        tiles = draw(st.lists(st.lists(st.integers(1, 4), max_size=rank), max_size=2))
        return mm.Format(mm.Layout(draw(st.permutations(range(rank))), tiles), sharding)

    return draw_format()


def draw_step(data, shapes):
    """Returns a function of (library, values) that makes one more value from the others."""
    i, j = (
        len(shapes) - 1 - data.draw(st.integers(0, min(len(shapes) - 1, 2))),
        data.draw(st.integers(0, len(shapes) - 1)),
    )
    shape, rank = shapes[i], len(shapes[i])
    kind = data.draw(
        st.sampled_from(
            [
                "unary",
                "binary",
                "binary",
                "einsum",
                "einsum",
                "reduce",
                "transpose",
                "reshape",
                "constrain",
                "broadcast",
                "diagonal",
            ]
        )
    )
    if kind == "binary":
        name = data.draw(st.sampled_from(["add", "subtract", "multiply", "divide", "maximum"]))
        order = data.draw(st.permutations(range(rank)))
        fits = all(
            x == y or 1 in (x, y) for x, y in zip(shape[::-1], shapes[j][::-1], strict=False)
        )
        is_symmetric = tuple(shape[x] for x in order) == shape

        def binary(xp, v):
            x, y = v[i], v[j] if fits else v[i].transpose(order) if is_symmetric else 0.3
            return {
                "add": lambda: x + y,
                "subtract": lambda: y - x,
                "multiply": lambda: x * y,
                "divide": lambda: x / (2 + y * y),
                "maximum": lambda: xp.maximum(x, y + 0.01),
            }[name]()

        return binary
    if kind == "einsum":
        lhs, rhs = "abcdef"[:rank], ""
        for size, fresh in zip(shapes[j], "ABCDEF", strict=False):
            matches = [
                x
                for x, n in zip(lhs, shape, strict=True)
                if x not in rhs and (n == size or 1 in (n, size))
            ]
            rhs += data.draw(st.sampled_from([*matches, *matches, fresh]))
        labels = data.draw(st.permutations(sorted(set(lhs + rhs))))
        spec = f"{lhs},{rhs}->{''.join(labels[: data.draw(st.integers(0, 3))])}"
        return lambda xp, v: xp.einsum(spec, v[i], v[j]) / 4
    if kind == "reduce":
        name = data.draw(st.sampled_from(["sum", "mean", "max"]))
        axes = tuple(x for x in range(rank) if data.draw(st.booleans()))
        keep = data.draw(st.booleans())
        return lambda xp, v: getattr(xp, name)(v[i], axes, keepdims=keep)
    if kind == "transpose":
        order = data.draw(st.permutations(range(rank)))
        return lambda xp, v: xp.transpose(v[i], order)
    if kind == "reshape":
        options = [(-1,), shape[::-1], (*shape[:1], -1), (-1, *shape[-1:])]
        target = data.draw(st.sampled_from(options + [(2, -1)] * int(np.prod(shape) % 2 == 0)))
        return lambda xp, v: xp.reshape(v[i], target)
    if kind == "constrain":
        format = data.draw(formats(rank))
        return lambda xp, v: mm.with_sharding_constraint(v[i], format) if xp is mm else v[i]
    if kind == "broadcast" and rank < 4:
        return lambda xp, v: xp.broadcast_to(v[i], (3, *shape))
    if kind == "diagonal" and rank > 1 and shape[0] == shape[-1]:
        return lambda xp, v: xp.einsum("i...i->...i", v[i])
    name = data.draw(st.sampled_from(["tanh", "sin", "cos", "exp", "relu", "gelu"]))
    if name == "relu":
        return lambda xp, v: mm.relu(v[i] - 0.01) if xp is mm else np.maximum(v[i] - 0.01, 0)
    if name == "gelu":
        return lambda xp, v: (
            mm.gelu(v[i])
            if xp is mm
            else v[i] * (1 + np.tanh((2 / np.pi) ** 0.5 * (v[i] + 0.044715 * v[i] ** 3))) / 2
        )
    return lambda xp, v: getattr(xp, name)(xp.sin(v[i]))


def draw_program(data):
    """Returns a function of (library, *arguments) with two results, and its arguments."""
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    pool = st.sampled_from(data.draw(st.lists(sizes, min_size=2, max_size=3)))
    arguments = [
        rng.uniform(-1, 1, data.draw(st.lists(pool, max_size=3)))
        for _ in range(data.draw(st.integers(1, 3)))
    ]
    values, steps = list(arguments), []
    for _ in range(data.draw(st.integers(1, 7))):
        steps.append(draw_step(data, [x.shape for x in values]))
        values.append(np.asarray(steps[-1](np, values)))
    other = data.draw(st.integers(0, len(values) - 1))

    def program(xp, *arguments):
        values = list(arguments)
        for step in steps:
            values.append(step(xp, values))
        return values[-1], values[other]

    return program, arguments
