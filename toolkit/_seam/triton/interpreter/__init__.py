"""Triton's interpreter, fixed.

Stock Triton runs a kernel as Python, over a patched `triton.language`. Here its compiler's front end walks the kernel
and drives the interpreter's NumPy builder. So the language means what it means on a GPU, and nothing is patched.
"""


class Fault(Exception):
    """Something that a kernel did wrong, or that cannot be emulated. The launch adds the kernel and the line."""
