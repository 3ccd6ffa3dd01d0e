"""tk.emulate against eager PyTorch in float64."""

import random
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import toolkit as tk
from tests.emulator import lowerings
from tests.emulator.test_interpreter import apply, plus
from toolkit.emulator.errors import EmulationError, OutOfBounds
from toolkit.errors import ToolkitWarning
from toolkit.library import jagged_to_padded_dense, tanh_approx


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wide(*tensors):
    return [t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in tensors]


def close(actual, expected, tolerance=1e-4):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


STEPS = [
    *(lambda a, b, f=f: f(a) for f in (torch.tanh, torch.erf, torch.atan, torch.cos, F.gelu, F.silu, F.softplus)),
    *(torch.add, torch.mul, torch.maximum, torch.atan2, lambda a, b: a / (b * b + 1)),
    lambda a, b: torch.where(b > 0, a, a.abs().log1p()),
    lambda a, b: a.softmax(-1) + b,
    lambda a, b: a.log_softmax(0),
    lambda a, b: F.layer_norm(a + b, a.shape[-1:], eps=0.1),
    lambda a, b: a - b.mean(0) * a.amax(1, keepdim=True),
    lambda a, b: a * b.var(0, correction=0),
    lambda a, b: a.cumsum(1) / a.shape[1],
    lambda a, b: a.flip(0).roll(2, 1),
    lambda a, b: F.pad(a, (1, 0), value=0.5)[:, :-1] * b,
    lambda a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b: a[b.argmax(1) % len(a)],
    lambda a, b: a.index_add(0, b.argmin(1) % len(a), b),
]


def random_program(rng):
    steps = rng.choices(STEPS, k=3)

    def program(a, b):
        for step in steps:
            a = step(a, b)
        return a

    shape = rng.choice([1, 3, 17]), rng.choice([2, 33, 128, 1500])
    a, b = torch.randn(shape), torch.randn(shape[::-1]).T if rng.random() < 0.5 else torch.randn(shape)
    return program, a.requires_grad_(), b


@pytest.mark.parametrize(
    ("seed", "target", "config"),
    [
        pytest.param(0, "h100", None, marks=pytest.mark.contract),
        (1, "a100", {"XBLOCK": 4, "R0_BLOCK": 64}),
        (2, "mi300x", -1),
    ],
)
def test_random_programs_agree_with_eager(seed, target, config):
    rng = random.Random(seed)
    programs, first, second = zip(*(random_program(rng) for _ in range(2 if seed == 0 else 7)), strict=True)

    def every(first, second):
        return [program(first[i], second[i]) for i, program in enumerate(programs)]

    exact = wide(*first)
    expected = every(exact, wide(*second))
    sum(y.sum() for y in expected).backward()
    close(tk.emulate(every, first, second, target=target, config=config, backward=True), expected)
    close([a.grad for a in first], [a.grad for a in exact], 1e-3)


def test_a_wide_range_of_inductors_kernels():
    def kinds(x, long, edges, counts):
        return (
            *torch.var_mean(long, 1),
            long.sum(),
            long.flatten().cumsum(0) / 100,
            long.softmax(1),
            (long > 4).any(1),
            *x.sort(1),
            *x.max(0),
            x.logcumsumexp(1),
            torch.bucketize(x, edges),
            *x.frexp(),
            x.abs().lgamma() + x.asinh() * x.round(),
            (counts // 3) % 5 - (counts >> 1),
            F.avg_pool2d(x[None], 2),
        )

    args = torch.randn(6, 20), torch.randn(2, 20000), torch.linspace(-1, 1, 9), torch.randint(-50, 50, (70,))
    close(tk.emulate(kinds, *args), kinds(*wide(*args)))


def test_narrow_dtypes_round_as_eager_does():
    def narrow(x, y):
        return x + y, (x.float() * 3).to(torch.float8_e4m3fn), y.half() * 2, x.to(torch.int8)

    x, y = torch.randn(2, 300).bfloat16() * 9
    for ours, theirs in zip(tk.emulate(narrow, x, y), narrow(x, y), strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours.float(), theirs.float())


def test_matmul_templates_and_cooperative_reductions(capsys):
    a, b, long = torch.randn(50, 70).bfloat16(), torch.randn(70, 40).bfloat16(), torch.randn(1 << 16)
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    options |= {"triton.cooperative_reductions": True, "triton.force_cooperative_reductions": True}

    def config(name, candidates):
        print(name.split("_")[1], "RSPLIT" in candidates[0])
        return {}

    product, total = tk.emulate(lambda a, b, x: ((a @ b).relu(), x.sum()), a, b, long, options=options, config=config)
    close(product, (a.double() @ b.double()).relu(), 1e-2)
    close(total, long.double().sum())
    assert {"tem False", "unk True"} <= set(capsys.readouterr().out.splitlines())


def test_flex_attention_with_an_asm_op_forward_and_backward():
    q, k, v = (torch.randn(1, 2, 100, 16, requires_grad=True) for _ in range(3))
    out = tk.emulate(flex_attention, q, k, v, score_mod=lambda s, b, h, i, j: 2 * tanh_approx(s), backward=True)
    a, b, c = wide(q, k, v)
    expected = (2 * torch.tanh(a @ b.mT / 4)).softmax(-1) @ c
    expected.sum().backward()
    close([out, q.grad, k.grad, v.grad], [expected, a.grad, b.grad, c.grad])


def test_a_module_trains_as_under_torch_compile():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.25))
    twin, source = torch.nn.BatchNorm1d(8), torch.randn(500, 8, requires_grad=True)
    out, weights = tk.emulate(model, source * 2), torch.randn(500, 8)
    kept = out != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.03)
    expected = twin(source * 2) * kept / 0.75
    close([out, model[0].running_var], [expected, twin.running_var])
    wanted = torch.autograd.grad(expected, [source, twin.weight], weights)
    out.backward(weights)
    close([source.grad, model[0].weight.grad], wanted)
    assert model[0].num_batches_tracked == 1


