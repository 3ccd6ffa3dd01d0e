"""A matmul template that unpacks one operand in registers, as a layer with quantised weights needs.

Inductor's own template would load a packed word once for each element in it, and a scale once for each of its group.
"""

import math
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch._inductor import ir
from torch._inductor.kernel.mm_common import mm_grid
from torch._inductor.ops_handler import DefaultHandler, MockHandler, WrapperHandler
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.select_algorithm import TritonTemplate, TritonTemplateKernel
from torch._inductor.utils import sympy_index_symbol, triton_type
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from toolkit._seam.inductor.lowering.loops import Box

MOST_ROWS = 64  # of the other operand. With more, a library's matmul gains what unpacking into memory costs
_MOST_PARTS = 8
# These need the masks or the index ranges of one of Inductor's own loops.
_NOT_IN_A_TEMPLATE = {"masked", "indirect_indexing", "check_bounds", "device_assert_async", "bucketize", "value_expr"}
_NOT_IN_A_TEMPLATE |= {"toolkit_check", "load_seed"}

# The sum runs over (group, part, lane). The parts are unrolled, and `idx_k` counts the rest, of which there are K.
_ROW, _COLUMN, _GROUP, _PART, _LANE, _K = (sympy_index_symbol(f"idx_{letter}") for letter in "mngplk")
_SOURCE = """
{{def_kernel()}}
    M = {{size(None, 0)}}
    N = {{size(None, 1)}}
    K = {{WORDS}}
    pid = tl.program_id(0).to(INDEX_DTYPE)
    rm = pid % tl.cdiv(M, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
    rn = pid // tl.cdiv(M, BLOCK_M) * BLOCK_N + tl.arange(0, BLOCK_N)
    idx_m = (rm % M)[:, None]
    idx_n = (rn % N)[:, None]
    GROUPS: tl.constexpr = (BLOCK_K + LANES - 1) // LANES
    acc = tl.zeros((BLOCK_N, BLOCK_M), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        idx_k = start + tl.arange(0, BLOCK_K)[None, :].to(INDEX_DTYPE)
        idx_g = start // LANES + tl.arange(0, GROUPS)[None, :].to(INDEX_DTYPE)
        for idx_p in tl.static_range(PARTS):
            {{modification(0, "a") | indent_except_first(3)}}
            {{modification(1, "b") | indent_except_first(3)}}
            a = tl.broadcast_to(a, (BLOCK_M, BLOCK_K)).to(OPERAND_TYPE)
            b = tl.broadcast_to(b, (BLOCK_N, BLOCK_K)).to(OPERAND_TYPE)
            acc = tl.dot(b, tl.trans(a), acc)
    result = tl.trans(acc)
    idx_m = rm[:, None]
    idx_n = rn[None, :]
    mask = (idx_m < M) & (idx_n < N)
    {{store_output(("idx_m", "idx_n"), "result", "mask", val_shape=("BLOCK_M", "BLOCK_N"))}}
"""


@cache
def _template() -> Any:
    return TritonTemplate(name="toolkit_packed_mm", grid=mm_grid, source=_SOURCE)


class _Uses(DefaultHandler):
    """The operations and the loads of one element of a matrix."""

    def __init__(self, box: Box, index: list[sympy.Expr]) -> None:
        self.names: set[str] = set()
        self.loads: list[tuple[str, sympy.Expr]] = []
        with V.set_ops_handler(self), mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
            box.make_loader()(index)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.names.add(name)
        if name == "load":
            self.loads.append((args[0], sympy.sympify(args[1])))
        return getattr(MockHandler(), name)(*args, **kwargs) if name in ("indirect_indexing", "frexp") else "value"


class _Split(NamedTuple):
    """An index of the sum as (group, part, lane). The parts of one group and lane come from one packed word."""

    groups: int
    parts: int
    lanes: int

    @property
    def index(self) -> sympy.Expr:
        return (_GROUP * self.parts + _PART) * self.lanes + _LANE

    def simplified(self, index: sympy.Expr) -> sympy.Expr:
        ranges = dict(zip((_GROUP, _PART, _LANE), map(sympy.Integer, self), strict=True))
        index = index.xreplace({symbol: sympy.S.Zero for symbol, size in ranges.items() if size == 1})
        index = sympy.sympify(index).replace(lambda term: isinstance(term, FloorDiv | ModularIndexing), self._of_group)
        return V.graph.sizevars.simplify_with_ranges(index, ranges)

    def _of_group(self, quotient: sympy.Expr) -> sympy.Expr:
        """Inductor does not see that a quotient by whole groups is the same for all parts."""
        dividend, divisor, *modulus = quotient.args
        size = self.parts * self.lanes
        rest = sympy.expand(dividend - _PART * self.lanes - _LANE)
        is_whole = all((each / size).is_integer for each in (*sympy.Add.make_args(rest), divisor))
        return quotient.func(rest, divisor, *modulus) if is_whole and self.parts > 1 and self.lanes > 1 else quotient

    def along_tile(self, index: sympy.Expr) -> sympy.Expr:
        index = index.xreplace({_GROUP: FloorDiv(_K, self.lanes), _LANE: ModularIndexing(_K, 1, self.lanes)})
        return V.graph.sizevars.simplify_with_ranges(index, {_K: sympy.Integer(self.groups * self.lanes)})


