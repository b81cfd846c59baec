"""What the steps of `reshard` did, for `reshard` and `inspect`."""

from collections.abc import Sequence

from shardtool.core.arguments import counted
from shardtool.documents.index import OperationRecord
from shardtool_cli.output import Screen


def render(screen: Screen, steps: Sequence[OperationRecord]) -> None:
    for step in steps:
        screen.line((f"{step.name.capitalize()}: ", "dim"), _described(step))


def _described(step: OperationRecord) -> str:
    settings, flow = step.settings, f"{step.samples_in:,} in, {step.samples_out:,} out"
    tokens = f"{counted(step.documents, 'document')} of {counted(step.tokens, 'token')}"
    if step.name == "split":
        name = f"{settings['name']} of " if "name" in settings else ""
        by = settings.get("column") or settings.get("text") or settings.get("by")
        return f"{name}{settings.get('fractions')}{f', by {by}' if by else ''}; {flow}"
    if step.name == "pack":
        length = int(settings["length"])
        fill = step.tokens / max(1, step.samples_out * length)
        return f"{tokens} in {counted(step.samples_out, 'row')} of {length:,}, {fill:.1%} full"
    if step.name == "tokenize":
        return f"{settings.get('tokenizer')}; {step.samples_in:,} in, {tokens} out"
    if step.name == "rank":
        shared = f", shared with alpha {settings['dirichlet']}" if "dirichlet" in settings else ""
        return f"by {settings.get('column')}{shared}"
    return f"{settings.get('function')}; {flow}"