def test_a_backward_pass_inside_the_function_leaves_its_gradient():
    x = torch.randn(7, requires_grad=True)
    tk.emulate(lambda x: x.sin().sum().backward(), x)
    close(x.grad, x.detach().cos())


def test_a_gradient_is_refused_once_the_function_has_changed():
    scale = torch.tensor([2.0], requires_grad=True)
    out = tk.emulate(lambda x: (x * scale).sin(), torch.randn(5))
    scale.data += 1
    with pytest.raises(EmulationError, match="has changed since"):
        out.sum().backward()


@torch.library.custom_op("planted::opaque_double", mutates_args=())
def opaque_double(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    apply[(2,)](x, x, out, len(x), plus)
    return out


opaque_double.register_fake(torch.empty_like)


@pytest.mark.contract
def test_raw_lowerings_hand_written_kernels_mutation_and_containers():
    def fn(x, *, into):
        out = torch.empty_like(x)
        apply[(2,)](x, into, out, 100, plus)
        return {"same": into.mul_(3), "rest": (lowerings.shift(out) + opaque_double(x), 7)}

    x, whole = torch.randn(100), torch.ones(101)
    into = whole[1:]
    result = tk.emulate(fn, x, into=into)
    assert result["same"] is into and whole.tolist() == [1] + [3] * 100
    close(result["rest"], (lowerings.shifted(x + 1) + 2 * x, 7))


@pytest.mark.contract
@triton.jit
def shifted(x, bias, out):
    at = tl.arange(0, 8)
    values = tl.load(x + at)
    if bias is not None:
        values += tl.load(bias + at)
    tl.store(out + at, values)


@pytest.mark.contract
def test_none_reaches_a_hand_written_kernel_as_none():
    def f(x, bias):
        plain, biased = torch.empty_like(x), torch.empty_like(x)
        shifted[(1,)](x, None, plain)
        shifted[(1,)](x, bias, biased)
        return plain, biased

    x, bias = torch.randn(8), torch.randn(8)
    assert_close(tk.emulate(f, x, bias), (x, x + bias))


def test_a_stray_load_of_a_raw_lowering_raises():
    says = r"(?s)kernel triton_poi_fused_no_mask_0, .*in_ptr0\[15\] is outside.*line \d+: tmp\d+ = tl\.load\(in_ptr0"
    with pytest.raises(OutOfBounds, match=says):
        tk.emulate(lowerings.no_mask, torch.randn(3, 5))


@pytest.mark.parametrize(("count", "offsets"), [(5, [0, 2, 8]), (0, [0, 2]), (5, [7, 9])])
def test_offsets_past_the_values_raise_and_name_the_op(count, offsets):
    with pytest.raises(tk.ToolkitError, match="jagged_to_padded_dense: "):
        tk.emulate(jagged_to_padded_dense, torch.randn(count, 2), torch.tensor(offsets), 6)


def test_the_config_that_is_chosen_is_the_one_that_runs():
    with pytest.raises(OutOfBounds, match=r"In program \(62, 0, 0\)"):
        tk.emulate(lowerings.no_mask, torch.randn(1000), config={"triton_poi_fused_no_mask_0": {"XBLOCK": 16}})
    with pytest.raises(tk.ToolkitError, match="No kernel has the setting or name 'XBLOK'. There are: XBLOCK"):
        tk.emulate(torch.sin, torch.randn(9), config={"XBLOK": 16})


def test_running_no_kernel_is_said():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tk.emulate(lambda x: x.T, torch.randn(2, 3))
    assert "launches no Triton kernel" in "".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("args", "options", "says"),
    [
        ((3, torch.ones(2)), {}, "cannot be called"),
        ((torch.sin, torch.ones(2, device="meta")), {}, "Meta tensors have no values"),
        ((torch.sin, torch.ones(2)), {"target": "h1000"}, "no target"),
        ((torch.sin, torch.ones(2)), {"config": "fast"}, "config is a str"),
        ((torch.sin, torch.ones(2)), {"bounds": None}, "bounds is None"),
    ],
)
def test_bad_input_is_refused(args, options, says):
    with pytest.raises(tk.ToolkitError, match=says):
        tk.emulate(*args, **options)


