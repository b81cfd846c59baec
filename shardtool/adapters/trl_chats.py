"""What a raw chat needs before TRL's template sees it, and what TRL would pass over in silence."""

from typing import Any

from shardtool.core.errors import Error
from shardtool.core.samples import Sample

_COLUMNS = "messages", "conversations", "prompt", "completion", "chosen", "rejected"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_ROLES = "system", "user", "assistant", "tool"


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)


def without_foreign_fields(row: Sample) -> Sample:
    """A table gives each message the fields of all others as nulls, which a template would take for present."""
    return row | {name: list(map(_message, row[name])) for name in _COLUMNS if _is_chat(row.get(name))}


def _message(given: Sample) -> Sample:
    message = _without_nulls(given)
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        message["content"] = list(map(_without_nulls, content))
    return message


def _without_nulls(fields: Sample) -> Sample:
    return {name: value for name, value in fields.items() if value is not None}


def with_usual_roles(row: Sample) -> Sample:
    """TRL keeps ShareGPT's names for the speakers, and most templates then leave out their messages."""
    for name in _COLUMNS:
        for message in row[name] if _is_chat(row.get(name)) else ():
            key = "role" if "role" in message else "from"
            message[key] = _SHAREGPT_ROLES.get(message[key], message[key])
            if key == "from" and message[key] not in _ROLES:
                raise Error(
                    f"A message is from {message[key]!r}, which a chat template may leave out. In the Reader's "
                    f"transform, make 'messages' that each have a 'content' and a 'role': {', '.join(_ROLES)}."
                )
    return row


def refuse_weights(is_prompt_trained: bool, row: Sample) -> Sample:
    for name in "messages", "conversations", "completion", *["prompt"] * is_prompt_trained:
        for message in row[name] if _is_chat(row.get(name)) else ():
            if message.get("role", message.get("from")) == "assistant" and message.get("weight", 1) != 1:
                columns = "prompt,completion" if "completion" in row else "messages"
                first = " Its --map must make 'messages' with a 'role' and a 'content'." if "from" in message else ""
                raise Error(
                    f"An answer has the weight {message['weight']!r}, but TRL would train on it in full. Give the "
                    f"Reader the output of `reshard --tokenizer NAME --text-column {columns}`, which masks those of "
                    f"weight 0.{first}"
                )
    return row
