"""Ops that update their arguments, alone and on lists."""

import pickle
import warnings

import pytest
import torch

import toolkit as tk
from tests.lowering.harness import Case, check, device_of, each_form, randn, refusal, run
from toolkit import library, ops
from toolkit.compiler.callables import apply
from toolkit.compiler.plan import KernelChoice, Plan
from toolkit.errors import ToolkitWarning
from toolkit.kernels.generated import GeneratedKernel


def momentum(p, m, g, lr: float = 0.1):
    m = 0.9 * m + g
    return p - lr * m, m


sgd = tk.pointwise(momentum, mutates=("p", "m"))


def plain_sgd(p, m, g, lr=0.1):
    m.mul_(0.9).add_(g)
    p.sub_(lr * m)


@tk.define(mutates="window")
def push(x, window):
    last = window.shape[0] - 1
    return tk.compute(window.shape, lambda t, j: ops.masked(t < last, lambda: window[t + 1, j], x[j])), window[0] * x


def plain_push(x, window):
    result = window[0].clone() * x
    window.copy_(torch.cat([window[1:], x[None]]))
    return result


@each_form
def test_arguments_change_as_in_pytorch(form):
    def program(sgd, push):
        def steps(p, m, g, window, lists):
            assert sgd(p[::2], m, g, 0.5) is None
            if sgd is plain_sgd:
                [*map(sgd, *lists)]
            else:
                sgd(*lists)
            return push(g, window)

        return steps

    def tensors(device):
        new = lambda seed, *shape: randn(*shape, grad=False, seed=seed).to(device)
        lists = [[new(seed, *shape) for shape in ((5, 3), (1100,), ())] for seed in range(3)]
        return new(3, 140), new(4, 70), new(5, 70), new(6, 40, 70), lists

    mine, theirs = tensors(device_of(form)), tensors("cpu")
    results = run(form, program(sgd, push), *mine, dynamic=form != "cpp"), program(plain_sgd, plain_push)(*theirs)
    torch.testing.assert_close((results[0], mine), (results[1], theirs), check_device=False)


@pytest.mark.parametrize("form", ["eager", "emulated"])
def test_gradients_flow_through_a_write(form):
    def program(push):
        return lambda x, window: (push(x, copy := window * 2), copy)

    check(form, [Case("push", program(push), program(plain_push), (randn(6), randn(4, 6)))])


@pytest.mark.contract
def test_a_list_is_one_launch_that_allocates_nothing():
    lists = [[torch.empty(n, dtype=torch.bfloat16) for n in (4096, 768, 50)] for _ in range(3)]
    for args in (lists, [each[0] for each in lists]):
        compilation = tk.inspect(sgd, *args, target="h100")
        assert len(compilation.kernels) == 1 and not compilation.extern_calls
        assert "empty_strided_cuda(" not in compilation.graphs[0].wrapper
    [ours], [torchs] = (
        tk.inspect(f, *lists, target="h100").kernels for f in (sgd, lambda *a: torch._foreach_addcmul_(*a))
    )
    assert (ours.config["num_warps"], torchs.config["num_warps"]) == (4, 8)


@pytest.mark.contract
def test_tensors_of_a_list_share_their_code_but_not_their_random_numbers():
    @tk.pointwise(mutates="x")
    def jitter(x, scale):
        return x + scale * ops.rand()

    ours = [torch.zeros(n) for n in (48, 2064, 16, 1040, 7)]
    [*_, kernel] = tk.inspect(jitter, ours, torch.tensor(2.0), target="h100").kernels
    assert 1 < str(kernel.source).count("tl.store") < len(ours) and kernel.registers
    tk.emulate(jitter, ours, torch.tensor(2.0), target="h100")
    values = torch.cat(ours)
    assert len(values.unique()) > 0.99 * len(values) and 0 < values.min() < values.max() < 2
    assert values.mean() == pytest.approx(1, abs=0.05)


