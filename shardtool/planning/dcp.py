"""Readers' states in a folder of torch.distributed.checkpoint, read without torch and without running its pickles.

The folder's metadata says where each item lies. An item is a leaf of the saved dicts, named by its keys joined with
dots, and written by torch.save. Before torch 2.4, a dict without tensors was one item.
"""

import contextlib
import functools
import io
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardtool.core import urls
from shardtool.core.errors import BadInput, Error
from shardtool.storage import Entry, Storage

_METADATA = ".metadata", "__0.metadata"  # The second is written where ranks save without collectives.
_LIGHTNING_FILE = "meta.pt"  # Lightning keeps all but the model and the optimizers there.
_LARGEST_ITEM = 2**24
_MARK = "consumed"  # a key of every state
_STREAM_POSITIONS = "delivered", "is_begun"  # A stream's state has one of these beside the reader's.


def find_metadata(storage: Storage, folder: str) -> Entry | None:
    return next(filter(None, (storage.stat(urls.join(folder, name)) for name in _METADATA)), None)


def saved_states(storage: Storage, metadata: Entry) -> dict[str, Any]:
    """The fields of each state, by the key that it was saved under."""
    dicts = _by_parent(_read_leaves(storage, metadata))
    if any(fields.get(name) for fields in dicts.values() for name in _STREAM_POSITIONS):
        raise BadInput(
            f"{urls.parent(metadata.url)} holds the state of a datasets or webdataset stream in mid-epoch, which a "
            "plan cannot carry on from. Use a checkpoint from the end of an epoch, or train with a Loader."
        )
    # The first release's pace was a dict.
    return {key: {"pace": dicts.get(f"{key}.pace"), **dicts[key]} for key in _states_among(dicts)}


def _by_parent(leaves: Iterable[tuple[str, Any]]) -> dict[str, dict[str, Any]]:
    dicts: dict[str, dict[str, Any]] = {}
    for name, value in leaves:
        parent, _, key = name.rpartition(".")
        dicts.setdefault(parent, {})[key] = value
    return dicts


def _states_among(dicts: dict[str, dict[str, Any]]) -> list[str]:
    return sorted(key for key, fields in dicts.items() if {"data", "plan", "epoch", _MARK} <= fields.keys())


def _read_leaves(storage: Storage, metadata: Entry) -> Iterator[tuple[str, Any]]:
    """Those of the states, or if the items' names show none, of the items that may hold one. No tensor is read."""
    folder = urls.parent(metadata.url)
    with _explaining_damage(metadata.url):
        places = _unpickled(storage.read(metadata))["storage_data"]
        items = {
            index["fqn"]: (place["relative_path"], place["offset"], place["offset"] + place["length"])
            for index, place in places.items()
            if index.get("offset") is None and place["length"] <= _LARGEST_ITEM
        }
    states, entry = set(_states_among(_by_parent(items.items()))), functools.cache(storage.entry)
    for name, (path, start, stop) in items.items():
        parent, _, key = name.rpartition(".")
        if not states or parent.removesuffix(".pace") in states or key in _STREAM_POSITIONS:
            file = entry(urls.join(folder, path))
            with _explaining_damage(file.url):
                data = _pickle_in(storage.read(file, start, stop))
                if states or _MARK.encode() in data:
                    yield from _leaves(name, _unpickled(data))
    if not states and (beside := storage.stat(urls.join(folder, _LIGHTNING_FILE))):
        with _explaining_damage(beside.url):
            yield from _leaves(_LIGHTNING_FILE, _unpickled(_pickle_in(storage.read(beside))))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, bytes) and value.startswith(pickle.PROTO) and _MARK.encode() in value:
        value = _unpickled(value)  # Programs pickle a loader's state, so that its keys may change between saves.
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}", item)
    else:
        yield name, value


@contextlib.contextmanager
def _explaining_damage(url: str) -> Iterator[None]:
    try:
        yield
    except (Error, OSError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise BadInput(
            f"{url} is damaged, or was not written by torch.distributed.checkpoint's default writer ({error}). Use "
            "another checkpoint, or write the reader's state_dict() to a file with json.dump and give that to --resume."
        ) from None


def _pickle_in(saved: bytes) -> bytes:
    """Of what torch.save has written."""
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith("/data.pkl"))
        return archive.read(name)


def _unpickled(data: bytes) -> Any:
    return _InertUnpickler(io.BytesIO(data)).load()


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return str.encode if (module, name) == ("_codecs", "encode") else _Inert  # The first rebuilds bytes.

    def persistent_load(self, tensor_data: Any) -> None:
        return None


class _Inert(dict[Any, Any]):
    """Stands in for an object of any class, and holds its items and attributes."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, attributes: Any) -> None:
        self.update(attributes if isinstance(attributes, dict) else {})

    append = extend = __init__
