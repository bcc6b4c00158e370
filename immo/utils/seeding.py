import hashlib


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on its parts alone: the same in every process and on every rank."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
