"""Carrying to a new process the drivers and settings that the user has given to fsspec in this one."""

import io
import pickle
import threading
from collections.abc import Iterable
from typing import Any

import cloudpickle
import fsspec

from shardtool.core.errors import UsageError
from shardtool.storage.backend import T

_FRESH = {"_cache": dict, "_instantiation_lock": threading.RLock}  # what fsspec keeps on each driver's class


def packed_setup(schemes: Iterable[str]) -> bytes:
    drivers = {scheme: fsspec.registry[scheme] for scheme in schemes if scheme in fsspec.registry}
    classes = [vars(each) for driver in drivers.values() for each in driver.__mro__]
    left_behind = {id(attributes[name]): name for attributes in classes for name in _FRESH if name in attributes}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """A driver that a script defines travels with all its attributes."""

        def persistent_id(self, value: object) -> str | None:
            return left_behind.get(id(value))

    packed = io.BytesIO()
    try:
        Pickler(packed).dump((drivers, fsspec.config.conf))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"The driver for {' or '.join(drivers)}://, or fsspec's settings, cannot be sent to other processes "
            f"({error}). Define the driver in a module, or pass jobs=1."
        ) from None
    return packed.getvalue()


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return _FRESH[name]()


def new_storage(kind: type[T], setup: bytes) -> T:
    """Registers the drivers of `packed_setup` in this process, and makes the Storage that is being unpickled."""
    drivers, settings = _Unpickler(io.BytesIO(setup)).load()
    fsspec.config.conf.update(settings)
    for scheme, driver in drivers.items():
        fsspec.register_implementation(scheme, driver, clobber=True)
    return kind()