def test_a_lists_kernel_is_tuned_over_its_warps_and_not_compiled_again_if_inductors_choice_wins(monkeypatch):
    lists = [[torch.ones(n) for n in (2048, 4096)] for _ in range(3)]
    [tuned] = tk.tune(sgd, *lists, target="h100").kernels
    assert sorted(trial.config["num_warps"] for trial in tuned.trials) == [4, 8]
    monkeypatch.setattr(GeneratedKernel, "fixed", lambda *args: 1 / 0)
    chosen = lambda **config: apply(sgd, Plan(kernels={tuned.key: KernelChoice(tuned.default | config)}))
    with warnings.catch_warnings(action="error", category=ToolkitWarning):
        tk.emulate(chosen(), *lists, target="h100")
    with pytest.warns(ToolkitWarning, match="division by zero"):
        tk.emulate(chosen(num_warps=8), *lists, target="h100")


def test_the_schema_says_what_is_written():
    assert sgd.schema.endswith("(Tensor(a0!) p, Tensor(a1!) m, Tensor g, float lr=0.10000000000000001) -> ()")
    x, window = torch.randn(3), torch.randn(4, 3)
    torch.library.opcheck(push, (x, window))

    class Model(torch.nn.Module):
        def forward(self, x, window):
            return push(x, window)

    exported = torch.export.export(Model(), (x, window))
    batched = lambda x, window: torch.vmap(push)(x[None], window[None])[0]
    forms = exported.module(), exported.run_decompositions().module(), batched, pickle.loads(pickle.dumps(push))
    for form in (*forms, torch.inference_mode()(push)):
        mine, theirs = window.clone(), window.clone()
        torch.testing.assert_close((form(x, mine), mine), (plain_push(x, theirs), theirs))


def test_check_compares_what_is_written():
    args, settings = [torch.randn(9) for _ in range(3)], {"vary": (), "forms": ("eager", "gpu"), "target": "h100"}
    tk.check(sgd, *args, reference=plain_sgd, **settings).assert_ok()
    assert not tk.check(sgd, *args, reference=lambda *a: plain_sgd(*a, 0.2), vary=(), forms="eager").ok


X = torch.ones(3)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: tk.pointwise(momentum, mutates=("p", "lr")), "some of p, m, g, each once"),
        (lambda: tk.pointwise(lambda p, m: p + m, mutates=("p", "m"))(X, X), "one for each that it mutates"),
        (lambda: sgd(X[:1], X, X), "p is a <traced float32 tensor of shape (1,)>, and cannot hold"),
        (lambda: sgd(X.int(), X, X), "cannot hold its new value"),
        (lambda: sgd(1.0, X, X), "it writes to p"),
        (lambda: sgd([X, X], X, X), "m must be a list of 2"),
        (lambda: sgd([X], [X], [X, X]), "g must be a list of 1"),
        (lambda: tk.pointwise(lambda p: sgd(p, p, p))(X), "a definition cannot call it"),
    ],
)
def test_a_wrong_write_is_refused(call, advice):
    assert advice in refusal(call) and X.tolist() == [1, 1, 1]


@each_form
def test_adamw_follows_torchs(form):
    device = device_of(form)
    params = [randn(*shape, grad=False).to(device) for shape in ((5, 30), (7,))]
    theirs = [p.double().cpu() for p in params]
    optimizer = torch.optim.AdamW(theirs, lr=0.1, betas=(0.8, 0.99), weight_decay=0.3)
    moments = [[torch.zeros_like(p) for p in params] for _ in range(2)]
    update = lambda *args: library.adamw_step(*args, 0.1, 0.8, 0.99, weight_decay=0.3)
    for step in (1, 2):
        for p in theirs:
            p.grad = randn(*p.shape, grad=False, seed=step).double()
        optimizer.step()
        grads = [p.grad.float().to(device) for p in theirs]
        run(form if step == 2 else "eager", update, params, *moments, grads, torch.tensor(step, device=device))
    torch.testing.assert_close(params, [p.float() for p in theirs], check_device=False)


def test_adamw_keeps_steps_that_bfloat16_would_round_away():
    torch.manual_seed(0)
    count, lr = 20_000, 1e-3
    p, m, v, g = (torch.full((count,), value, dtype=torch.bfloat16) for value in (1.5, 0, 0, 1))
    library.adamw_step(p, m, v, g, 1, lr, weight_decay=0.0)
    for tensor, exact, spacing in ((p, 1.5 - lr, 2**-7), (m, 0.1, 2**-11), (v, 0.001, 2**-17)):
        assert abs(tensor.double().mean() - exact) < 4 * spacing / 2 / count**0.5
