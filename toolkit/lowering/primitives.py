"""The scalar operations that the IR has. Nearly all have the same name in torch and in Inductor."""

from typing import Literal, NamedTuple


class Primitive(NamedTuple):
    """How operands are promoted, and Inductor's name for the operation on booleans."""

    kind: Literal["float", "same", "bits", "compare", "test"]
    arity: int
    on_bool: str | None = None


_FLOAT_UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "sigmoid erf erfc erfinv lgamma floor ceil round trunc"
)

PRIMITIVES = {
    **{name: Primitive("float", 1) for name in _FLOAT_UNARY.split()},
    **{name: Primitive("float", 2) for name in ("atan2", "hypot", "copysign", "pow", "fmod", "true_divide")},
    **{name: Primitive("compare", 2) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: Primitive("test", 1) for name in ("isnan", "isinf")},
    "trunc_divide": Primitive("bits", 2),
    "trunc_remainder": Primitive("bits", 2),
    "add": Primitive("same", 2, "logical_or"),
    "sub": Primitive("same", 2),
    "mul": Primitive("same", 2, "logical_and"),
    "neg": Primitive("same", 1),
    "abs": Primitive("same", 1),
    "minimum": Primitive("same", 2, "logical_and"),
    "maximum": Primitive("same", 2, "logical_or"),
    "bitwise_and": Primitive("bits", 2, "logical_and"),
    "bitwise_or": Primitive("bits", 2, "logical_or"),
    "bitwise_xor": Primitive("bits", 2, "logical_xor"),
    "bitwise_not": Primitive("bits", 1, "logical_not"),
    "bitwise_left_shift": Primitive("bits", 2),
    "bitwise_right_shift": Primitive("bits", 2),
}
