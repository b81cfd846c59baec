"""Tokenizing text with gpt2 and packing it, beside the tokenizer alone and `datasets.map`."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import warm
from benchmarks.harness.process import Failure, program, shardtool
from benchmarks.harness.report import MB, Row, cells, memory_row, seconds
from tests.support.tokenizers import FOLDER

MEMORY = 1000 * MB
SLOWEST, EMPTIEST = 1.3, 0.99


def tokenize_and_pack(bench: Bench) -> Iterator[Row]:
    source, out, gpt2 = bench.workload("text", times=0.1), bench.scratch / "out", FOLDER / "gpt2"
    if not gpt2.is_dir():
        raise Failure(f"{gpt2} is missing. `make bench` downloads it.")

    def contender(name: str, command: object, **options: bool) -> Contender:
        return Contender(name, command, output=out, before=lambda: warm(source), **options)

    steps = "--tokenizer", gpt2, "--pack", 2048, "--memory", MEMORY, "--json"
    ours, peer, floor = bench.race(
        contender("shardtool", shardtool("reshard", source, out, "--world-size", 8, *steps)),
        bench.peer(contender("`datasets.map`", program("tokenize_text", "datasets", source, gpt2, out), sync=True)),
        contender("the tokenizer alone", program("tokenize_text", "bare", source, gpt2, out)),
    )
    job, ratio = "tokenize with gpt2 and pack to 2,048", ours and floor and ours.seconds / floor.seconds
    shown = cells(lambda result: seconds(result.seconds), ours, peer, floor)
    yield Row(job, *shown, ratio, f"at most {SLOWEST:g}x the floor's time", ratio and ratio <= SLOWEST)
    yield memory_row(f"{job}, memory", ours, peer, limit=MEMORY)
    if ours:
        filled = f"{ours.figure('fill'):.2%} of {ours.figure('samples'):,.0f} rows"
        yield Row(f"{job}, fill", filled, target=f"over {EMPTIEST:.0%}", met=ours.figure("fill") > EMPTIEST)


JOBS = {"tokenize": tokenize_and_pack}
