"""The hash that documents and staged files are checked with."""

import os

import xxhash

_PIECE_BYTES = 2**20


def checksum(data: bytes | bytearray | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def file_checksum(descriptor: int, offset: int = 0) -> str:
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(min(_PIECE_BYTES, os.fstat(descriptor).st_size + 1)))
    while count := os.preadv(descriptor, [buffer], offset):
        digest.update(buffer[:count])
        offset += count
    return digest.hexdigest()
