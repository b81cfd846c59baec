"""The Trainer itself: which of the stock one's methods must differ when a Reader supplies the batches."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardtool.adapters.frameworks import framework
from shardtool.adapters.torch.loader import Loader
from shardtool.adapters.torch.packs import collate_packed
from shardtool.adapters.transformers.arguments import (
    check_batch_size,
    check_training_arguments,
    preview,
    training_remainder,
    with_remainder,
)
from shardtool.adapters.transformers.batches import Collation, Separation
from shardtool.adapters.transformers.checkpoints import resume, save_between_steps, save_state
from shardtool.adapters.transformers.evaluation import Evaluation, evaluation_loader, gather_uneven
from shardtool.adapters.transformers.shares import Shares, has_varying_batches
from shardtool.adapters.transformers.vocabulary import check_tokenizer, embedded_ids
from shardtool.core.arguments import counted
from shardtool.core.errors import UsageError
from shardtool.core.samples import IGNORED, LABELS, LOSS_MASKS, SEQ_LENGTHS
from shardtool.reader.reader import Reader
from shardtool.reader.statistics import WAITING_METRIC

if TYPE_CHECKING:
    from shardtool.adapters.transformers.trl_rows import Preparations

transformers = framework("transformers")

_WORKER_OPTIONS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")


class Trainer(transformers.Trainer):  # type: ignore[name-defined, misc]
    """Other datasets are treated as `transformers.Trainer` treats them. docs/frameworks.md has the details."""

    train_dataset: Any
    eval_dataset: Any
    model_wrapped: Any
    _train_loader: Loader | None = None
    _shares: Shares | None = None
    _evaluated_steps: int | None = None  # of the latest evaluation, if it was of a Reader
    _checkpoint: str | None = None  # that this run resumes from
    _start: tuple[int, int] | None = None  # the epoch and the batch at which it does
    _before_fetch: tuple[int, dict[str, Any]] | None = None  # the count of steps and the Reader's state

    def __init__(self, *arguments: Any, **options: Any) -> None:
        given = *arguments, *options.values()
        self.origins: list[dict[str, Any]] = []  # one for each row of the latest predictions, under `with_origin`
        self._evaluations: dict[Reader, Evaluation] = {}
        self._trl: Preparations | None = None
        args = next((each for each in given if isinstance(each, transformers.TrainingArguments)), None)
        if any(kind.__module__.startswith("trl.") for kind in type(self).__mro__):
            self._init_trl(arguments, options, args)
        else:
            self._init_stock(arguments, options, args)
        is_given = any(each is self.data_collator for each in given)
        self._default_collator = None if is_given else self.data_collator

    def _init_stock(self, arguments: tuple[Any, ...], options: dict[str, Any], args: Any) -> None:
        """Trainer asks for the training set's length, which a Reader may refuse this early. So it gets a preview."""
        training = options.get("train_dataset", next((each for each in arguments if isinstance(each, Reader)), None))
        shown = preview(training, args, training.transform) if isinstance(training, Reader) else training
        super().__init__(
            *(shown if each is training else each for each in arguments),
            **{name: shown if each is training else each for name, each in options.items()},
        )
        self.train_dataset, self.eval_dataset = (
            training if each is shown else each for each in (self.train_dataset, self.eval_dataset)
        )

    def _init_trl(self, arguments: tuple[Any, ...], options: dict[str, Any], args: Any) -> None:
        """TRL's trainers take only datasets, and prepare them as they start."""
        from shardtool.adapters.transformers.trl_rows import Preparations  # It imports TRL, which is optional.

        self._trl = trl = Preparations()
        given = *arguments, *options.values()
        if any(isinstance(each, Reader) for each in given):
            self._check_own_order("train")
        training = next((each for each in arguments if isinstance(each, Reader)), None)  # It precedes eval_dataset.
        super().__init__(
            *(trl.stand_ins(each, args, each is training) for each in arguments),
            **{name: trl.stand_ins(each, args, name == "train_dataset") for name, each in options.items()},
        )
        self.eval_dataset, self.train_dataset = trl.readers(self.eval_dataset), trl.readers(self.train_dataset)

    def get_train_dataloader(self) -> Any:
        reader, args = self.train_dataset, self.args
        self._train_loader = self._before_fetch = self._shares = None
        if not isinstance(reader, Reader):
            return super().get_train_dataloader()
        self._check_own_order("train")
        check_training_arguments(reader, args)
        check_batch_size(reader, self._train_batch_size, "per_device_train_batch_size")
        check_tokenizer(reader, self._text_tokenizer)
        self._follow_layout(reader)
        remainder = training_remainder(reader, args)
        reader = self._trl.prepared(reader, args, remainder, is_training=True) if self._trl else reader
        reader = with_remainder(reader, remainder)
        if reader.remainder == "keep" and args.world_size > 1:
            raise UsageError('With remainder="keep" ranks may differ in steps, and training would hang. Leave it out.')
        save_between_steps(self.callback_handler.callbacks)
        collation = self._collation(reader)
        self._separate = Separation(self, collation)
        self._shares = Shares(reader, self.accelerator, collation.is_causal) if has_varying_batches(reader) else None
        self._train_loader = Loader(reader, collate_fn=collation.for_training, **self._worker_options())
        return self._train_loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        dataset = self._trl.readers(dataset) if self._trl else dataset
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

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        if self._train_loader is not None:
            if self._start and self._before_fetch is None:  # With other batches than before, it may be in mid-step.
                num_batches -= self._start[1] % self.args.gradient_accumulation_steps
            self._before_fetch = self.state.global_step, self._train_loader.state_dict()
            epoch_iterator = map(self._separate, epoch_iterator)
        if self._shares is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        fetched = super().get_batch_samples(self._shares.counting(epoch_iterator), num_batches, device)
        self._shares.settle()
        return fetched

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        real = [
            {**batch, LABELS: batch[LABELS].new_full(batch[LABELS].shape, IGNORED)}
            if _is_padding(batch) and hasattr(batch.get(LABELS), "shape")
            else batch
            for batch in batch_samples
        ]
        count = super()._get_num_items_in_batch(real, device)
        return count if count is None else count + (count == 0)  # The loss of a step of padding is divided by it too.

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        accelerator, shares, backward = self.accelerator, self._shares, self.accelerator.backward
        count = shares.watching(self, num_items_in_batch) if shares else num_items_in_batch
        factor: Any = 1

        def weighed_backward(loss: Any, **how: Any) -> None:
            nonlocal factor
            factor = (shares.next_factor(loss, count) if shares else 1) * (not _is_padding(inputs))
            backward(factor * loss, **how)

        with contextlib.ExitStack() as replacements:
            if self._trl and self._train_loader is not None:
                replacements.enter_context(_replacing(accelerator, "gather", gather_uneven))  # for TRL's metrics
            if shares or _is_padding(inputs):
                replacements.enter_context(_replacing(accelerator, "backward", weighed_backward))
            loss = super().training_step(model, inputs, count)
        return factor * loss

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._trl:
            eval_dataset = self._trl.stand_ins(eval_dataset, self.args, is_training=False)
        return super().evaluate(eval_dataset, *args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        output = super().predict(*args, **kwargs)
        self._correct_evaluation_speed(output.metrics)
        return output

    def _correct_evaluation_speed(self, metrics: dict[str, float]) -> None:
        """Trainer counts the steps that full batches of its own size would have taken."""
        steps, self._evaluated_steps = self._evaluated_steps, None
        for prefix in [name.removesuffix("_runtime") for name in metrics if name.endswith("_runtime")]:
            if steps and (seconds := metrics[f"{prefix}_runtime"]):
                metrics[f"{prefix}_steps_per_second"] = round(steps / seconds, 3)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with self._leaving_the_model_unprepared(), contextlib.ExitStack() as replacements:
            if not isinstance(dataloader, Evaluation):
                return super().evaluation_loop(dataloader, *args, **kwargs)
            reader, step = dataloader.reader, self.prediction_step
            is_shared = self.args.average_tokens_across_devices and 1 < reader.place.world_size == self.args.world_size
            if is_shared or has_varying_batches(reader):
                step = dataloader.weighing_ranks(super()._get_num_items_in_batch, step)
            replacements.enter_context(_replacing(self, "prediction_step", dataloader.noting_loss(step)))
            replacements.enter_context(dataloader.serving(self))
            if self._trl:  # TRL gathers metrics of its own, and takes all ranks' batches to be real and of one size.
                replacements.enter_context(_replacing(self.accelerator, "gather", dataloader.gather))
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        self.origins, self._evaluated_steps = dataloader.origins, dataloader.steps
        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if has_varying_batches(reader) and math.isfinite(output.metrics.get(name, math.nan)):
            output.metrics[name] = dataloader.loss_by_tokens(output.metrics[name])
        return output._replace(num_samples=dataloader.samples)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._train_loader is not None and ("loss" in logs or "train_loss" in logs):
            reader, is_summary = self._train_loader.reader, "train_loss" in logs
            stats = reader.stats()
            whole_run = stats["waited_seconds"] / max(stats["seconds"], 1e-9)
            logs[WAITING_METRIC] = whole_run if is_summary else reader.statistics.recent_waiting()
            logs.update(reader.statistics.metrics())
        if self._shares and logs.get("train_runtime"):
            logs["train_samples_per_second"] = round(self._shares.samples / logs["train_runtime"], 3)
        self._correct_evaluation_speed(logs)
        super().log(logs, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint that Trainer has finished, or pushes to the Hub, always has it.
        if self._train_loader is not None and self.args.should_save:
            step, state = self.state.global_step, self._train_loader.state_dict()
            if self._before_fetch and self._before_fetch[0] == step:  # The latest batches have not reached the weights.
                state = self._before_fetch[1]
            save_state(self._checkpoint_folder(trial), state)
        super()._save_checkpoint(model, trial)

    def _checkpoint_folder(self, trial: Any) -> Path:
        return Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Notes the checkpoint. In `train` that would be too early, since a base class may still choose another."""
        self._checkpoint = kwargs.get("resume_from_checkpoint")
        return super()._inner_training_loop(*args, **kwargs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Trainer finds its place and its end by counting steps, which holds only while all epochs have one length."""
        loader, self._start = self._train_loader, None
        if loader is None:
            return super().set_initial_training_values(args, dataloader)
        # It comes first, because the length of a run with a budget depends on the steps that it has taken.
        resumed = None if self._checkpoint is None or args.ignore_data_skip else resume(loader, self._checkpoint)
        values = super().set_initial_training_values(args, dataloader)
        values = self._resumed_values(args, len(loader), values, *resumed) if resumed else values
        if loader.reader.manifest.budget and values[0] > 1:
            raise loader.reader.past_the_run("Trainer would go past its end: pass num_train_epochs=1 and no max_steps.")
        return values

    def _resumed_values(self, args: Any, batches: int, values: Any, epoch: int, batch: int, taken: int) -> Any:
        self._start = epoch, batch
        epochs, steps_per_epoch, *others, batches_per_epoch, max_steps = values
        if batches_per_epoch != batches and (batch or taken % steps_per_epoch):
            raise UsageError(
                "DeepSpeed's sequence parallelism holds batches back, so a run cannot be resumed in mid-epoch. Resume "
                "from a checkpoint at the end of an epoch, or pass ignore_data_skip=True to start the epoch again."
            )
        # This many more steps were taken than today's batches would have needed to get as far.
        surplus = taken - (epoch * steps_per_epoch + batch // args.gradient_accumulation_steps)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - surplus) / steps_per_epoch)
        else:
            max_steps += surplus
        return epochs, steps_per_epoch, *others, batches_per_epoch, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        start = super()._init_training_state(*args, **kwargs)
        return self._start or start

    def _run_epoch(self, **options: Any) -> Any:
        """Trainer cannot start before batch 0, so an epoch that has more batches left than usual is made longer."""
        if self._start and self._start[0] == options["epoch"] and self._start[1] < 0:
            accumulated = self.args.gradient_accumulation_steps
            extra_steps = -(self._start[1] // accumulated)
            options["num_update_steps_per_epoch"] += extra_steps
            options["steps_in_epoch"] += extra_steps * accumulated
            options["steps_trained_in_current_epoch"] += extra_steps * accumulated
        return super()._run_epoch(**options)

    def _evaluation(self, reader: Reader) -> Evaluation:
        args = self.args
        # The default size may differ from the Reader's, since each sample counts once at any size.
        if args.per_device_eval_batch_size != transformers.TrainingArguments.per_device_eval_batch_size:
            check_batch_size(reader, args.eval_batch_size, "per_device_eval_batch_size")
        if reader in self._evaluations:
            return self._evaluations[reader]
        self._check_own_order("eval")
        check_tokenizer(reader, self._text_tokenizer)
        self._follow_layout(reader)
        collation = self._collation(reader)
        prepared = self._trl.prepared(reader, args, "mask", is_training=False) if self._trl else reader
        batch_size = reader.batch_size if reader.batch_budget else args.eval_batch_size
        loader = evaluation_loader(prepared, batch_size, collation, **self._worker_options())
        evaluation = Evaluation(loader, self.accelerator, Separation(self, collation))
        if args.dataloader_persistent_workers:
            self._evaluations[reader] = evaluation
        return evaluation

    def _follow_layout(self, reader: Reader) -> None:
        """Ranks that hold parts of one model, or of one sequence, are neighbours and need the same batches."""
        config = getattr(self.accelerator, "parallelism_config", None)
        # DeepSpeed's sequence parallelism wants a batch from each rank, and passes them round by itself.
        shares_batches = self.is_deepspeed_enabled and config is not None and config.sp_backend == "deepspeed"
        peers = self.get_tp_size() * self.get_cp_size() * (1 if shares_batches else self.get_sp_size())
        if shares_batches and self.get_sp_size() > 1 and has_varying_batches(reader):
            raise UsageError(
                "DeepSpeed's sequence parallelism needs as many rows from each rank, but with buckets or --exclude the "
                "batches vary in size. Plan without those; --where leaves samples out and keeps the batches full."
            )
        if peers == 1:
            return
        rank, world_size = self.args.process_index // peers, self.args.world_size // peers
        if not reader.given.counts_ranks:
            reader.assume_rank(rank, world_size)
        elif (told := with_remainder(reader, "mask").place.world_size) > world_size:
            raise UsageError(
                f"Trainer's parallel layout has {counted(world_size, 'data rank')}, but the Reader was told of "
                f"{told}. Leave out its arguments for the rank, and Trainer sets them."
            )

    @contextlib.contextmanager
    def _leaving_the_model_unprepared(self) -> Iterator[None]:
        """accelerate puts no DDP around a model that it has prepared for evaluation, so ranks would train apart."""
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        is_first_use = not self.accelerator._models and self.model_wrapped is self.model
        yield
        if is_first_use and self.args.world_size > 1 and not is_sharded:
            self.model._is_accelerate_prepared, self.model_wrapped = False, self.model

    def _check_own_order(self, phase: str) -> None:
        """A trainer that picks its own samples, as GRPO repeats each prompt for its group, would be passed over."""
        classes = type(self).__mro__
        for kind in classes[: classes.index(transformers.Trainer)]:
            is_passed_over = f"get_{phase}_dataloader" in vars(kind) and kind in classes[classes.index(Trainer) + 1 :]
            if is_passed_over or f"_get_{phase}_sampler" in vars(kind):
                raise UsageError(
                    f"{kind.__name__} chooses the samples of each batch itself, but a Reader's batches are fixed. "
                    "Give it a datasets.Dataset in place of the Reader."
                )

    @property
    def _text_tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    def _worker_options(self) -> dict[str, Any]:
        return {name: getattr(self.args, f"dataloader_{name}") for name in _WORKER_OPTIONS}

    def _collation(self, reader: Reader) -> Collation:
        self._set_signature_columns_if_needed()
        collator, model = self.data_collator, self.accelerator.unwrap_model(self.model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # within PEFT
        is_default = collator is self._default_collator
        is_stock = is_default and (
            collator is transformers.default_data_collator or isinstance(collator, transformers.DataCollatorWithPadding)
        )
        is_from_sft = is_default and self._trl is not None and type(collator) is self._trl.sft_collator
        is_causal = None
        if isinstance(model, transformers.PreTrainedModel):
            is_causal = model.can_generate() and not model.config.is_encoder_decoder
        named = inspect.signature(model.forward).parameters
        has_own_loss = not self._trl and type(self).compute_loss is not Trainer.compute_loss
        handed_on = {name for name in (*LOSS_MASKS, SEQ_LENGTHS) if name in named}
        return Collation(
            collator,
            columns=self._signature_columns if self.args.remove_unused_columns else None,
            origins=reader.origin_columns,
            handed_on=frozenset(handed_on.union(LOSS_MASKS) if has_own_loss else handed_on),
            is_causal=is_causal,
            collates_tokens=is_stock,
            collates_packs=collator is collate_packed or is_from_sft or (is_stock and is_causal is not False),
            pad_id=getattr(self._text_tokenizer, "pad_token_id", None) or 0,
            known_ids=embedded_ids(model) if is_causal is not None else None,
        )


def _is_padding(batch: Any) -> bool:
    return getattr(batch, "is_padding", False) is True


@contextlib.contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Puts `value` in front of a method of the owner's class."""
    setattr(owner, name, value)
    try:
        yield
    finally:
        vars(owner).pop(name, None)
