"""The contenders that read a workload, each with the preparation it needs."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.bench import Bench, Contender
from benchmarks.harness.page_cache import evict, warm
from benchmarks.harness.process import Failure, program, run, shardtool

# The sample type and `batch_decode` that litdata read fastest of those tried. As dicts, images take over twice as long.
LITDATA_SETTINGS = {"images": ("tuple", "0"), "captions": ("dict", "auto"), "text": ("dict", "auto")}


def staged(bench: Bench, source: Path, shards: int | None = None, format: str | None = None) -> tuple[Path, Path]:
    """The manifest and the staged folder of a source resharded for one rank."""
    folder = bench.scratch / f"{source.name}-{shards}-{format}"
    if not folder.exists():
        options = [*(["--shards", shards] if shards else []), *(["--format", format] if format else [])]
        run(shardtool("reshard", source, folder / "even", "--world-size", 1, *options))
        run(shardtool("stage", folder / "even", "--to", folder / "staged"))
    return folder / "even" / "manifest.json", folder / "staged"


def shardtool_reader(
    name: str, command: Sequence[object], data: tuple[Path, Path], *options: object, cold: bool = False
) -> Contender:
    """`command` is a program's name and its first arguments. The manifest, the folder and the options follow them."""
    return Contender(name, program(*command, *data, *options), before=lambda: (evict if cold else warm)(data[1]))


def peer_reader(
    bench: Bench,
    name: str,
    source: Path,
    command: Sequence[object],
    *options: object,
    written_as: Sequence[str] = (),
    cold: bool = False,
) -> Contender | None:
    """It reads a copy of the source in its own format. That folder and the options follow the command."""
    if not bench.peers:
        return None
    try:
        folder = bench.cached(
            "-".join([name.lower(), source.name, *written_as]),
            lambda out: program("convert_for_peer", name.lower(), source, out, *written_as),
        )
    except Failure as failure:
        bench.failed(name, failure)
        return None
    return Contender(name, program(*command, folder, *options), before=lambda: (evict if cold else warm)(folder))


def litdata_reader(
    bench: Bench, workload: str, command: Sequence[object], *options: object, cold: bool = False
) -> Contender | None:
    source, (sample_type, batch_decode) = bench.workload(workload), LITDATA_SETTINGS[workload]
    return peer_reader(bench, "litdata", source, command, batch_decode, *options, written_as=[sample_type], cold=cold)
