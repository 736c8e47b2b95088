"""Trains a small network on a 2x2 mesh: the batch split one way, and the hidden units the other."""

import numpy as np

import meshmul as mm

Weights = list[mm.Array]


def loss(weights: Weights, x: mm.Array, y: mm.Array) -> mm.Array:
    first, bias, second = weights
    return ((mm.tanh(x @ first + bias) @ second - y) ** 2).mean()


def step(weights: Weights, x: mm.Array, y: mm.Array) -> tuple[Weights, mm.Array]:
    value, gradients = mm.value_and_grad(loss)(weights, x, y)
    return [w - 0.1 * g for w, g in zip(weights, gradients, strict=True)], value


mm.set_cpu_devices(4)
mesh = mm.make_mesh((2, 2), ("data", "model"))


def split(*axes: str | None) -> mm.NamedSharding:
    return mm.NamedSharding(mesh, mm.PartitionSpec(*axes))


rng = np.random.default_rng(0)
x = mm.device_put(rng.normal(size=(256, 8)).astype("float32"), split("data"))
y = mm.sin(x @ rng.normal(0, 0.3, (8, 2)).astype("float32"))
shardings = [split(None, "model"), split("model"), split("model")]
weights = mm.device_put(
    [rng.normal(0, 0.2, shape).astype("float32") for shape in [(8, 64), (64,), (64, 2)]], shardings
)

# Each step's new weights take over the memory of the old.
train = mm.jit(step, out_shardings=(shardings, None), donate_argnums=0)
for number in range(301):
    weights, value = train(weights, x, y)
    if number % 100 == 0:
        print(f"step {number}: loss {value:.4f}")
