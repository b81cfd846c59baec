"""One rank's batches."""

import copy
import functools
import inspect
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, get_args

from shardtool.core import urls
from shardtool.core.arguments import Location, counted, one_of, positive_number, whole_number
from shardtool.core.doubts import accepted_codes
from shardtool.core.errors import Error, UsageError, explaining_os_errors
from shardtool.core.samples import Transform
from shardtool.documents.codec import fingerprint
from shardtool.documents.dataset import dataset_names
from shardtool.documents.loading import load_manifest, store_of
from shardtool.documents.staged import StagedFolder
from shardtool.documents.state import LARGEST_BATCH, Remainder
from shardtool.reader.cursor import Cursor
from shardtool.reader.statistics import Delivery, Statistics, all_skipped
from shardtool.schedule.ranks import Launch, Place, RankArguments, dataloader_worker, process_group
from shardtool.schedule.run import Run, Step, default_remainder
from shardtool.schedule.runs import run_class

if TYPE_CHECKING:
    from shardtool.reader.assembly import Assembler


class ReadOnly(UsageError, AttributeError):
    pass


class Reader:
    """Yields this rank's batches, each a list of samples or a dict of columns, from a local folder.

    `stage` fills that folder, or with a manifest that has a cache the reader does. docs/reader.md
    describes every argument.
    """

    def __init__(
        self,
        manifest: Location,
        *,
        local: Location,
        batch_size: int | None = None,
        batch_budget: float | None = None,
        shuffle: bool = True,
        remainder: Remainder | None = None,
        transform: Transform | Sequence[Transform] | None = None,
        skip_bad: bool = False,
        batch_format: str = "samples",
        lists: str = "python",
        with_index: bool = False,
        with_origin: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        node: int | str | None = None,
        local_rank: int | None = None,
        ranks_per_node: int | None = None,
        accept: str | Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if remainder is not None:
            one_of("remainder", remainder, get_args(Remainder))
        one_of("batch_format", batch_format, ("samples", "numpy"))
        one_of("lists", lists, ("python", "numpy"))
        if skip_bad and batch_format == "numpy":
            raise UsageError('skip_bad needs batch_format="samples", since a batch of columns keeps its length.')
        self.batch_budget = None if batch_budget is None else positive_number("batch_budget", batch_budget)
        self.batch_size = None if batch_size is None and self.batch_budget else whole_number("batch_size", batch_size)
        self.shuffle = bool(shuffle)
        self.transform = _one_transform(transform, "batch" if batch_format == "numpy" else "sample")
        self.skip_bad = bool(skip_bad)
        self.batch_format = batch_format
        self._lists = lists
        self._with_index = bool(with_index)
        self.given = RankArguments(node, local_rank, ranks_per_node, rank, world_size)
        self._accept = accepted_codes(accept)
        self._folder = StagedFolder(local)
        self.name = shlex.quote(str(urls.location(manifest)))
        with explaining_os_errors():
            self.manifest, self._url = load_manifest(
                urls.normalize(manifest), self._folder, storage_options, self._accept
            )
        origins = (name for each in self.manifest.datasets if with_origin for name in each.origin_columns)
        self.origin_columns = tuple(dict.fromkeys(origins))  # Collators keep these from the model.
        if with_origin and any(not each.origins and each.arrangement != "source" for each in self.manifest.datasets):
            raise UsageError(
                f"{self.name} has a dataset that an earlier shardtool resharded, which recorded no origins. Reshard "
                "its source again, or leave with_origin out; with_index=True numbers the samples instead."
            )
        self._storage, self._storage_options = None, storage_options
        if self.manifest.cache:
            from shardtool.storage import Storage

            self._storage = Storage(storage_options).patient()
        self._parts = None
        if self.manifest.parts:
            from shardtool.documents.parts import Parts

            self._parts = Parts(store_of(self._url, storage_options), [self._url])
        self.remainder = remainder or default_remainder(self.manifest)
        self.cursor = Cursor(self.manifest, self.name, self.shuffle)
        self.statistics = Statistics(dataset_names([each.named_from(self._url) for each in self.manifest.datasets]))
        self._assembler: Assembler | None = None
        self._place: Place | None = None
        self._group: Launch | None = None  # the process group at the time when the place was found
        self._latest_run: Run | None = None
        self.worker_epochs: Any = None  # A stream sets this, to learn what DataLoader workers have read.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "worker_epochs" in vars(self):  # That one is the last to be set.
            raise ReadOnly(
                f"A Reader's {name} cannot be changed, since its position depends on its settings. Make a new Reader, "
                "and load this one's state_dict() into it."
            )
        super().__setattr__(name, value)

    @property
    def epoch(self) -> int:
        return self.cursor.epoch

    @functools.cached_property
    def classes(self) -> list[str]:
        """The class names in the order of their numbers. It is empty unless the data has one such list."""
        from shardtool.reader.classes import class_names
        from shardtool.storage import Storage

        return list(class_names(self.manifest, self._url, Storage(self._storage_options)))

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(epoch)

    def seek(self, epoch: int, step: int) -> None:
        """The next iteration starts at that step."""
        self.cursor.move_to(self.run.state_at(self._find_step(epoch, step)))

    def state_dict(self) -> dict[str, Any]:
        if self.worker_epochs and self.worker_epochs.have_read_from(self.cursor):
            raise Error(
                "DataLoader workers have read copies of this Reader, so its own state is out of date. Save the state "
                "of a shardtool.Loader or of torchdata's StatefulDataLoader, or call set_epoch first."
            )
        return self.cursor.state.to_dict()

    @property
    def key_digest(self) -> str | None:
        """Aligned parties get the same keys in every batch if this is equal, and they start from the same step."""
        planned = self.manifest.key_digest()
        batches = [self.batch_size, self.batch_budget] if self.batch_budget else self.batch_size
        return planned and fingerprint([planned, batches, self.shuffle, self.remainder, self.place.world_size])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor.load(state)
        try:
            place = self._place or self._find_place()
        except Error:
            return  # the launcher may not have started yet, and the first iteration checks again
        self.cursor.step(self._run_for(place))

    def stats(self) -> dict[str, Any]:
        """What all iterations so far have delivered and fetched, and how much of their time the loop has waited."""
        if self._assembler:
            self.statistics.fetched_bytes += self._assembler.newly_fetched()
            self.statistics.repaired += self._assembler.newly_repaired()
        return self.statistics.to_dict()

    def __len__(self) -> int:
        return self.run.length(self.cursor.step(self.run) if self.manifest.budget else Step(0, 0), self.place)

    def __iter__(self) -> Iterator[Any]:
        if dataloader_worker():
            raise Error("Every DataLoader worker would repeat this Reader's batches. Use shardtool.Loader(reader).")
        return self.iterate(self.read)

    def __getitem__(self, index: object) -> NoReturn:
        raise Error(
            "A Reader is already split by rank and batched, and a DataLoader or Trainer would split it again. Use "
            "shardtool.Loader(reader) or shardtool.adapters.transformers.Trainer; for one batch, "
            "reader.batch(epoch, step)."
        )

    def batch(self, epoch: int, step: int) -> Any:
        """Any batch, without moving the reader."""
        found = self._find_step(epoch, step)
        if not self.run.steps_left(found, self.place):
            raise UsageError(f'There is no step {step}: with remainder="keep", this rank has run out before it.')
        return next(self.read(found, 1)).batch or []

    # What follows, up to the private methods, serves Loader and the adapters.

    @property
    def place(self) -> Place:
        """Found on first use, because Lightning sets its variables late, and again once a process group starts."""
        group = process_group()
        if self._place is None or (group and group != self._group):
            place = self._find_place()
            if place != self._place:
                self._refuse_split_parties(place)
                self._assembler = self._new_assembler(place.node)  # which checks the node's files
            self._place, self._group = place, group
        return self._place

    @property
    def run(self) -> Run:
        return self._run_for(self.place)

    def assume_rank(self, rank: int, world_size: int) -> None:
        """For a framework that knows its parallel layout. It has the effect of those two arguments."""
        staged = "staged" if self.given.node == "staged" else None
        self.given, self._place = RankArguments(staged, rank=rank, world_size=world_size), None

    @property
    def total_samples(self) -> int:
        """Of all ranks together, without padding."""
        return sum(self.manifest.lengths)

    @functools.cached_property
    def identity(self) -> str:
        """Readers agree on it if their manifests give the same order on the same nodes."""
        return fingerprint([StagedFolder.identity(self.manifest), self.manifest.lineage, *self.manifest.exclusions])

    batch_sampler = None  # Lightning expects one of whatever has a sampler

    @property
    def sampler(self) -> "Reader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def variant(self, *, batch_size: int | None, remainder: Remainder, transform: Transform | None) -> "Reader":
        """A reader of the same samples, with a position of its own."""
        other = copy.copy(self)
        vars(other).update(batch_size=batch_size, remainder=remainder, transform=transform, worker_epochs=None)
        other.cursor, other.statistics = (
            Cursor(self.manifest, self.name, self.shuffle),
            Statistics(self.statistics.names),
        )
        other._assembler, other._latest_run = self._assembler, None
        if self._place:
            other._run_for(self._place)
        return other

    def at(self, cursor: Cursor) -> "Reader":
        """This reader at another position. The two share their open files."""
        assembler = self._opened_assembler()
        other = copy.copy(self)
        other.cursor, other._assembler = cursor, assembler
        return other

    def steps_done(self) -> int:
        """Of this epoch, at today's batch size and topology, whichever the position was reached with.

        It is negative if a change of plan has left buckets that need more steps than those of a whole epoch.
        """
        return len(self) - self.run.steps_left(self.cursor.step(self.run), self.place)

    def past_the_run(self, cause: str) -> UsageError:
        assert self.manifest.budget
        return UsageError(
            f"{self.name} is a whole run in one epoch. {cause} To train for longer, lengthen the run: shardtool plan "
            f"--from {self.name} -o {self.name} --resume STATE --{self.manifest.budget.unit} N"
        )

    def next_step(self) -> Step:
        """Where an iteration would begin now."""
        return self.cursor.start(self.run)

    def batch_sizes(self, step: Step) -> list[int]:
        """Those of all ranks, padding included."""
        return self.run.batch_sizes(step)

    def iterate(self, fetch: Callable[[Step, int], Iterable[Delivery]]) -> Iterator[Any]:
        """One iteration. `fetch(first, count)` gives the batches of that many steps."""
        cursor, run, first = self.cursor, self.run, self.next_step()
        if first.epoch and self.manifest.budget and any(self.manifest.budget.max_passes):
            raise self.past_the_run(f"Epoch {first.epoch} would exceed its --max-passes.")
        iteration, count, delivered = cursor.begin(first), run.steps_left(first, self.place), False
        for number, batch in enumerate(self.statistics.counting(fetch(first, count)) if count else (), 1):
            cursor.advance(iteration, run, run.after(first, number), finished=number == count)
            if batch is not None:
                delivered = True
                yield batch
        if count and not delivered and not first.consumed and not first.carried:
            raise all_skipped(self.place.rank)
        # With "keep", a rank that has run out ends where the others will.
        if not count or count < run.steps_left(first):
            left = run.steps_left(first)
            cursor.advance(iteration, run, run.after(first, left) if left else None, finished=True)

    def step_after(self, step: Step, count: int) -> Step:
        return self._run_for(self._place or self.place).after(step, count)

    def read(self, first: Step, count: int, stride: int = 1) -> Iterator[Delivery]:
        """The batches of `count` steps that lie `stride` apart."""
        from shardtool.reader.batching import Batcher

        batcher = Batcher(
            self._opened_assembler(), self.run, self.place, self.transform, self.skip_bad, self._must_align
        )
        return batcher.batches(first, count, stride)

    def __getstate__(self) -> dict[str, Any]:
        """Open files cannot be pickled, and a worker opens its own."""
        return {**self.__dict__, "_assembler": None}

    def _opened_assembler(self) -> "Assembler":
        node = self.place.node
        self._assembler = self._assembler or self._new_assembler(node)
        return self._assembler

    def _new_assembler(self, node: int) -> "Assembler":
        # The code that reads shards is loaded when the first are opened.
        from shardtool.documents.staged_shards import LocalShare
        from shardtool.reader.opening import new_assembler

        share = LocalShare(self.manifest, self._url, self.name, self._folder, node)
        options = self.batch_format, self._lists, self._with_index, bool(self.origin_columns)
        return new_assembler(share, self._storage, self._storage_options, *options)

    def _find_step(self, epoch: int, step: int) -> Step:
        epoch, step = whole_number("The epoch", epoch, least=0), whole_number("The step", step, least=0)
        return self.run.find(epoch, step, self.cursor.step(self.run))

    def _run_for(self, place: Place) -> Run:
        if self._latest_run is None or self._latest_run.world_size != place.world_size:
            pace = place.world_size, self.batch_size or LARGEST_BATCH, self.remainder
            run = run_class(self.manifest)(
                self.manifest, self.name, self.shuffle, *pace, self._parts, self.batch_budget or 0.0
            )
            run.check_fit()
            self._latest_run = run
        return self._latest_run

    def _find_place(self) -> Place:
        from shardtool.schedule.places import Placer

        def staged_nodes() -> list[int]:
            return self._folder.staged_nodes(StagedFolder.identity(self.manifest))

        place = Placer(self.manifest.topology, self.name, staged_nodes).place(self.given)
        if self._parts:
            self._parts.load_share(self.manifest, self._folder, place.node)
        self._run_for(place)
        return place

    @property
    def _must_align(self) -> bool:
        return self.manifest.is_aligned and "unaligned" not in self._accept

    def _refuse_split_parties(self, place: Place) -> None:
        planned = self.manifest.topology.world_size
        if self._must_align and place.world_size > planned and not self.given.counts_ranks:
            raise Error(
                f"{self.name} is aligned and was planned for {counted(planned, 'rank')}, but the launcher splits it "
                f"among {place.world_size}. If those processes are different parties, their rows would not line up. "
                "Pass rank= and world_size= to the Reader, counting only the ranks of its own party."
            )


_SETTINGS = frozenset(inspect.signature(Reader).parameters)


def _one_transform(given: Any, unit: str) -> Transform | None:
    transforms = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if odd := [each for each in transforms if not callable(each)]:
        raise UsageError(f"transform must be a function of one {unit}, or a list of those, not {odd[0]!r:.60}.")
    return functools.partial(_in_turn, transforms) if len(transforms) > 1 else next(iter(transforms), None)


def _in_turn(transforms: Sequence[Transform], value: Any) -> Any:
    """A sample that one of them skips does not reach the next."""
    for transform in transforms:
        if (value := transform(value)) is None:
            break
    return value


def expect_reader(value: object, taker: str) -> Reader:
    if not isinstance(value, Reader):
        raise UsageError(f"{taker} takes a shardtool.Reader, not a {type(value).__name__}.")
    return value
