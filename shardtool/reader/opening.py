"""Opening a node's share: the shards that `stage` has put there, or its cache."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardtool.documents.staged_shards import LocalShare
from shardtool.reader.assembly import Assembler
from shardtool.reader.layouts.base import Form
from shardtool.reader.shelf import Shelf

if TYPE_CHECKING:
    from shardtool.storage import Storage


def new_assembler(
    share: LocalShare,
    storage: "Storage | None",
    storage_options: Mapping[str, Any] | None,
    batch_format: str,
    lists: str,
    with_index: bool,
) -> Assembler:
    form = Form.NUMPY if batch_format == "numpy" else Form.LISTS if lists == "numpy" else Form.PYTHON
    if storage and share.manifest.cache:
        from shardtool.reader.blockwise import BlockAssembler  # It loads the parsers and the stores.

        return BlockAssembler(share, storage, form, with_index)
    shelf = Shelf(share, storage_options)
    shelf.open_all()
    return Assembler(shelf, form, with_index)
