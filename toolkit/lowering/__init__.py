"""Write: one definition gives an op's schema, fake, eager form, lowering, backward and vmap rule.

`definition` traces a function into the small IR of `ir`. `eager`, `emit`, `derivative` and `batching` each derive one
form of the op from that IR, and `dispatcher_op` registers the forms with torch.
"""

from toolkit.lowering.asm_op import inline_asm
from toolkit.lowering.op import Op, define, pointwise
from toolkit.lowering.registering import register
from toolkit.lowering.substitution import substitute
from toolkit.lowering.tensors import compute

__all__ = ["Op", "compute", "define", "inline_asm", "pointwise", "register", "substitute"]