@pytest.mark.gpu
def test_the_gpu_gives_what_the_emulator_gives():
    def fn(x, y):
        scaled = (x * y * 200).to(torch.float8_e4m3fn).float()
        return scaled, (x * y).bfloat16(), x.argmax(1), x.softmax(1), (x * 1e9).int()

    x, y = torch.randn(2, 37, 300, device="cuda")
    ours, theirs = tk.emulate(fn, x, y), torch.compile(fn)(x, y)
    assert_close(ours, theirs, check_device=False, rtol=2e-6, atol=0)


@pytest.mark.parametrize("offset", [2, 8])
def test_a_storage_in_a_mapped_file_is_aligned_as_on_a_gpu(offset):
    def mapped(values):
        return torch.frombuffer(bytearray(4096), dtype=values.dtype, offset=offset, count=len(values)).copy_(values)

    weight, total, x = torch.nn.Parameter(mapped(torch.randn(32))), mapped(torch.ones(32)), torch.randn(4, 32)
    got = tk.emulate(lambda x: (total.add_(x[0]), x * weight)[1], x, backward=True)
    torch.testing.assert_close((got, weight.grad, total), (x * weight, x.sum(0), 1 + x[0]))


def test_scalars_on_the_cpu_are_passed_by_value():
    def scaled(x, scalars):
        return [x * scalar.cpu() for scalar in scalars]

    floats = [torch.tensor(2.5, dtype=dtype) for dtype in (torch.float64, torch.float32, torch.half, torch.bfloat16)]
    x, scalars = torch.randn(5), [torch.tensor(3), torch.tensor(-7, dtype=torch.int32), torch.tensor(True), *floats]
    torch.testing.assert_close(tk.emulate(scaled, x, scalars), scaled(x, scalars))


def test_a_load_that_inductor_drops_changes_no_result():
    def loss(logits, labels):
        shifted = torch.nn.functional.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
        return torch.nn.functional.cross_entropy(logits.view(-1, 50), shifted.view(-1))

    logits, labels = torch.randn(1, 6, 50), torch.randint(50, (1, 6))
    with warnings.catch_warnings(action="ignore"):  # not every torch generates the stray load
        got = tk.emulate(loss, logits, labels, bounds="warn")
    torch.testing.assert_close(got, loss(logits.double(), labels).float())


def test_an_exported_module_is_emulated_though_its_graph_holds_fake_tensors():
    norm, x = torch.nn.LayerNorm(8), torch.randn(2, 8)
    assert_close(tk.emulate(torch.export.export(norm, (x,)).module(), x), norm(x))


def test_an_objects_tensors_come_back_and_its_other_attributes_get_a_warning():
    def append(cache, x):
        cache.values[cache.length] = x.sum()
        cache.length += 1
        return cache

    cache = types.SimpleNamespace(values=torch.zeros(3), length=1)
    with pytest.warns(ToolkitWarning, match="SimpleNamespace.length"):
        returned = tk.emulate(append, cache, torch.ones(4))
    assert (cache.values.tolist(), cache.length) == ([0, 4, 0], 1)
    assert returned.values is cache.values and returned.length == 2


def test_a_checkpoint_draws_the_same_attention_dropout_in_both_passes():
    def attend(q, v):
        return torch.nn.functional.scaled_dot_product_attention(q, q, v, dropout_p=0.5).square()

    def step(q, v):
        out = torch.compile(lambda q, v: torch.utils.checkpoint.checkpoint(attend, q, v, use_reentrant=False))(q, v)
        return out.detach(), torch.autograd.grad(out.sum(), v)[0]

    q, v = torch.randn(1, 1, 8, 8), torch.randn(1, 1, 8, 8, requires_grad=True)
    out, gradient = tk.emulate(step, q, v, target="h100")
    # The output is quadratic in v, so Euler's identity holds only if both passes drop the same weights.
    torch.testing.assert_close((gradient * v).sum(), 2 * out.sum())
