"""The bytes that the partitioner would move for one large product. Nothing is run."""

import re

import meshmul as mm
from meshmul import PartitionSpec as P

SIDE = 65536
# With a third axis, K is split too, and each array is still stored only once.
SPECS = {2: [P("x", "y")] * 3, 3: [P("x", ("z", "y")), P(("z", "x"), "y"), P("x", ("y", "z"))]}


def received_by_each(shape: tuple[int, ...]) -> float:
    mesh = mm.make_mesh(shape, tuple("xyz"[: len(shape)]), devices=mm.devices("cpu"))
    a, b, c = (mm.NamedSharding(mesh, spec) for spec in SPECS[len(shape)])
    operands = (mm.ShapeDtypeStruct((SIDE, SIDE), "float32", sharding) for sharding in (a, b))
    plan = mm.jit(mm.matmul, out_shardings=c).lower(*operands).compile().explain()
    return int(re.findall(r"(\d+) bytes between devices", plan)[-1]) / mesh.size


def main() -> None:
    mm.set_cpu_devices(4096)
    print("| Devices | 2D mesh | MB | 3D mesh | MB | Lower bound, MB |\n|---|---|---|---|---|---|")
    for flat, side in (((2, 4), 2), ((8, 8), 4), ((16, 32), 8), ((64, 64), 16)):
        count = side**3
        bound = 4 * 3 * SIDE**2 * (count ** (-2 / 3) - 1 / count)
        cells = [
            f"{'x'.join(map(str, shape))} | {received_by_each(shape) / 1e6:,.0f}"
            for shape in (flat, (side,) * 3)
        ]
        print(f"| {count:,} | {' | '.join(cells)} | {bound / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
