"""DuckDB's shuffled COPY, with its default threads: shuffle_with_duckdb SOURCE FOLDER [MEMORY_LIMIT]"""

import sys

import duckdb


def main(source: str, folder: str, memory_limit: str = "") -> None:
    # A missing extension would otherwise be downloaded.
    settings = {"autoinstall_known_extensions": False, "temp_directory": f"{folder}.spill"}
    options = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, FILE_SIZE_BYTES '64MB'"
    if memory_limit:
        settings["memory_limit"] = memory_limit
        # With its default of 122,880 rows, it runs out of 600 MB. These are about as large as shardtool's.
        options += ", ROW_GROUP_SIZE 16384"
    duckdb.connect(config=settings).execute(
        f"COPY (FROM read_parquet($files) ORDER BY hash(id)) TO $folder ({options})",
        {"files": f"{source}/*.parquet", "folder": folder},
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
