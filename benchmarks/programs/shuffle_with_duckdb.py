"""DuckDB's shuffled COPY, with its default threads: shuffle_with_duckdb SOURCE FOLDER [MEMORY_LIMIT]"""

import sys

import duckdb


def main(source: str, folder: str, memory_limit: str = "") -> None:
    # A missing extension would otherwise be downloaded.
    settings = {"autoinstall_known_extensions": False, "temp_directory": f"{folder}.spill"}
    if memory_limit:
        settings["memory_limit"] = memory_limit
    duckdb.connect(config=settings).execute(
        "COPY (FROM read_parquet($files) ORDER BY hash(id)) TO $folder "
        "(FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, FILE_SIZE_BYTES '64MB')",
        {"files": f"{source}/*.parquet", "folder": folder},
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
