"""What a GPU would decide by timing, or by rules that were not checked for it. A fake GPU guesses, and says so."""

from collections.abc import Callable

from torch import Tensor

from toolkit._seam.dynamo.fake_tensors import hint

# Each is told, in words, of every guess.
listeners: list[Callable[[str], None]] = []


def announce(guess: str) -> None:
    for listener in listeners:
        listener(guess)


def should_pad(left: Tensor, right: Tensor) -> bool:
    """Half-precision rows that are not 16-byte multiples slow cuBLAS by more than a large matmul's copies cost."""
    m, k, n = (hint(size) or 1 for size in (left.shape[-2], left.shape[-1], right.shape[-1]))
    rows = [stride for t in (left, right) for stride in t.stride()[-2:] if isinstance(stride, int) and stride != 1]
    misaligned = any(size % 8 for size in (*rows, n))
    pad = left.element_size() == 2 and misaligned and m * k * n / (m * k + k * n + m * n) > 150
    announce(f"the {m} x {k} x {n} matmul is {'' if pad else 'not '}padded; a GPU may time both forms")
    return pad
