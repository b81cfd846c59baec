"""python -m fuzz TARGET CORPUS [libFuzzer's flags]"""

import importlib
import sys
from pathlib import Path

import atheris

TARGETS = (
    "tar_scan",
    "json_splitter",
    "csv_cells",
    "documents",
    "zip_members",
    "text_lines",
    "npy_arrays",
    "megatron_index",
    "mds_folder",
)

if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
    sys.exit(f"Usage: python -m fuzz {'|'.join(TARGETS)} CORPUS_FOLDER [-max_total_time=60]")
name, corpus, flags = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
with atheris.instrument_imports(include=["shardtool"]):
    target = importlib.import_module(f"fuzz.{name}")
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(target.seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)


def mutate(data, most_bytes, seed):
    changed = target.mutate(data, seed) if hasattr(target, "mutate") and seed % 4 else None
    return atheris.Mutate(data, most_bytes) if changed is None else changed[:most_bytes]


defaults = ["-max_len=8192", "-timeout=10", "-rss_limit_mb=1024", f"-artifact_prefix={corpus}-"]
atheris.Setup([sys.argv[0], str(corpus), *defaults, *flags], target.check, custom_mutator=mutate)
atheris.Fuzz()
