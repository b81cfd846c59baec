"""Making the evaluation loop of a Hugging Face Trainer count each sample once.

All ranks must take every step, since each step gathers. So the reader masks its padding, the padding is removed
before collation, and the ranks gather batches of unequal sizes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import operations  # type: ignore[import-untyped]

from shardtool.adapters.torch.gathers import gather_rows
from shardtool.adapters.torch.loader import Collate, Loader
from shardtool.core.samples import PADDING, Batch, Transform
from shardtool.reader.columns import samples_of
from shardtool.reader.reader import Reader


def evaluation_loader(reader: Reader, batch_size: int, collate_fn: Collate, **options: Any) -> Loader:
    """Yields each batch with the count of its real samples. `reader` stays as it is: it may be training too."""
    transform = reader.transform if reader.batch_format == "numpy" else functools.partial(_boxed, reader.transform)
    masked = reader.variant(batch_size=batch_size, remainder="mask", transform=transform)
    return Loader(masked, collate_fn=functools.partial(_collate_real, collate_fn), **options)


def _boxed(transform: Transform | None, sample: Any) -> dict[str, Any] | None:
    """Puts the sample in a dict, since the reader marks padding only in dicts and a transform may return anything."""
    sample = sample if transform is None else transform(sample)
    return None if sample is None else {"sample": sample}


def _collate_real(collate: Collate, batch: Batch) -> tuple[Any, int]:
    boxes = (
        [{"sample": each, PADDING: each[PADDING]} for each in samples_of(batch)] if isinstance(batch, dict) else batch
    )
    real = [box["sample"] for box in boxes if not box[PADDING]]
    # A rank that has only padding still runs the model, which may be sharded. Its output is discarded.
    return collate(real or [boxes[0]["sample"]]), len(real)


class Evaluation:
    """Stands in for the evaluation DataLoader."""

    def __init__(self, loader: Loader, accelerator: Any, arrange: Callable[[Any], Any]) -> None:
        self.reader = loader.reader
        self.samples = 0  # so far, on all ranks
        self.end_of_dataloader = False  # accelerate reads these two
        self.remainder = -1
        self._loader = loader
        self._accelerator = accelerator
        self._arrange = arrange
        self._real = 0  # in this rank's latest batch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        places = _from_all(self.reader.place.rank, self._accelerator.device)
        first_of_peers = places.index(self.reader.place.rank) == self._accelerator.process_index
        self._loader.set_epoch(0)
        counted = 0
        for number, (batch, real) in enumerate(self._loader, 1):
            self._real, self.end_of_dataloader = real * first_of_peers, number == len(self)
            counted += self._real
            yield self._arrange(batch)
        self.samples = sum(_from_all(counted, self._accelerator.device))

    @contextlib.contextmanager
    def serving(self, trainer: Any) -> Iterator[None]:
        args, gradient_state = trainer.args, self._accelerator.gradient_state
        before = trainer.gather_function, args.average_tokens_across_devices
        trainer.gather_function = self.gather
        if self.reader.place.world_size == args.world_size:
            args.average_tokens_across_devices = False  # discarded outputs must not enter a shared denominator
        gradient_state._add_dataloader(self)  # batch_eval_metrics asks there for the last batch
        try:
            yield
        finally:
            gradient_state._remove_dataloader(self)
            trainer.gather_function, args.average_tokens_across_devices = before

    def gather(self, data: Any) -> Any:
        if isinstance(data, list) and not any(map(torch.is_tensor, data)):
            return operations.gather_object(data if self._real else [])
        return operations.recursively_apply(self._gather_rows, data)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor if tensor.ndim else tensor[None]
        # Trainer repeats a batch's loss to the full batch size, however few samples it had.
        if not self._real or tensor.shape == (self.reader.batch_size,):
            tensor = tensor[: self._real]
        return gather_rows(operations.gather, tensor)

    def weighing_ranks(self, count_items: Callable[..., Any], prediction_step: Callable[..., Any]) -> Any:
        """A `prediction_step` whose loss is the mean over the tokens of all ranks, as the stock Trainer's is."""

        def step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            items = count_items([inputs], self._accelerator.device)
            loss, *outputs = prediction_step(model, inputs, *args, **kwargs)
            if loss is None or items is None:
                return loss, *outputs
            items = items.sum().float() * bool(self._real)
            totals = operations.reduce(torch.stack([torch.where(items > 0, loss * items, 0), items]), "sum")
            return totals[0] / totals[1], *outputs

        return step


def gather_uneven(data: Any) -> Any:
    """As accelerate's `gather`, but ranks may have different numbers of rows."""
    return operations.recursively_apply(functools.partial(gather_rows, operations.gather), data)


def _from_all(number: int, device: Any) -> list[int]:
    return list(operations.gather(torch.tensor(number, device=device)).reshape(-1).tolist())
