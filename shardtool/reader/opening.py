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
    with_origin: bool,
) -> Assembler:
    form = Form.NUMPY if batch_format == "numpy" else Form.LISTS if lists == "numpy" else Form.PYTHON
    shelf = _new_shelf(share, storage_options, with_origin)
    if storage and share.manifest.cache:
        from shardtool.reader.blockwise import BlockAssembler  # It loads the parsers and the stores.

        return BlockAssembler(shelf, share, storage, form, with_index)
    shelf.open_all()
    return Assembler(shelf, form, with_index)


def _new_shelf(share: LocalShare, storage_options: Mapping[str, Any] | None, with_origin: bool) -> Shelf:
    if not with_origin and not any(dataset.annotations for dataset in share.manifest.datasets):
        return Shelf(share, storage_options)
    from shardtool.reader.joining import JoiningShelf

    return JoiningShelf(share, storage_options, with_origin)
