"""The contenders that read a workload, each with the preparation it needs."""

from pathlib import Path

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import evict, warm
from benchmarks.harness.process import Failure, program, run, shardtool

# The sample type and `batch_decode` that litdata read fastest of those tried. As dicts, images take over twice as long.
LITDATA_SETTINGS = {"images": ("tuple", "0"), "captions": ("dict", "auto"), "text": ("dict", "auto")}


def shardtool_reader(bench: Bench, source: Path, program_name: str, samples: int, cold: bool = False) -> Contender:
    manifest, staged = bench.scratch / "even" / "manifest.json", bench.scratch / "staged"

    def prepare() -> None:
        run(shardtool("reshard", source, manifest.parent, "--world-size", 1))
        run(shardtool("stage", manifest, "--to", staged))

    command = program(program_name, "shardtool", samples, manifest, staged)
    return Contender("shardtool", command, setup=prepare, before=lambda: evict(staged) if cold else warm(staged))


def litdata_reader(
    bench: Bench, workload: str, program_name: str, samples: int, cold: bool = False
) -> Contender | None:
    if not bench.peers:
        return None
    source = bench.workload(workload)
    sample_type, batch_decode = LITDATA_SETTINGS[workload]
    try:
        folder = bench.cached(
            f"litdata-{source.name}-{sample_type}", lambda out: program("convert_to_litdata", source, out, sample_type)
        )
    except Failure as failure:
        bench.failed("litdata", failure)
        return None
    command = program(program_name, "litdata", samples, folder, batch_decode)
    return Contender("litdata", command, before=lambda: evict(folder) if cold else warm(folder))
