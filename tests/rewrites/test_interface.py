"""Names, saved variants, your own rewrites, the float64 twin, and what the real compiler makes of the variants."""

import ast
import re

import pytest
import torch
import torch.nn.functional as F

from tests.rewrites.harness import LOOPED, Case, capture, load
from toolkit._seam.inductor import autotuners
from toolkit._seam.triton.binaries import output_of
from toolkit.autotune import rewrites
from toolkit.autotune.rewrites import Kernel, accesses, index, match, need, symbol, text
from toolkit.autotune.rewrites.kernel import REWRITES
from toolkit.emulator.errors import EmulationError
from toolkit.emulator.launching import run_generated
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.kernels import binaries


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


CASES = {
    "odd": Case(lambda x: x.softmax(-1), (meta(9, 2003),), options=LOOPED),
    "huge": Case(lambda x: x.softmax(-1), (meta(70000, 50257),)),
    "gelu": Case(lambda x, b: F.gelu(x + b, approximate="tanh"), (meta(4, 1024), meta(1024))),
    "groups": Case(  # past 32,768 elements a group, where every torch keeps a running variance
        lambda x: torch.var_mean(x.unflatten(1, (8, 10)), (2, 3, 4)),
        (meta(2, 80, 64, 64).contiguous(memory_format=torch.channels_last),),
    ),
    "odd_size": Case(lambda x: x * 3, (meta(5001),)),
    "padded": Case(lambda x: x[:, :2003].sum(-1), (meta(9, 2048),), options=LOOPED),
    "bits": Case(lambda x: (x * 2).view(torch.int32) + 1, (meta(64, dtype=torch.float32),)),
    "unpack": Case(lambda n: (n | 1).view(torch.float32) / 3, (torch.ones(64, dtype=torch.int32),)),
    "double": Case(lambda x: x.softmax(-1), (meta(9, 2003, dtype=torch.float64),), options=LOOPED),
}


@pytest.fixture(scope="module")
def kernels():
    return {name: found[0] for name, found in capture(CASES).items()}


@pytest.fixture
def own_rewrites():
    before = dict(REWRITES)
    yield
    REWRITES.clear()
    REWRITES.update(before)


def widths(kernel, names, **config):
    """The widths of the loads and of the stores in a variant's PTX."""
    variant = rewrites.rebuild(*kernel, names)
    compiled = autotuners.compile_config(load(variant.source, kernel[1]), {**variant.seeds[0], **config})
    found = list(binaries.memory_instructions(binaries.assembly(output_of(compiled))))
    return [{access.width_bytes for access in found if access.kind == kind} for kind in ("load", "store")]


@pytest.mark.contract
def test_triton_proves_peeled_rows_aligned(kernels):
    assert widths(kernels["odd"], []) == [{2}, {2}]
    assert widths(kernels["odd"], ["block_max", "peel_rows", "row_reciprocal", "quick_exp"]) == [{2, 16}, {2, 16}]


@pytest.mark.contract
def test_joined_channels_and_uniform_blocks_load_16_bytes(kernels):
    assert max(widths(kernels["groups"], ["shared_count"])[0]) < 16
    assert widths(kernels["groups"], ["join_channels"], XBLOCK=4)[0] == {16}
    assert widths(kernels["gelu"], ["uniform_index", "quick_tanh"]) == [{16}, {16}]


@pytest.mark.parametrize(("name", "step"), [("odd_size", "whole_blocks"), ("padded", "peel_rows")])
def test_an_odd_end_no_longer_narrows_every_load(kernels, name, step):
    assert widths(kernels[name], [])[0] == {2}
    assert widths(kernels[name], [step])[0] == {2, 16}


def test_no_variant_asserts_an_alignment(kernels):
    for kernel in kernels.values():
        for variant in rewrites.variants(*kernel, approximate=True):
            assert not re.search("multiple_of|max_contiguous|max_constancy|assume", variant.source)


def test_indices_past_32_bits_stay_wide(kernels):
    source = rewrites.rebuild(*kernels["huge"], ["block_max", "peel_rows"]).source
    lanes = re.findall(r"r0_lane\w* = .*", source)
    assert lanes and all(line.endswith(".to(tl.int64)") for line in lanes)
    assert 16 in widths(kernels["huge"], ["block_max", "peel_rows"])[0]


def test_unaligned_pointers_are_not_peeled(kernels):
    source, name = kernels["odd"]
    source = source.replace("'tt.divisibility', 16", "'tt.divisibility', 2")
    assert not any("peel_rows" in variant.names for variant in rewrites.variants(source, name))


def test_float64_kernels_keep_their_arithmetic(kernels):
    offered = {step for variant in rewrites.variants(*kernels["double"], approximate=True) for step in variant.names}
    assert offered <= {"evict_first", "peel_rows", "one_pass", "row_pieces"}


def test_variants_rebuild_from_their_names_with_whole_seeds(kernels):
    for source, name in (kernels["odd"], kernels["gelu"], kernels["groups"]):
        offered = rewrites.variants(source, name)
        assert 0 < len(offered) <= 6
        for variant in offered:
            assert rewrites.rebuild(source, name, list(variant.names)) == variant
            assert not variant.approximate
            for seed in variant.seeds:
                assert set(seed) == {*Kernel(variant.source, name).tunables, "num_warps"}
                assert all(seed[key] in values for key, values in variant.axes.items())


def test_approximations_come_only_when_asked_for(kernels):
    first = rewrites.variants(*kernels["gelu"], approximate=True)[0]
    assert first.approximate and "tanh.approx.f32" in first.source
    assert not any("tanh.approx" in variant.source for variant in rewrites.variants(*kernels["gelu"]))


