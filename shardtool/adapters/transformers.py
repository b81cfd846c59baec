"""A Hugging Face Trainer that takes Readers as datasets and does not split them again."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardtool.adapters.evaluation import Evaluation, evaluation_loader
from shardtool.adapters.frameworks import framework
from shardtool.adapters.torch import Loader
from shardtool.core.arguments import counted
from shardtool.core.errors import Error, UsageError, explaining_os_errors
from shardtool.core.samples import DATASET, INDEX, KEY, PADDING
from shardtool.documents.state import STATE_FILE
from shardtool.reader.columns import samples_of
from shardtool.reader.reader import Reader
from shardtool.reader.statistics import WAITING_METRIC
from shardtool.reader.store import Batch

_OVERRIDDEN = (
    "_init_training_state",
    "_save_checkpoint",
    "evaluation_loop",
    "get_eval_dataloader",
    "get_resumed_dataloader",
    "get_test_dataloader",
    "get_train_dataloader",
    "log",
    "num_examples",
)
_CALLED = "_get_output_dir", "_set_signature_columns_if_needed", "get_cp_size", "get_sp_size", "get_tp_size"

framework("accelerate", "state.GradientState._add_dataloader", "state.GradientState._remove_dataloader")
transformers = framework("transformers", *(f"Trainer.{name}" for name in _OVERRIDDEN + _CALLED))

_BOOKKEEPING = (KEY, PADDING, DATASET, INDEX)
_WORKER_OPTIONS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")


class Trainer(transformers.Trainer):  # type: ignore[name-defined, misc]
    """Other datasets are treated as `transformers.Trainer` treats them. docs/frameworks.md has the details."""

    _train_loader: Loader | None = None

    @functools.cached_property
    def _evaluations(self) -> dict[Reader, Evaluation]:
        return {}

    def get_train_dataloader(self) -> Any:
        reader, args = self.train_dataset, self.args
        self._train_loader = None
        if not isinstance(reader, Reader):
            return super().get_train_dataloader()
        _check_batch_size(reader, self._train_batch_size, "per_device_train_batch_size")
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise UsageError(
                f"train_sampling_strategy is {args.train_sampling_strategy!r}, but the Reader decides the order. "
                "Leave it at its default."
            )
        self._follow_layout(reader)
        if args.dataloader_drop_last and reader.remainder != "drop":
            reader = reader.variant(batch_size=reader.batch_size, remainder="drop", transform=reader.transform)
        if reader.remainder == "keep" and args.world_size > 1:
            raise UsageError('With remainder="keep" ranks may differ in steps, and training would hang. Use "pad".')
        self._train_loader = Loader(reader, **self._loader_options())
        return self._train_loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return self._evaluation(dataset) if isinstance(dataset, Reader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Reader):
            return self._evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Loader):
            return dataloader  # it has its position already
        return super().get_resumed_dataloader(dataloader, num_batches)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, Loader | Evaluation):
            return dataloader.reader.total_samples
        return int(super().num_examples(dataloader))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        with dataloader.serving(self):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=dataloader.samples)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._train_loader is not None and ("loss" in logs or "train_loss" in logs):
            reader, is_summary = self._train_loader.reader, "train_loss" in logs
            stats = reader.stats()
            whole_run = stats["waited_seconds"] / max(stats["seconds"], 1e-9)
            logs[WAITING_METRIC] = whole_run if is_summary else reader.statistics.recent_waiting()
        super().log(logs, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint that Trainer has finished, or pushes to the Hub, always has it.
        if self._train_loader is not None and self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(self._train_loader.state_dict(), indent=2) + "\n")
        super()._save_checkpoint(model, trial)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """The epoch and batch to start at. Trainer's own answer holds only while all epochs have one length."""
        start: tuple[int, int] = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        loader = self._train_loader
        if loader is None or checkpoint is None or self.args.ignore_data_skip:
            return start
        loader.load_state_dict(_saved_state(Path(checkpoint, STATE_FILE)))
        done = loader.reader.steps_done()
        if done == len(loader):
            return loader.epoch + 1, 0
        return loader.epoch, done - done % self.args.gradient_accumulation_steps

    def _evaluation(self, reader: Reader) -> Evaluation:
        args = self.args
        # A script that never chose one has the default, and the results do not depend on it.
        if args.per_device_eval_batch_size != transformers.TrainingArguments.per_device_eval_batch_size:
            _check_batch_size(reader, args.eval_batch_size, "per_device_eval_batch_size")
        if reader in self._evaluations:
            return self._evaluations[reader]
        self._follow_layout(reader)
        evaluation = Evaluation(
            evaluation_loader(reader, args.eval_batch_size, **self._loader_options()), self.accelerator
        )
        if args.dataloader_persistent_workers:
            self._evaluations[reader] = evaluation
        return evaluation

    def _follow_layout(self, reader: Reader) -> None:
        """Ranks that hold parts of one model, or of one sequence, are neighbours and need the same batches."""
        config = getattr(self.accelerator, "parallelism_config", None)
        # DeepSpeed's sequence parallelism wants a batch from each rank, and passes them round by itself.
        shares_batches = self.is_deepspeed_enabled and config is not None and config.sp_backend == "deepspeed"
        peers = self.get_tp_size() * self.get_cp_size() * (1 if shares_batches else self.get_sp_size())
        if peers == 1:
            return
        rank, world_size = self.args.process_index // peers, self.args.world_size // peers
        if not reader.given.counts_ranks:
            reader.assume_rank(rank, world_size)
        elif reader.place.world_size > world_size:
            raise UsageError(
                f"Trainer's parallel layout has {counted(world_size, 'data rank')}, but the Reader was told of "
                f"{reader.place.world_size}. Leave out its arguments for the rank, and Trainer sets them."
            )

    def _loader_options(self) -> dict[str, Any]:
        self._set_signature_columns_if_needed()
        columns = self._signature_columns if self.args.remove_unused_columns else None
        options = {name: getattr(self.args, f"dataloader_{name}") for name in _WORKER_OPTIONS}
        return {"collate_fn": functools.partial(_collate, self.data_collator, columns), **options}


def _check_batch_size(reader: Reader, batch_size: int, argument: str) -> None:
    if batch_size != reader.batch_size:
        raise UsageError(
            f"{argument} gives a batch size of {batch_size} for each process, but the Reader's batch_size is "
            f"{reader.batch_size}. Make them equal."
        )


def _saved_state(path: Path) -> Any:
    way_out = "Resume from another checkpoint, or pass ignore_data_skip=True to start the epoch again."
    if not path.exists():
        raise Error(f"{path} is missing, so the position in the data is unknown. {way_out}")
    try:
        with explaining_os_errors():
            return json.loads(path.read_bytes())
    except ValueError as error:
        raise Error(f"{path} is damaged ({error}). {way_out}") from None


def _collate(collator: Callable[[list[Any]], Any], columns: list[str] | None, batch: Batch) -> Any:
    samples = samples_of(batch) if isinstance(batch, dict) else batch  # every collator of transformers takes a list
    return collator([_ModelInputs(sample, columns) if hasattr(sample, "keys") else sample for sample in samples])


class _ModelInputs(dict[str, Any]):
    """Lists only the columns meant for the model, but a collator that asks for another by name gets it."""

    def __init__(self, sample: Any, columns: list[str] | None) -> None:
        names = [name for name in sample if name not in _BOOKKEEPING and (columns is None or name in columns)]
        super().__init__((name, sample[name]) for name in names)
        self._sample = sample

    def __missing__(self, name: str) -> Any:
        return self._sample[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