class _Tile(WrapperHandler):
    """Evaluates an element on a whole tile. What is the same for all lanes of a group is loaded once, and spread."""

    def __init__(self, split: _Split, row: sympy.Symbol, block: str) -> None:
        super().__init__(V.get_ops_handler())
        self.split, self.row, self.block = split, row, block

    def _line(self, text: str, dtype: torch.dtype) -> Any:
        return V.kernel.cse.generate(V.kernel.compute, text, dtype=dtype, shape=())

    def load(self, name: str, index: sympy.Expr) -> Any:
        index = self.split.simplified(index)
        if index.has(_LANE) or not index.has(_GROUP):
            return self._inner.load(name, self.split.along_tile(index))
        value, rows = self._inner.load(name, index), self.block if index.has(self.row) else 1
        spread = f"tl.broadcast_to({value}[:, :, None], ({rows}, GROUPS, BLOCK_K // GROUPS))"
        return self._line(f"tl.reshape({spread}, ({rows}, BLOCK_K))", value.dtype)

    def index_expr(self, index: sympy.Expr, dtype: torch.dtype) -> Any:
        text = V.kernel.kexpr(V.kernel.rename_indexing(self.split.along_tile(self.split.simplified(index))))
        return self._line(f"(tl.zeros((1, 1), INDEX_DTYPE) + ({text})).to({triton_type(dtype)})", dtype)


def _hint(size: Any) -> int:
    """A size, or for a symbolic one a guess that adds no guard. One that depends on data counts as large."""
    guess = sympy.sympify(size).xreplace(getattr(env := V.graph.sizevars.shape_env, "backed_var_to_val", None) or {})
    guess = guess if guess.is_number or hasattr(env, "backed_var_to_val") else guess.xreplace(env.var_to_val)
    return int(guess) if guess.is_number else 2**31


def _bytes(name: str) -> int:
    buffer = V.graph.get_buffer(name)
    return math.prod(map(_hint, buffer.get_size())) * buffer.get_dtype().itemsize


def _split(address: sympy.Expr, others: list[sympy.Expr], length: int) -> _Split | None:
    """A split of the sum's index under which neighbouring lanes load neighbouring words, from `address`."""
    steps = set()
    for term in (term for each in (address, *others) for term in each.atoms(FloorDiv, ModularIndexing)):
        if term.has(_K) and all(number.is_Integer for number in term.args[1:]):
            steps |= {int(term.args[1]), int(math.prod(term.args[1:]))}
    lanes, group, *_ = *sorted(steps - {1}), length, length
    for parts in (group // lanes, 1):
        if 1 <= parts <= _MOST_PARTS and length % (parts * lanes) == 0:
            split = _Split(length // (parts * lanes), parts, lanes)
            rest = split.simplified(address.xreplace({_K: split.index})) - _LANE
            fits_blocks = split.groups == 1 or lanes.bit_count() == 1
            if lanes >= 4 and fits_blocks and not rest.has(_LANE, _PART) and split.groups * lanes % 16 == 0:
                return split
    return None


def packed_matmul(left: Box, right: Box, result_dtype: torch.dtype) -> Box | None:
    """`left @ right`, if `left` has few rows and `right` is computed from less than its own size. Otherwise None."""
    (rows, length), columns, dtype = left.get_size(), right.get_size()[1], right.get_dtype()
    device, block_n = right.get_device(), 64
    if device.type != "cuda" or dtype.itemsize != 2 or not sympy.sympify(length).is_Integer or _hint(rows) > MOST_ROWS:
        return None
    uses = _Uses(right, [_K, _COLUMN])
    sizes = {name: _bytes(name) for name, _ in uses.loads}
    is_packed = 0 < sum(sizes.values()) < 0.75 * int(length) * _hint(columns) * dtype.itemsize
    fills_gpu = 3 * _hint(columns) >= block_n * DeviceProperties.create(device).multi_processor_count
    if uses.names & _NOT_IN_A_TEMPLATE or not is_packed or not fills_gpu:
        return None
    _, address = max(uses.loads, key=lambda load: sizes[load[0]])
    if (split := _split(address, [index for _, index in uses.loads], int(length))) is None:
        return None
    left = ir.ExternKernel.realize_input(left)  # or every program would compute it again
    names = [name for name, _ in uses.loads + _Uses(left, [_ROW, _K]).loads]
    if max(map(_bytes, names)) >= 2**31:  # the template's indices have 32 bits
        return None
    for name in names:
        if isinstance(getattr(buffer := V.graph.get_buffer(name), "layout", None), ir.FlexibleLayout):
            buffer.freeze_layout()

    def operand(box: Box, index: list[sympy.Expr], row: sympy.Symbol, block: str) -> Any:
        def element(_: Any) -> Any:
            is_code = isinstance(V.kernel, TritonTemplateKernel)  # or else Inductor only asks what it reads
            with V.set_ops_handler(_Tile(split, row, block) if is_code else V.get_ops_handler()):
                return box.make_loader()(index)

        data = ir.Pointwise(device=device, dtype=dtype, inner_fn=element, ranges=[])
        return ir.ComputedBuffer(name=None, layout=ir.FixedLayout(device, dtype, []), data=data)

    words = split.groups * split.lanes
    block_m = max(16, 1 << (_hint(rows) - 1).bit_length())
    choice = _template().generate(
        input_nodes=(),
        layout=ir.FixedLayout(device, result_dtype, [rows, columns]),
        subgraphs=[
            operand(left, [_ROW, split.index], _ROW, "BLOCK_M"),
            operand(right, [split.index, _COLUMN], _COLUMN, "BLOCK_N"),
        ],
        num_stages=3,
        num_warps=4,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        GROUP_M=1,  # the tuner knows a matmul by it
        BLOCK_K=math.gcd(words, 64 if block_m == 16 else 32),
        EVEN_K=True,
        WORDS=words,
        PARTS=split.parts,
        LANES=split.lanes,
        OPERAND_TYPE=triton_type(dtype),
    )
    return choice.output_node()
