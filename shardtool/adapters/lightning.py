"""Keeping Lightning's progress counters true to the reader's position, so that every resume is exact.

Lightning infers from its counters whether a checkpoint was saved within an epoch. They are wrong after
`max_steps` has cut an epoch short, and ever after a resume from an epoch's last step. It then repeats or skips
the rest of an epoch.

Every Lightning Trainer adds the callback through an entry point. It does nothing unless a Reader supplies the
training data.
"""

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardtool.reader.reader import Reader


class _Hooks:
    package: str
    _between_steps: dict[str, Any] | None = None  # the reader's state, before it delivered the batch in hand

    def _note_state(self, trainer: Any, *_: Any, **__: Any) -> None:
        reader = _training_reader(trainer)
        self._between_steps = None if reader is None else reader.state_dict()

    on_train_epoch_start = on_train_batch_end = _note_state

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """One that is saved within a step, as on an exception, must not count the batch that was never trained on."""
        if self._between_steps is None:
            return
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        if batches["current"]["ready"] > batches["current"]["processed"]:
            loop["state_dict"]["combined_loader"] = [self._between_steps]
            batches["is_last_batch"] = False
            for counters in batches["total"], batches["current"]:
                counters.update(ready=counters["processed"], started=counters["processed"])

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
        self._note_state(trainer)
        reader, batches = _training_reader(trainer), trainer.fit_loop.epoch_loop.batch_progress
        if reader is not None and trainer.fit_loop.restarting and batches.current.ready and not batches.is_last_batch:
            shift = reader.steps_done() - batches.current.processed
            for name, count in batches.current.state_dict().items():
                setattr(batches.current, name, count + shift)

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self.package,)  # ddp_spawn pickles the Trainer


def _is_readers_state(state: Any) -> bool:
    return isinstance(state, Mapping) and {"data", "plan", "epoch", "consumed"} <= state.keys()


def _training_reader(trainer: Any) -> "Reader | None":
    # Other people's programs run this too, and should not pay for importing the reader.
    module = sys.modules.get("shardtool.reader.reader")
    reader = getattr(trainer.train_dataloader, "reader", trainer.train_dataloader)
    return reader if module and isinstance(reader, module.Reader) else None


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
