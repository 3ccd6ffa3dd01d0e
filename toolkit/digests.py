"""Short digests, by which kernels, plans and stored trials are known."""

import hashlib


def digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def digest(*parts: object) -> str:
    """Of plain data, whose `repr` is the same in every process."""
    return digest_of_text(repr(parts))
