"""The PyTorch drop-in, against PyTorch's own kernels."""

import copy
import gc
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import meshmul as mm

torch = pytest.importorskip("torch")
from meshmul._dropin import has_matrix_units  # noqa: E402

TYPES = [torch.float32, torch.float64]
TYPES += [] if has_matrix_units() else [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    torch.manual_seed(0)
    yield
    mm.torch.uninstall()


def whole(*shape, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return torch.randint(-2, 3, shape).to(dtype)


def check(program, products):
    expected = program()
    with mm.torch.installed():
        before = mm.torch.stats().taken
        result = program()
        assert mm.torch.stats().taken - before == products
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert not isinstance(result, torch.Tensor) or result.stride() == expected.stride()


@pytest.mark.parametrize("dtype", TYPES)
def test_every_form(dtype):
    a, b, c = (whole(*shape, dtype=dtype) for shape in ((3, 7, 9), (3, 9, 5), (3, 7, 5)))
    for name, operands in {"mm": (a[0], b[0]), "bmm": (a, b), "mv": (a[0], b[0, :, 1])}.items():
        function = getattr(torch, name)
        check(lambda: function(*operands), 1)  # noqa: B023
        out = torch.empty_like(function(*operands))
        check(lambda: function(*operands, out=out).clone(), 1)  # noqa: B023
    adding = {"addmm": (c[0], a[0], b[0]), "baddbmm": (c, a, b)}
    for name, (x, *pair) in (adding | {"addmv": (c[0, :, 0], a[0], b[0, :, 0])}).items():
        function = getattr(torch, name)
        check(lambda: function(x, *pair, beta=2, alpha=-1), 1)  # noqa: B023
        check(lambda: function(x[..., :1], *pair), 1)  # noqa: B023
        check(lambda: function(x * torch.nan, *pair, beta=0), 1)  # noqa: B023
        check(lambda: function(x, *pair, out=x.clone()), 1)  # noqa: B023
        check(lambda: getattr(x.clone(), name + "_")(*pair, beta=3), 1)  # noqa: B023
    check(lambda: torch.dot(a[0, 0], b[0, :, 0]), 1)
    check(lambda: torch.dot(a[0, 0], a[0, 1], out=torch.empty((), dtype=dtype)), 1)
    check(lambda: a.mT[:, ::2] @ c[0].expand(3, 7, 5), 1)
    check(lambda: torch.einsum("bij,bjk->kib", a, b), 1)
    check(lambda: a[0, :, :0] @ b[0, :0], 1)
    check(lambda: a[0, :0] @ b[0], 1)


@pytest.mark.parametrize("dtype", TYPES)
def test_autograd_vmap_and_threads(dtype):
    layer = torch.nn.Linear(9, 5, dtype=dtype)
    layer.load_state_dict({"weight": whole(5, 9), "bias": whole(5)})
    x = whole(4, 3, 9, dtype=dtype).requires_grad_()
    check(lambda: torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()]), 3)
    check(lambda: torch.vmap(torch.mm)(x, x.mT), 1)
    with ThreadPoolExecutor(4) as pool:
        check(lambda: list(pool.map(layer, [x] * 12)), 12)


def test_a_large_product_on_torchs_threads():
    a, b = whole(300, 200), whole(200, 400)
    check(lambda: torch.addmm(b[0], a, b), 1)


def test_what_is_declined_behaves_as_before():
    a, x = whole(4, 4), whole(4, 4, dtype=torch.int64)
    before = mm.torch.stats().declined
    check(lambda: x @ x, 0)
    check(lambda: (a + 1j).conj() @ (a + 1j), 0)
    check(lambda: torch.mm(a, a, out=torch.empty(0)), 0)
    check(lambda: torch.addmm(a, a * torch.nan, a, alpha=0), 0)
    assert sum(mm.torch.stats().declined.values()) == sum(before.values()) + 4
    assert any("type" in reason for reason in mm.torch.stats().declined)
    faults = [
        lambda: a @ a[:3],
        lambda: torch.mm(a, a.double()),
        lambda: torch.mm(a, a[0]),
        lambda: torch.addmm(a[:3], a, a),
        lambda: a[0].clone().addmm_(a, a),
        lambda: torch.bmm(a[None], a.expand(2, 4, 4)),
        lambda: torch.dot(a[0], a[0, :2]),
    ]
    for fault in faults:
        with pytest.raises(RuntimeError) as stock:
            fault()
        with mm.torch.installed(), pytest.raises(RuntimeError) as ours:
            fault()
        assert str(ours.value) == str(stock.value)


