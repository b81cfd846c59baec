"""A rank's samples as a webdataset pipeline, which refuses a second split and can be resumed."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import webdataset
from webdataset import filters

from shardtool.adapters.rebatching import Batching
from shardtool.adapters.streams import SampleStream
from shardtool.adapters.webdataset.decoding import ImageHandler, decode_plain
from shardtool.core.errors import Error
from shardtool.core.samples import Sample
from shardtool.reader.reader import Reader, expect_reader
from shardtool.schedule.states import parse_state


def as_pipeline(reader: Reader) -> Any:
    """Each iteration is one of the reader's. DataLoader workers take its steps in turn."""
    return _Pipeline(expect_reader(reader, "as_pipeline"))


def _is_random(stage: Any) -> bool:
    functions = filters.shuffle.f, filters.rsample.f
    return isinstance(stage, filters.detshuffle) or getattr(stage, "f", None) in functions


def _batching_of(stage: Any) -> Batching | None:
    if getattr(stage, "f", None) is not filters.batched.f:
        return None
    given = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
    given.apply_defaults()
    return Batching(given.arguments["batchsize"], not given.arguments["partial"])


def _with_bytes_decoded(decoder: Any, sample: Sample) -> Sample:
    """An annotation has its type already, and webdataset refuses whatever is not bytes."""
    encoded = {name: value for name, value in sample.items() if isinstance(value, bytes) or name.startswith("__")}
    return {**sample, **decoder(encoded)}


class _Pipeline(webdataset.FluidWrapper):  # type: ignore[misc]
    """Its stages have no state. So it resumes by reading the pass again and leaving out what it had delivered."""

    def __init__(self, reader: Reader) -> None:
        self._samples = SampleStream(reader, share_steps=True)
        super().__init__(self._samples)
        self._reader = reader
        self._pass: dict[str, Any] | None = None  # the state of the one under way
        self._loaded: dict[str, Any] | None = None

    def decode(
        self, *handlers: Any, post: Any = None, handler: Any = webdataset.reraise_exception, **options: Any
    ) -> Any:
        """Pickles stay bytes unless a handler takes them, since loading one runs whatever its author chose."""
        own = [ImageHandler(each) if isinstance(each, str) else each for each in handlers]
        decoder = webdataset.Decoder(own, post=[decode_plain] if post is None else post, **options)
        return self.map(functools.partial(_with_bytes_decoded, decoder), handler=handler)

    def state_dict(self) -> dict[str, Any]:
        return {**(self._loaded or self._pass or self._next_pass()), **self._samples.ending()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["delivered"] and any(map(_is_random, self.pipeline)):
            raise Error(
                "A pipeline with a random stage, such as `shuffle`, cannot resume within an epoch, because samples "
                "would be lost and repeated. Leave the stage out: the Reader shuffles each epoch in full."
            )
        state = self._samples.restore_ending(state, state["reader"])
        self._samples.catch_up()
        self._reader.load_state_dict(state["reader"])
        # It is compared with the reader's own state later, so one from an earlier release is brought up to date.
        self._loaded = {**state, "reader": parse_state(state["reader"]).to_dict()}

    def __iter__(self) -> Iterator[Any]:
        return self._samples.one_pass(self._items())

    def _items(self) -> Iterator[Any]:
        self._refuse_splitting()
        state, self._loaded = self._loaded, None
        if state is None or state["reader"] != self._reader.cursor.next_state():  # `set_epoch` has named another epoch
            state = self._next_pass()
        if self.repetitions == 1 and self.nsamples < 1:  # `repeat` and `with_epoch` set a length of their own.
            self._samples.check_batching(list(filter(None, map(_batching_of, self.pipeline))))
        self._pass = state
        for item in itertools.islice(super().__iter__(), state["delivered"], None):
            state["delivered"] += 1
            yield item
        self._pass = None

    def _next_pass(self) -> dict[str, Any]:
        return {"reader": self._samples.next_state(), "delivered": 0}

    def _refuse_splitting(self) -> None:
        _, ranks, _, workers = webdataset.utils.pytorch_worker_info()
        for stage, parts in (webdataset.split_by_node, ranks), (webdataset.split_by_worker, workers):
            if parts > 1 and any(getattr(each, "func", each) is stage for each in self.pipeline):
                raise Error(f"These samples are already split by rank and worker. Leave out `{stage.__name__}`.")
