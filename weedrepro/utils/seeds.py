"""Derive random seeds from names, so that results do not depend on order, batch size or worker count."""

import hashlib

import numpy as np


def derive_seed(*names: object) -> int:
    """Return a seed that is a hash of `names`. It has 31 bits, which every library in use accepts."""
    digest = hashlib.sha256("\0".join(map(str, names)).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1


def derive_rng(*names: object) -> np.random.Generator:
    """Return a NumPy random generator that is seeded with `derive_seed(*names)`."""
    return np.random.default_rng(derive_seed(*names))
