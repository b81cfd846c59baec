"""Keeping Lightning's counters true, so that every resume is exact and every mean is over the right count of samples.

Lightning infers from its counters whether a checkpoint was saved within an epoch. They are wrong after
`max_steps` has cut an epoch short, and ever after a resume from an epoch's last step. It then repeats or skips
the rest of an epoch.

Lightning's entry points give the callback to every Trainer, since a program may import shardtool only after it has
made one. It does nothing unless a Reader supplies the data.
"""

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardtool.adapters.frameworks import framework, is_older
from shardtool.core.errors import Error

if TYPE_CHECKING:
    from shardtool.reader.reader import Reader

_READER_MODULE = "shardtool.reader.reader"  # A program that has no Reader should not pay for importing it.
_STREAMS_MODULE = "shardtool.adapters.streams"  # A DataLoader does not show that it reads one of those.


def lightning_callback() -> Any:
    return _new_callback("lightning.pytorch")


def pytorch_lightning_callback() -> Any:
    return _new_callback("pytorch_lightning")


def _new_callback(package: str) -> Any:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type:
    """Lightning is published under two names, and each has a Callback class of its own."""
    return type("ExactResume", (_Hooks, importlib.import_module(package).Callback), {"package": package})


class _Hooks:
    package: str
    _between_steps: dict[str, Any] | None = None  # the reader's state, before it delivered the batch in hand

    def _note_state(self, trainer: Any, *_: Any, **__: Any) -> None:
        reader = _reader_of(trainer.train_dataloader)
        self._between_steps = None if reader is None else reader.state_dict()

    on_train_epoch_start = _note_state

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        self._note_state(trainer)
        _count_in_floats(trainer)
        reader, interval = _reader_of(trainer.train_dataloader), trainer.log_every_n_steps
        if reader is not None and interval and (trainer.global_step == 1 or not trainer.global_step % interval):
            from shardtool.reader.statistics import WAITING_METRIC

            counts = {name: float(count) for name, count in reader.statistics.metrics().items()}
            metrics = {WAITING_METRIC: reader.statistics.recent_waiting(), **counts}
            module.log_dict(metrics, on_step=True, on_epoch=False, batch_size=1)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        _count_in_floats(trainer)

    on_test_batch_end = on_validation_batch_end

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """A checkpoint that is saved within a step, as on an exception, must not count the untrained batch."""
        if self._between_steps is None:
            return
        loop = checkpoint["loops"]["fit_loop"]
        batches, reader = loop["epoch_loop.batch_progress"], _reader_of(trainer.train_dataloader)
        if reader is not None and reader.manifest.budget:  # Its one epoch may yet be lengthened.
            batches["is_last_batch"] = False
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
        if is_older(sys.modules[self.package], "2.5"):  # Those releases would count the last step again.
            for counters in batches["total"], batches["current"]:
                counters["completed"] = counters["processed"]
        if not begun:
            batches["current"] = dict.fromkeys(batches["current"], 0)
            batches["is_last_batch"] = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Under another global batch size, the same position is another number of batches into the epoch."""
        if _READER_MODULE not in sys.modules:
            return
        self._note_state(trainer)
        # A Loader's sampler cannot tell Fabric from Trainer by itself, and only Trainer's epochs can be trusted.
        for loader in sys.modules[self.package].utilities.CombinedLoader(trainer.train_dataloader).flattened:
            if hasattr(getattr(loader, "sampler", None), "may_serve_fabric"):
                loader.sampler.may_serve_fabric = False
        reader, batches = _reader_of(trainer.train_dataloader), trainer.fit_loop.epoch_loop.batch_progress
        if reader is None:
            return
        framework(self.package.removesuffix(".pytorch"))
        _check_layout(trainer, reader)
        _check_end(trainer, reader)
        if trainer.fit_loop.restarting and batches.current.ready and not batches.is_last_batch:
            shift = reader.steps_done() - batches.current.processed
            if reader.manifest.budget and trainer.limit_train_batches == 1:
                shift -= len(reader) - trainer.num_training_batches  # It took the length before it loaded the state.
            for name, count in batches.current.state_dict().items():
                setattr(batches.current, name, count + shift)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, (self.package,)  # ddp_spawn pickles the Trainer


def _is_readers_state(state: Any) -> bool:
    return isinstance(state, Mapping) and {"data", "plan", "epoch", "consumed"} <= state.keys()


def _reader_of(loader: Any) -> "Reader | None":
    if _READER_MODULE not in sys.modules:
        return None
    reader = getattr(loader, "reader", loader)
    return reader if isinstance(reader, sys.modules[_READER_MODULE].Reader) else None


def _count_in_floats(trainer: Any) -> None:
    """For an epoch's mean, Lightning averages the ranks' counts of samples as integers. So 21 and 20 would make 20."""
    loaders = trainer._active_loop._combined_loader.flattened
    if trainer.world_size > 1 and (
        any(_reader_of(each) is not None for each in loaders) or _STREAMS_MODULE in sys.modules
    ):
        for metric in trainer._results.values():
            if hasattr(metric, "cumulated_batch_size"):
                metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)


def _check_end(trainer: Any, reader: "Reader") -> None:
    """Refuse a run beyond the budget. Ending it early would cut short the schedule of the learning rate."""
    if reader.manifest.budget and trainer.max_epochs != 1:
        left = -((reader.steps_done() - len(reader)) // trainer.accumulate_grad_batches)
        if not 0 <= trainer.max_steps <= trainer.global_step + left:
            raise reader.past_the_run("Lightning would go past its end: pass max_epochs=1.")


def _check_layout(trainer: Any, reader: "Reader") -> None:
    """Lightning has asked for the loader's length by now, so it is too late to change the reader's rank."""
    data_ranks = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
    if data_ranks < trainer.world_size and reader.place.world_size > data_ranks:
        raise Error(
            f"The strategy has {trainer.world_size} processes but {data_ranks} data ranks, and the processes of one "
            "data rank need the same batches. Give the Reader the rank and num_replicas of "
            "trainer.distributed_sampler_kwargs, as rank= and world_size=."
        )
