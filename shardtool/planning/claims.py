"""Handing samples to those who have their files already."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def claimed(
    items: Sequence[Item],
    claims: Sequence[Sequence[int]],
    quotas: Sequence[int],
    size: Callable[[Item], int],
    split: Callable[[Item, int], tuple[Item | None, Item | None]],
) -> tuple[list[list[Item]], dict[int, Item]]:
    """What each taker gets of the items that it claims, and what is left of each item.

    Takers go in turn, and begin with the items that the fewest after them could take. Each cuts at most one item, and
    earlier cuts are forgotten, so pieces do not pile up over many changes.
    """
    left = dict(enumerate(items))
    last_claimant = {number: taker for taker, own in enumerate(claims) for number in own}
    taken: list[list[Item]] = [[] for _ in quotas]
    for own, room, got in zip(claims, quotas, taken, strict=True):
        for number in sorted(own, key=last_claimant.__getitem__):
            if room > 0 and number in left:
                item = left.pop(number)
                head, tail = (item, None) if size(item) <= room else split(item, room)
                got += [head] if head else []
                room -= size(item)
                if tail:
                    left[number] = tail
    return taken, left
