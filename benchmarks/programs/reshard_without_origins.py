"""The command line, with a `reshard` that makes and writes no origins. The product has no such option.

It still imports the Parquet writer. The workers are forked, so they have these patches too.
"""

from shardtool.resharding import building, gather, scatter
from shardtool_cli.main import main

if __name__ == "__main__":
    for module, name, nothing in (
        (building, "side_schemas", {}),
        (gather, "side_columns", {}),
        (scatter, "token_counts", None),
    ):
        assert hasattr(module, name)
        setattr(module, name, lambda *_, nothing=nothing: nothing)
    main()
