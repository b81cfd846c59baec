"""Reading one shard's file of an annotation."""

from shardtool.core import urls
from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput
from shardtool.documents.dataset import Annotation
from shardtool.storage import Storage


def annotation_bytes(storage: Storage, dataset_root: str, annotation: Annotation, shard: int) -> bytes:
    """The file as it is stored. It takes one request, and no pyarrow."""
    url = urls.join(annotation.located(dataset_root), annotation.file_name(shard))
    data = storage.read(urls.Entry(url, annotation.sizes[shard]))
    if checksum(data) != annotation.hashes[shard]:
        raise BadInput(f"{url} is damaged. Restore it, or run the command that wrote it again.")
    return data
