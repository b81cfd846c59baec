"""Bounds on input, so that a damaged or hostile file is refused before it exhausts the machine."""

SAMPLE_BYTES = 2_000_000_000
TEXT_RECORD_BYTES = 128 * 2**20
TAR_HEADER_BYTES = 2**20
PARQUET_FOOTER_BYTES = 256 * 2**20
NPY_HEADER_BYTES = 2**18
ARRAY_DEPTH = 32
MEGATRON_SEQUENCES = 10_000_000  # in one document
MDS_SHARD_SAMPLES = 50_000_000
MDS_SNAPPY_BYTES = 2**29  # Such a shard can only be unpacked whole.
JSON_DEPTH = 200
ZIP_DIRECTORY_BYTES = 2**30
EMBEDDING_TABLE_BYTES = 8 * 2**30
BUNDLES = 2**23  # A bundle is about 4 MiB of loose files, or of rows with their media.
CLASS_LIST_BYTES = 64 * 2**20
BRACE_NAMES = 1_000_000
PACK_TOKENS = 2**22
SHARDS = 1_000_000
RANKS = 1_000_000
BAD_SAMPLES = 100_000  # in one file, before the whole of it counts as bad
DOCUMENT_BYTES = 2**30


def unpacked_bytes(packed_bytes: int) -> int:
    """How large a compressed file may become."""
    return max(2**30, 1000 * packed_bytes)
