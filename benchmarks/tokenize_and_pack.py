"""Tokenizing text and chats and packing them, beside the `tokenizers` library alone and `datasets.map`."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.bench import Bench, Contender, Result
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import Failure, program, shardtool
from benchmarks.harness.report import MB, Row, cells, memory_row, seconds
from tests.support.tokenizers import FOLDER

MEMORY = 1000 * MB
SLOWEST, SLOWEST_WITHOUT_GIGATOKEN, EMPTIEST = 0.2, 1.35, 0.99
FLOORS = {"wrapped": "`tokenizers` through transformers", "bare": "`tokenizers` alone"}


def _race(bench: Bench, source: Path, name: str, column: str, floors: list[str]) -> list[Result | None]:
    """shardtool, `datasets.map`, and then the `floors`."""
    out, tokenizer = bench.scratch / "out", FOLDER / name
    if not tokenizer.is_dir():
        raise Failure(f"{tokenizer} is missing. `make bench` downloads it.")

    def contender(name: str, command: object, **options: bool) -> Contender:
        return Contender(name, command, output=out, before=lambda: warm(source), **options)

    def other(name: str, way: str, **options: bool) -> Contender:
        return contender(name, program("tokenize_text", way, source, tokenizer, out), **options)

    steps = "--tokenizer", tokenizer, "--text-column", column, "--pack", 2048, "--memory", MEMORY, "--json"
    return bench.race(
        contender("shardtool", shardtool("reshard", source, out, "--world-size", 8, *steps)),
        bench.peer(other("`datasets.map`", "datasets" if column == "text" else "chats", sync=True)),
        *(other(FLOORS[way], way) for way in floors),
    )


def _text_rows(bench: Bench, job: str, name: str, times: float, slowest: float, ways: list[str]) -> Iterator[Row]:
    ours, peer, *floors = _race(bench, bench.workload("text", times=times), name, "text", ways)
    for floor in floors:
        ratio = ours and floor and ours.seconds / floor.seconds
        shown = cells(lambda result: seconds(result.seconds), ours, peer, floor)
        yield Row(job, *shown, ratio, f"at most {slowest:g}x the floor's time", ratio and ratio <= slowest)
    yield memory_row(f"{job}, memory", ours, peer, limit=MEMORY)
    if ours:
        filled = f"{ours.figure('fill'):.2%} of {ours.figure('samples'):,.0f} rows"
        yield Row(f"{job}, fill", filled, target=f"over {EMPTIEST:.0%}", met=ours.figure("fill") > EMPTIEST)


def with_gigatoken(bench: Bench) -> Iterator[Row]:
    return _text_rows(bench, "tokenize with gpt2 and pack to 2,048", "gpt2", 0.2, SLOWEST, list(FLOORS))


def without_gigatoken(bench: Bench) -> Iterator[Row]:
    job = "the same with SmolLM2, which gigatoken cannot do"
    return _text_rows(bench, job, "smollm2", 0.1, SLOWEST_WITHOUT_GIGATOKEN, ["wrapped"])


def chats(bench: Bench) -> Iterator[Row]:
    """The peer calls `apply_chat_template`. It makes no loss mask, checks nothing, and neither packs nor shuffles."""
    ours, peer = _race(bench, bench.workload("chats"), "smollm2", "messages", [])
    shown = cells(lambda result: f"{bench.samples('chats') / result.seconds:,.0f} chats/s", ours, peer, None)
    yield Row("tokenize chats with SmolLM2, mask and pack them", *shown, ours and peer and peer.seconds / ours.seconds)


JOBS = {"tokenize": with_gigatoken, "tokenize-other": without_gigatoken, "tokenize-chats": chats}
