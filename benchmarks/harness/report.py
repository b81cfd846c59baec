"""Rows, their targets, and the Markdown table."""

import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness.bench import Result

MB = 1_000_000


@dataclass(frozen=True)
class Row:
    job: str
    measured: str
    peer: str = ""
    floor: str = ""
    ratio: float | None = None
    target: str = ""
    met: bool | None = None  # None without a target, or without the figures to judge it by


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.0f} ms"


def size(value: float) -> str:
    return f"{value / MB:,.0f} MB" if value >= 10 * MB else f"{value / 1000:,.0f} kB"


def rate(value: float) -> str:
    return f"{value:,.0f} samples/s"


def cells(show: Callable[[Result], str], ours: Result | None, *others: Result | None) -> list[str]:
    """The measured cell, then the peer's and the floor's."""
    return [show(ours) if ours else "failed", *(f"{other.name}: {show(other)}" if other else "" for other in others)]


def time_row(
    job: str,
    ours: Result | None,
    peer: Result | None,
    floor: Result | None,
    *,
    faster: float | None = None,
    within: float | None = None,
) -> Row:
    """Whole-process times. A target is so many times `faster` than the peer, or `within` so many of its time."""
    shown = cells(lambda result: seconds(result.seconds), ours, peer, floor)
    if not (faster or within):
        return Row(job, *shown, peer.seconds / ours.seconds if ours and peer else None)
    target = f"at least {faster:g}x the peer's speed" if faster else f"at most {within:g}x the peer's time"
    if not (ours and peer):
        return Row(job, *shown, target=target)
    ratio = peer.seconds / ours.seconds if faster else ours.seconds / peer.seconds
    return Row(job, *shown, ratio, target, ratio >= faster if faster else ratio <= within)


def rate_row(job: str, ours: Result | None, peer: Result | None, floor: Result | None, *, faster: float | None) -> Row:
    """The samples a second that the programs measured themselves."""
    shown = cells(lambda result: rate(result.figure("rate")), ours, peer, floor)
    ratio = ours.figure("rate") / peer.figure("rate") if ours and peer else None
    if faster is None:
        return Row(job, *shown, ratio)
    return Row(job, *shown, ratio, f"at least {faster:g}x the peer's speed", ratio and ratio >= faster)


def memory_row(job: str, ours: Result | None, peer: Result | None = None, *, limit: int, kind: str = "pss") -> Row:
    """The peak of the whole process tree, judged by `kind`: "pss" or "anonymous"."""

    def show(result: Result) -> str:
        if kind == "anonymous":
            return f"{size(result.memory.anonymous)} anonymous"
        return f"{size(result.memory.pss)} PSS, {size(result.memory.rss)} RSS"

    ratio = getattr(ours.memory, kind) / limit if ours else None
    target = f"under {size(limit)} {'PSS' if kind == 'pss' else kind}"
    return Row(job, *cells(show, ours, peer, None), ratio, target, None if ratio is None else ratio < 1)


def table(rows: list[Row]) -> str:
    lines = ["| job | measured | peer | floor | ratio | target | result |", "|---|---|---|---|---|---|---|"]
    for row in rows:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}x"
        verdict = {True: "met", False: "**missed**", None: ""}[row.met]
        lines.append(f"| {' | '.join([row.job, row.measured, row.peer, row.floor, ratio, row.target, verdict])} |")
    return "\n".join(lines)


def hardware(directory: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    mounts = [mount for mount in psutil.disk_partitions(all=True) if directory.is_relative_to(mount.mountpoint)]
    filesystem = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {filesystem}, Python {platform.python_version()}."
    )
