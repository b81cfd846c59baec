"""`annotate`: adding columns beside a dataset's shards.

Each annotator (`joining`, `measuring` and `mapping`) leaves the new rows in the `spill`, numbered by their samples'
places in the dataset. `writing` makes a file of them for each shard, and `publishing` enters those in the index.
"""

from shardtool.annotating.command import Annotated, annotate

__all__ = ["Annotated", "annotate"]
