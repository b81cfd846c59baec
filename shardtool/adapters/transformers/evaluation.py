"""Making the evaluation loop of a Hugging Face Trainer count each sample once.

All ranks must take every step, since each step gathers. So the reader masks its padding, the padding is removed
before collation, and the ranks gather batches of unequal sizes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import operations  # type: ignore[import-untyped]

from shardtool.adapters.torch.gathers import gather_rows
from shardtool.adapters.torch.loader import Loader
from shardtool.adapters.torch.workers import Collate
from shardtool.core.samples import PADDING, Batch, Columns, Sample, Transform
from shardtool.reader.columns import samples_of
from shardtool.reader.reader import Reader


def evaluation_loader(reader: Reader, batch_size: int | None, collate_fn: Collate, **options: Any) -> Loader:
    """Yields each batch with the origins of its real samples. `reader` stays as it is: it may be training too."""
    names, wrapper = reader.origin_columns, _with_origins if reader.batch_format == "numpy" else _boxed
    transform = functools.partial(wrapper, reader.transform, names)
    masked = reader.variant(batch_size=batch_size, remainder="mask", transform=transform)
    return Loader(masked, collate_fn=functools.partial(_collate_real, collate_fn, names), **options)


def _origins(names: Sequence[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _with_origins(transform: Transform | None, names: Sequence[str], batch: Columns) -> Any:
    origins, columns = _origins(names, batch), batch if transform is None else transform(batch)
    return {**columns, **origins} if isinstance(columns, Mapping) else columns


def _boxed(transform: Transform | None, names: Sequence[str], sample: Any) -> dict[str, Any] | None:
    """Puts the sample in a dict, since the reader marks padding only in dicts and a transform may return anything."""
    origins, sample = _origins(names, sample), sample if transform is None else transform(sample)
    return None if sample is None else {"sample": sample, "origins": origins}


def _collate_real(collate: Collate, names: Sequence[str], batch: Batch) -> tuple[Any, list[Sample]]:
    if isinstance(batch, dict):
        samples = samples_of(batch)
        batch = [{"sample": each, "origins": _origins(names, each), PADDING: each[PADDING]} for each in samples]
    real = [box for box in batch if not box[PADDING]]
    # A rank that has only padding still runs the model, which may be sharded. Its output is discarded.
    return collate([box["sample"] for box in real or batch[:1]]), [box["origins"] for box in real]


class Evaluation:
    """Stands in for the evaluation DataLoader."""

    def __init__(self, loader: Loader, accelerator: Any, arrange: Callable[[Any], Any]) -> None:
        self.reader = loader.reader
        self.samples = 0  # so far, on all ranks
        self.steps = 0
        self.origins: list[Sample] = []  # of those samples, in the order of their predictions
        self.end_of_dataloader = False  # accelerate reads these two
        self.remainder = -1
        self._loader = loader
        self._accelerator = accelerator
        self._arrange = arrange
        self._real = 0  # in this rank's latest batch
        self._is_loss_next = False
        self._totals: list[torch.Tensor] = []  # for each step, the sum of all ranks' losses and the count of tokens

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        places = _from_all(self.reader.place.rank, self._accelerator.device)
        first_of_peers = places.index(self.reader.place.rank) == self._accelerator.process_index
        self._loader.set_epoch(0)
        counted, self.steps, self.origins, self._totals = 0, 0, [], []
        for batch, origins in self._loader:
            self.steps += 1
            self._real, self.end_of_dataloader = len(origins) * first_of_peers, self.steps == len(self)
            counted += self._real
            if self.reader.origin_columns:
                self.origins += operations.gather_object(origins[: self._real])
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

    def noting_loss(self, prediction_step: Callable[..., Any]) -> Any:
        """The loss is the first thing that Trainer gathers after a step."""

        def step(*args: Any, **kwargs: Any) -> Any:
            loss, *outputs = prediction_step(*args, **kwargs)
            self._is_loss_next = loss is not None and loss.numel() == 1
            return loss, *outputs

        return step

    def gather(self, data: Any) -> Any:
        if self._is_loss_next:  # Trainer has repeated it to its own batch size, however many samples there were.
            data, self._is_loss_next = data[:1].repeat(self._real), False
        if isinstance(data, list) and not any(map(torch.is_tensor, data)):
            return operations.gather_object(data if self._real else [])
        return operations.recursively_apply(self._gather_rows, data)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor if tensor.ndim else tensor[None]
        return gather_rows(operations.gather, tensor if self._real else tensor[:0])

    def weighing_ranks(self, count_items: Callable[..., Any], prediction_step: Callable[..., Any]) -> Any:
        """A `prediction_step` whose loss is the mean over the tokens of all ranks, as the stock Trainer's is."""

        def step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            items = count_items([inputs], self._accelerator.device)
            loss, *outputs = prediction_step(model, inputs, *args, **kwargs)
            if loss is None or items is None:
                return loss, *outputs
            items = items.sum().float() * bool(self._real)
            totals = operations.reduce(torch.stack([torch.where(items > 0, loss * items, 0), items]), "sum")
            self._totals.append(totals)
            return totals[0] / totals[1], *outputs

        return step

    def loss_by_tokens(self, by_samples: float) -> float:
        """Trainer weighs the steps by their samples, which with buckets would favour the short ones."""
        if not self._totals:  # The model's loss is no mean over tokens that Trainer could count.
            return by_samples
        totals = torch.stack(self._totals).cpu().double()
        loss, tokens = totals[totals.isfinite().all(dim=1)].sum(dim=0)
        return float(loss / tokens)


def gather_uneven(data: Any) -> Any:
    """As accelerate's `gather`, but ranks may have different numbers of rows."""
    return operations.recursively_apply(functools.partial(gather_rows, operations.gather), data)


def _from_all(number: int, device: Any) -> list[int]:
    return list(operations.gather(torch.tensor(number, device=device)).reshape(-1).tolist())
