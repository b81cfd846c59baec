"""The names of a manifest's class numbers."""

from shardtool.core import urls
from shardtool.core.errors import Error, explaining_os_errors
from shardtool.documents import codec
from shardtool.documents.dataset import Dataset, shared_classes
from shardtool.documents.index import INDEX_NAME, Index
from shardtool.documents.manifest import Manifest
from shardtool.formats.labels import LABEL_NAMES
from shardtool.storage import Storage


def class_names(manifest: Manifest, url: str, storage: Storage) -> list[str]:
    return shared_classes(
        [each.classes or _of_class_label(each) or _of_index(each, url, storage) for each in manifest.datasets]
    )


def _of_class_label(dataset: Dataset) -> list[str]:
    """Of the column that has a label's usual name, or else of the only one that is read."""
    if not dataset.schema:
        return []
    from shardtool.formats.tables.labels import features_of, label_lists
    from shardtool.formats.tables.schemas import decode_schema

    features = features_of(decode_schema(dataset.schema))
    read = {name: each for name, each in features.items() if dataset.columns is None or name in dataset.columns}
    lists = {column: names for column, names in label_lists(read) if names}
    chosen = [lists[name] for name in LABEL_NAMES if name in lists][:1] or list(lists.values())
    return list(chosen[0]) if len(chosen) == 1 else []


def _of_index(dataset: Dataset, manifest_url: str, storage: Storage) -> list[str]:
    """Releases before version 3 recorded the names only there."""
    if dataset.classes is not None or dataset.arrangement == "source":
        return []
    with explaining_os_errors():
        url = urls.join(dataset.locate(storage, manifest_url), INDEX_NAME)
        entry = storage.stat(url)
        index = entry and codec.read(storage, entry, Index)
    if not index or not index.has_shards_of(dataset):
        raise Error(
            f"An earlier shardtool left the class names of {manifest_url} in {url}, which is missing or describes "
            "other shards. Restore it, or plan the dataset again."
        )
    return index.classes
