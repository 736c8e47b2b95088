"""A two-layer network whose weights are packed once, in the layout that its kernels read."""

import numpy as np

import meshmul as mm


def network(x: mm.Array, weights: dict[str, mm.Array]) -> mm.Array:
    hidden = mm.gelu(x @ weights["up"].T + weights["bias"])
    return hidden @ weights["down"].T + x


rng = np.random.default_rng(0)
shapes = {"up": (1024, 256), "bias": (1024,), "down": (256, 1024)}
stored = {name: rng.normal(0, 0.05, shape).astype("float32") for name, shape in shapes.items()}
x = rng.normal(size=(16, 256)).astype("float32")

# AUTO leaves the weights' layouts to the compiler, which then reports its choice.
compiled = (
    mm.jit(network, in_shardings=(None, mm.Format(mm.Layout.AUTO))).lower(x, stored).compile()
)
(_, formats), _ = compiled.input_formats
weights = mm.device_put(stored, formats)
print(compiled.explain())

unpacked = network(mm.device_put(x), mm.device_put(stored))
np.testing.assert_allclose(compiled(x, weights), unpacked, atol=1e-4)
print("packed as", weights["up"].format.layout)
