"""The hashes that a dataset keeps: one of each block of a file, and one of each document."""

import itertools

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

BLOCK = 4096
"""Bytes under one checksum. It is a page, so reading whole blocks costs the disk nothing more."""
CHECKSUM = 8  # Bytes.
checksum = xxh3_64_digest


def block_checksums(data: bytes | memoryview) -> bytes:
    """The checksum of each block, of which the last may be short."""
    return b"".join([checksum(data[start : start + BLOCK]) for start in range(0, len(data), BLOCK)])


class DocumentHashes:
    """Hashes the documents of a stream of tokens that comes a chunk at a time."""

    def __init__(self) -> None:
        self._unfinished = xxh3_64()

    def add(self, tokens: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """uint64[len(ends)]: a hash for each document that ends at these positions of `tokens`."""
        data, edges, digests = tokens.view(np.uint8).data, (ends * tokens.itemsize).tolist(), []
        if edges:
            self._unfinished.update(data[: edges[0]])
            digests = [self._unfinished.digest()]
            digests += [xxh3_64_digest(data[a:b]) for a, b in itertools.pairwise(edges)]
            self._unfinished.reset()
        self._unfinished.update(data[edges[-1] if edges else 0 :])
        return np.frombuffer(b"".join(digests), ">u8").astype("<u8")
