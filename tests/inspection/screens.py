import io

from shardtool_cli.inspect import render
from shardtool_cli.output import Screen


def screen_of(result):
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    render(Screen(stream), result)
    return stream.buffer.getvalue().decode()
