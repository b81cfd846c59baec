"""Keeping Lightning's progress counters true to the reader's position, so that every resume is exact.

Lightning infers from its counters whether a checkpoint was saved within an epoch. They are wrong after
`max_steps` has cut an epoch short, and ever after a resume from an epoch's last step. It then repeats or skips
the rest of an epoch.

Every Lightning Trainer adds the callback through an entry point. It does nothing unless a Reader supplies the
training data.
"""

import functools
import importlib
from collections.abc import Mapping
from typing import Any


class _Hooks:
    package: str

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        states = list(filter(_is_readers_state, loop.get("state_dict", {}).get("combined_loader", [])))
        if trainer.state.fn != "fit" or not states:
            return
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        epoch, begun = states[0]["epoch"], states[0]["consumed"] > 0
        if begun and batches["is_last_batch"] and epochs["current"]["processed"] > epoch:
            epoch, begun = epoch + 1, False
        for counters in epochs["total"], epochs["current"]:
            counters.update(ready=epoch + begun, started=epoch + begun, processed=epoch, completed=epoch)
        if not begun:
            batches["current"] = dict.fromkeys(batches["current"], 0)
            batches["is_last_batch"] = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Under another global batch size, the same position is another number of batches into the epoch."""
        reader = getattr(trainer.train_dataloader, "reader", trainer.train_dataloader)
        batches = trainer.fit_loop.epoch_loop.batch_progress
        if trainer.fit_loop.restarting and _is_reader(reader) and batches.current.ready and not batches.is_last_batch:
            shift = reader.steps_done() - batches.current.processed
            for name, count in batches.current.state_dict().items():
                setattr(batches.current, name, count + shift)

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self.package,)  # ddp_spawn pickles the Trainer


def _is_readers_state(state: Any) -> bool:
    return isinstance(state, Mapping) and {"data", "plan", "epoch", "consumed"} <= state.keys()


def _is_reader(value: Any) -> bool:
    from shardtool.runtime.reader import Reader

    return isinstance(value, Reader)


@functools.cache
def _callback_class(package: str) -> type:
    """Lightning is published under two names, and each has a Callback class of its own."""
    return type("ExactResume", (_Hooks, importlib.import_module(package).Callback), {"package": package})


def _callback(package: str) -> Any:
    return _callback_class(package)()


def lightning_callback() -> Any:
    return _callback("lightning.pytorch")


def pytorch_lightning_callback() -> Any:
    return _callback("pytorch_lightning")
