"""Giving every sample of an optimizer step the same weight, whatever the size of its batch.

A loss that uses `num_items_in_batch` is divided by the tokens of the whole step. Any other is a mean over its batch,
and Trainer would count a batch of one like a batch of a hundred.
"""

import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from shardtool.reader.reader import Reader


def has_varying_batches(reader: Reader) -> bool:
    """If batches have one size, their losses are not weighed anew, so the results equal the stock Trainer's."""
    return bool(reader.manifest.buckets or reader.manifest.exclusions)


class Shares:
    def __init__(self, reader: Reader, accelerator: Any, is_causal: bool | None) -> None:
        self._reader, self._accelerator, self._is_causal = reader, accelerator, is_causal
        self._are_batch_means: bool | None = None  # The first batch shows it.
        self._sizes: list[int] = []  # of the batches that were fetched for this step
        self._factors: deque[Any] = deque()
        self._total: Any = 0  # samples so far, counting each peer's. It stays on the device, so that no step waits.

    @property
    def samples(self) -> float:
        """Those that all data ranks have been given so far."""
        return float(self._total) * self._reader.place.world_size / int(self._accelerator.num_processes)

    def counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A collated batch may have any form, so its size is taken from the Reader's counts."""
        before = self._real_samples()
        for batch in batches:
            self._sizes.append(self._real_samples() - before)
            before += self._sizes[-1]
            yield batch

    def _real_samples(self) -> int:
        return self._reader.statistics.samples - self._reader.statistics.padding

    def settle(self) -> None:
        """Work out the factors. Every process must call this once it has fetched a step's batches."""
        sizes, self._sizes = torch.tensor(self._sizes, dtype=torch.int64, device=self._accelerator.device), []
        total = self._accelerator.gather(sizes.sum()).sum()
        self._factors = deque(sizes * len(sizes) * self._accelerator.num_processes / total.clamp(min=1))
        self._total += total

    def watching(self, trainer: Any, count: Any) -> Any:
        """The `num_items_in_batch` for the next batch.

        Trainer assumes that every model with **kwargs uses it, but Whisper, BERT and many others do not. Where that is
        in doubt, the first count asks for a gradient, so that the loss's graph shows whether it was used.
        """
        if self._are_batch_means is not None:
            return count
        if trainer.loss_is_scaled_for_ga is not None:
            self._are_batch_means = not trainer.loss_is_scaled_for_ga
        elif trainer.compute_loss_func is not None or _has_summed_loss(trainer.model):
            self._are_batch_means = False
        elif count is None or not trainer.model_accepts_loss_kwargs:
            self._are_batch_means = True
        elif self._is_causal or "num_items_in_batch" in inspect.signature(trainer.model.forward).parameters:
            self._are_batch_means = False
        else:
            return torch.as_tensor(count).float().clone().requires_grad_()
        return count

    def next_factor(self, loss: Any, count: Any) -> Any:
        """For a mean over a batch, the batch's size over the mean size of the step's batches."""
        if self._are_batch_means is None:
            self._are_batch_means = not _depends_on(loss, count)
        return self._factors.popleft() if self._are_batch_means else 1


def _has_summed_loss(model: Any) -> bool:
    """CTC models such as wav2vec 2.0 sum their loss by default, which already weighs all samples alike."""
    configs = (getattr(each, "config", None) for each in model.modules() if type(each).__name__.endswith("ForCTC"))
    return any(getattr(each, "ctc_loss_reduction", None) == "sum" for each in configs)


def _depends_on(result: Any, leaf: Any) -> bool:
    waiting, seen = [result.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if getattr(node, "variable", None) is leaf:
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False
