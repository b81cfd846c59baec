"""Messages for tests."""


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments):
    return {"id": f"{name:0>9}"[-9:], "type": "function", "function": {"name": name, "arguments": arguments}}


def response(name, content):
    return {"role": "tool", "name": name, "tool_call_id": f"{name:0>9}"[-9:], "content": content}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "It helps.", "parameters": parameters}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]