def test_a_config_outside_the_axes_is_refused(kernels):
    source, name = kernels["odd"]
    variant = rewrites.rebuild(source, name, ["block_max", "one_pass"])
    x = torch.zeros(9, 2003, dtype=torch.bfloat16)
    with pytest.raises(EmulationError, match=r"(?i)assert"):
        run_generated(load(variant.source, name), (x, x.clone(), 9, 2003), {**variant.seeds[0], "R0_BLOCK": 1024})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["os.system"], "No rewrite is named 'os.system'"),
        ([3], "No rewrite is named 3"),
        (["peel_rows"], "peel_rows does not apply .* it needs a plain reduction"),
        (["quick_tanh", "quick_tanh"], "quick_tanh does not apply"),
    ],
)
def test_rebuild_says_what_is_wrong(kernels, names, message):
    with pytest.raises(ToolkitError, match=message):
        rewrites.rebuild(*kernels["gelu"], names)


@pytest.mark.filterwarnings("error")
def test_strange_kernels_are_declined(kernels):
    source, name = kernels["odd"]
    branching = source.replace("    x0 = xindex\n", "    x0 = xindex\n    if xoffset > 3:\n        return\n")
    template = source.replace("triton_heuristics.reduction", "triton_heuristics.template")
    for strange in ("", "def (", "\0", f"def {name}(): pass", branching, template):
        assert rewrites.variants(strange, name) == []
    unknown = source.replace("libdevice.exp(", "tl.flip(")
    assert rewrites.variants(unknown, name) == []
    with pytest.raises(ToolkitError, match="no module of a generated kernel"):
        rewrites.rebuild("def (", name, [])


def test_describe_gives_each_rewrite_in_words():
    words = rewrites.describe(["peel_rows", "row_reciprocal"])
    assert "16 bytes" in words and "reciprocal" in words and "\n" not in words
    assert "not defined" in rewrites.describe(["gone"])


def test_your_own_rewrite_is_offered_and_can_be_redefined(kernels, own_rewrites):
    for policy in ("evict_last", "evict_first"):

        @rewrites.rewrite
        def mark_stores(kernel, policy=policy):
            """Marks stores."""
            for store in need([access for access in accesses(kernel) if access.is_store], "a store"):
                store.set_option("eviction_policy", policy)

        alone, on_top = rewrites.variants(*kernels["gelu"])[:2]
        assert alone.names == ("mark_stores",) and on_top.names[1:][-1] == "mark_stores"
        assert re.search(rf"tl.store\(.*{policy}", alone.source)
    assert rewrites.describe(alone.names) == "Marks stores."


def test_a_broken_rewrite_is_left_out_with_a_warning(kernels, own_rewrites):
    before = rewrites.variants(*kernels["gelu"])

    @rewrites.rewrite
    def broken(kernel):
        kernel.body.clear()
        raise KeyError("oops")

    with pytest.warns(ToolkitWarning, match="broken .*oops"):
        assert rewrites.variants(*kernels["gelu"]) == before
    with pytest.raises(ToolkitError, match="oops"):
        rewrites.rebuild(*kernels["gelu"], ["broken"])


def test_a_rewrite_needs_a_name_of_its_own(own_rewrites):
    def one_pass(kernel):
        pass

    with pytest.raises(ToolkitError, match="built-in"):
        rewrites.rewrite(one_pass)
    with pytest.raises(ToolkitError, match="def"):
        rewrites.rewrite(lambda kernel: None)


@pytest.mark.contract
def test_the_twin_is_as_exact_as_eager_float64(kernels):
    source, name = kernels["odd"]
    twin = load(rewrites.float64_twin(source, name), name)
    x = torch.randn(9, 2003, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    out = torch.empty_like(x)
    run_generated(twin, (x, out, 9, 2003))
    torch.testing.assert_close(out, x.softmax(-1), rtol=1e-13, atol=0)
    assert "f64" in autotuners.compile_config(twin, twin.configs[0]).asm["ptx"]


def test_the_twin_keeps_constants_exact(kernels):
    source, name = kernels["gelu"]
    x = torch.linspace(-3, 3, 4096, dtype=torch.float64).view(4, 1024)
    out = torch.empty_like(x)
    run_generated(load(rewrites.float64_twin(source, name), name), (x, x[0] / 7, out, 4096))
    torch.testing.assert_close(out, F.gelu(x + x[0] / 7, approximate="tanh"), rtol=0, atol=1e-14)


def test_the_twin_makes_the_same_floats_of_an_integers_bits(kernels):
    source, name = kernels["unpack"]
    bits, out = torch.linspace(-3, 3, 64).view(torch.int32), torch.empty(64, dtype=torch.float64)
    run_generated(load(rewrites.float64_twin(source, name), name), (bits, out, 64))
    torch.testing.assert_close(out, (bits | 1).view(torch.float32).double() / 3, rtol=1e-15, atol=0)


def test_bit_casts_and_assembly_have_no_twin(kernels):
    assert rewrites.float64_twin(*kernels["bits"]) is None
    approximate = rewrites.rebuild(*kernels["gelu"], ["approx_tanh"])
    assert rewrites.float64_twin(approximate.source, kernels["gelu"][1]) is None


def test_patterns_and_indices(kernels):
    square = ast.parse("(x + 1) * (x + 1)", mode="eval").body
    assert text(match("$a * $a", square)["a"]) == "x + 1"
    assert match("$a * $a", ast.parse("x * y", mode="eval").body) is None
    kernel = Kernel(*kernels["odd"])
    assert {index(kernel, a.offset) for a in accesses(kernel)} == {symbol("r0_index") + 2003 * symbol("xindex")}
