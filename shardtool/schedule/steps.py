"""Cutting an epoch into steps: how many samples each partition has given before each."""

from typing import NamedTuple

import numpy as np

from shardtool.core.runs import Indices, running_totals, widened
from shardtool.documents.manifest import Node


def given_at(consumed: int, lengths: Indices, remainder: str) -> Indices:
    """What each partition has given at a position that is not bound to its pace."""
    longest = int(lengths.max())
    position = min(consumed // len(lengths), longest)
    if remainder != "even":
        return np.minimum(position, lengths)
    given: Indices = -(-position * widened(lengths, longest) // max(1, longest))
    return given.astype(np.int64)


class Steps:
    """The steps of an epoch from the position `since` on, in which each node draws from its partitions in turn."""

    def __init__(self, nodes: list[Node], lengths: Indices, step_size: int, since: int, drops: bool) -> None:
        self._nodes, self._lengths, self._step_size, self._since = nodes, lengths, step_size, since
        end = len(lengths) * int(lengths.min() if drops else lengths.max())
        self.count = max(0, (end - since) // step_size if drops else -((since - end) // step_size))
        self.depend_on_nodes = step_size % len(lengths) != 0 or since % len(lengths) != 0

    def given(self, node: int, steps: Indices) -> Indices:
        """For each step, what each of a node's partitions has given before it. Padding counts."""
        count = len(self._nodes[node].partitions)
        turns = (self._since + steps * self._step_size) * count // len(self._lengths)
        return -((np.arange(count) - turns[:, None]) // count)

    def rank_cuts(self, sizes: Indices, ranks: int, which: Indices) -> Indices:
        """Where the batches of some of a node's ranks begin, in each step's samples listed by partition."""
        cuts: Indices
        if self.depend_on_nodes or sizes.shape[1] % ranks:
            cuts = sizes.sum(axis=1)[:, None] * which // ranks
        else:  # Each rank has whole partitions, so pins and groups stay with it.
            cuts = np.pad(sizes.cumsum(axis=1), ((0, 0), (1, 0)))[:, which * sizes.shape[1] // ranks]
        return cuts

    def all_given(self, step: int) -> Indices:
        """What every partition has given before a step, without padding."""
        given = np.empty_like(self._lengths)
        for number, node in enumerate(self._nodes):
            given[node.partitions] = self.given(number, np.array([step]))[0]
        return np.minimum(given, self._lengths)

    def position(self, step: int) -> tuple[int, bool]:
        """A state's `consumed` before a step, and whether anything else makes it bound."""
        return self._since + step * self._step_size, False


class _Units(NamedTuple):
    """Partitions or nodes, each of which gives between `least` and `most` samples in every step."""

    left: Indices
    partitions: Indices
    least: Indices
    most: Indices


class EvenSteps(Steps):
    """Steps without padding. Shorter partitions give less in each, and the last two steps share what is left.

    Where it can, each partition keeps a pace of its own, so that a step holds the same samples on any nodes.
    Otherwise each node does, unless every rank has one partition, to which pins and groups may tie it.
    """

    def __init__(self, nodes: list[Node], lengths: Indices, step_size: int, since: int, batch_size: int) -> None:
        super().__init__(nodes, lengths, step_size, since, drops=False)
        self._first = given_at(since, lengths, "even")
        self._left = lengths - self._first
        if not self.depend_on_nodes:
            self._pace(self._left, np.ones_like(lengths), batch_size)
            self.depend_on_nodes = not self.are_half_full and step_size != batch_size * len(lengths)
        if self.depend_on_nodes:
            counts = np.array([len(node.partitions) for node in nodes])
            left = running_totals(self._left[np.concatenate([node.partitions for node in nodes])])
            self._pace(np.diff(left[running_totals(counts)]), counts, batch_size)

    def _pace(self, left: Indices, partitions: Indices, batch_size: int) -> None:
        most = self._step_size * partitions // len(self._lengths)
        ranks = -(-most // batch_size)
        self._spans = -(-left * len(self._lengths) // partitions)  # in `consumed`
        self.count = -(-int(self._spans.max()) // self._step_size)
        least = np.minimum(np.maximum(ranks, -(-most // 2)), left // max(1, self.count))
        self._units = _Units(left, partitions, least, most)
        self.are_not_empty = not self.count or bool((least >= ranks).all())
        self.are_half_full = self.are_not_empty and (self.count < 2 or bool((least >= most // 2).all()))

    def _taken(self, which: list[int] | slice, steps: Indices) -> Indices:
        """For each step, what each of some units has given before it."""
        left, partitions, least, most = (each[which] for each in self._units)
        span, count = max(1, int(self._spans.max())), self.count

        def paced(steps: Indices) -> Indices:
            # A node whose partitions are each at most one sample short takes whole batches until the end.
            share = -(-widened(steps * self._step_size, span) * (left + partitions - 1) // span)
            plain = np.minimum(steps * most, share.astype(np.int64))
            taken: Indices = plain.clip(left - (count - steps) * most, left - (count - steps) * least)
            return taken

        steps = np.minimum(steps, count)[:, None]
        before = paced(np.array([max(0, count - 2)]))
        # Partitions that differ by one sample stay level until the last step.
        halfway = before + (left - before + (self._spans[which] < span)) // 2
        return np.where((steps == count - 1) & (steps > 0), halfway, paced(steps))

    def given(self, node: int, steps: Indices) -> Indices:
        partitions = self._nodes[node].partitions
        if not self.depend_on_nodes:
            return self._first[partitions] + self._taken(partitions, steps)
        taken, left = self._taken([node], steps)[:, 0], self._left[partitions]
        # The node goes round those of its partitions that have samples left.
        levels = np.append(0, np.sort(left))
        totals = running_totals(np.diff(levels) * np.arange(len(left), 0, -1))
        ended = totals.searchsorted(taken, side="right") - 1
        rounds, extra = np.divmod(taken - totals[ended], np.maximum(1, len(left) - ended))
        rounds = (levels[ended] + rounds)[:, None]
        has_extra = (left > rounds) & ((left > rounds).cumsum(axis=1) <= extra[:, None])
        given: Indices = self._first[partitions] + np.minimum(left, rounds) + has_extra
        return given

    def all_given(self, step: int) -> Indices:
        if self.depend_on_nodes:
            return super().all_given(step)
        given: Indices = self._first + self._taken(slice(None), np.array([step]))[0]
        return given

    def position(self, step: int) -> tuple[int, bool]:
        plain, count = self._since + step * self._step_size, len(self._lengths)
        if step >= self.count:
            return count * max(-(-plain // count), int(self._lengths.max())), False
        if plain % count and step < self.count - 1:
            return plain, True
        given = self.all_given(step)
        consumed = count * int(given.max())
        is_free = (given == given_at(consumed, self._lengths, "even")).all()
        return (consumed, False) if is_free else (plain, True)