def test_installing_nests_and_reverses():
    a = whole(3, 3)
    mm.torch.install()
    mm.torch.install()
    with mm.torch.installed():
        pass
    before = mm.torch.stats().taken
    a @ a
    mm.torch.uninstall()
    a @ a
    assert mm.torch.stats().taken == before + 1


def small_model(dtype=torch.float32):
    model = torch.nn.Sequential(torch.nn.Linear(70, 130), torch.nn.Linear(130, 9, bias=False))
    model.load_state_dict({key: whole(*x.shape) for key, x in model.state_dict().items()})
    return model.to(dtype).eval()


def by_hand(model, x):
    first, second = (layer.weight.detach().double() for layer in model)
    hidden = ((x.double()[:, None] * first).sum(2) + model[0].bias.detach()).to(x.dtype)
    return (hidden.double()[:, None] * second).sum(2).to(x.dtype)


def packed_calls_of(model, x):
    before = mm.torch._packed_calls()
    with torch.no_grad():
        result = model(x)
    count = mm.torch._packed_calls() - before
    assert torch.equal(result, by_hand(copy.deepcopy(model), x))
    return count


@pytest.mark.parametrize("dtype", TYPES)
def test_packed_weights_are_used(dtype):
    model = mm.torch.pack_weights(small_model(dtype))
    for rows in (1, 16, 50):
        assert packed_calls_of(model, whole(rows, 70, dtype=dtype)) == 2


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[0].weight.data.add_(1),
    "through a view": lambda model: model[0].weight.data[3, ::2].zero_(),
    "through numpy": lambda model: model[0].weight.detach().numpy().fill(1),
    "through dlpack": lambda model: torch.from_dlpack(model[0].weight.detach()).fill_(1),
    "new data": lambda model: setattr(model[0].weight, "data", whole(130, 70)),
    "loading": lambda model: model.load_state_dict(small_model().state_dict()),
    "as out": lambda model: torch.mm(whole(130, 2), whole(2, 70), out=model[0].weight.data),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_never_stale(change):
    model, x = mm.torch.pack_weights(small_model()), whole(4, 70)
    with torch.no_grad():
        CHANGES[change](model)
    assert packed_calls_of(model, x) < 2
    assert packed_calls_of(mm.torch.pack_weights(model), x) == 2


def test_an_older_alias_cannot_make_it_stale():
    model = small_model()
    alias = model[0].weight.detach().numpy()
    mm.torch.pack_weights(model)
    alias[:] = 1
    assert packed_calls_of(model, whole(4, 70)) == 2


def test_a_packed_model_saves_loads_and_trains():
    model, x = mm.torch.pack_weights(small_model()), whole(4, 70)
    for saved in (model, model.state_dict()):
        file = io.BytesIO()
        torch.save(saved, file)
        file.seek(0)
        loaded, fresh = torch.load(file, weights_only=False), small_model()
        fresh.load_state_dict(loaded.state_dict() if saved is model else loaded)
        assert torch.equal(fresh(x), model(x))
    optimizer = torch.optim.SGD(mm.torch.pack_weights(model).parameters(), lr=1)
    model(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model(x), by_hand(model, x))


def test_packed_weights_die_with_their_model():
    gc.collect()
    before = len(mm.torch._packed)
    model = mm.torch.pack_weights(mm.torch.pack_weights(small_model()))
    assert len(mm.torch._packed) == before + 2
    del model
    gc.collect()
    assert len(mm.torch._packed) == before


@pytest.mark.parametrize("host", ["torch", "jax"])
def test_without_a_compiler_there_is_one_warning(host, tmp_path):
    pytest.importorskip(host)
    script = f"""if True:
        import sys, meshmul
        assert "torch" not in sys.modules and "jax" not in sys.modules
        import {host}
        meshmul.{host}.install(), meshmul.{host}.install(), meshmul.{host}.uninstall()
        x = {"torch" if host == "torch" else "jax.numpy"}.ones((99, 99))
        assert (x @ x)[0, 0] == 99 and meshmul.{host}.stats().taken == 0
    """
    settings = {"CXX": "no-such-compiler", "MESHMUL_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", script]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("needs a C++ compiler") == 1


def test_the_self_check(monkeypatch):
    monkeypatch.setattr(mm.torch._switch, "_self_check", mm.torch._self_check)
    with mm.torch.installed():
        assert mm.torch._switch.is_on
    monkeypatch.setattr(mm.torch._switch, "_self_check", mm.torch._self_check)
    monkeypatch.setattr(mm.torch._switch, "failure", None)
    monkeypatch.setattr(torch, "equal", lambda *_: False)
    with pytest.warns(RuntimeWarning, match="self-check"):
        mm.torch.install()
    check(lambda: torch.eye(3) @ torch.eye(3), 0)
