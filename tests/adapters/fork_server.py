"""Running Python commands in forks of one process that has imported the frameworks, which takes seconds.

pytest's own process would not do, since its tests leave threads and global state behind. The server only imports.
"""

import atexit
import functools
import gc
import importlib
import importlib.metadata
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
# What the server imports stays there. So Lightning is never among it: a Loader behaves differently where it finds that.
TORCH = "torch._dynamo", "torch.distributed.run", "shardtool.adapters.torch"  # The first optimizer imports the first.
HUGGING_FACE = (
    *TORCH,
    "shardtool.adapters.transformers",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
)


def starting_quickly(environment=None):
    """The environment, by default this process's, in which new interpreters run `startup/sitecustomize.py` first."""
    environment = environment or os.environ
    folders = str(Path(__file__).parent / "programs" / "startup"), environment.get("PYTHONPATH")
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def run_forked(launches, imports=TORCH, cwd=ROOT, fresh=0):
    """Runs (command, environment) pairs side by side, and returns the first one's output.

    Each command is `python -m MODULE ...` or `python SCRIPT ...`. The first `fresh` of them get a new interpreter.
    """
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{number}.log") for number in range(len(launches))]
        requests = [
            (list(map(str, command)), starting_quickly(environment), cwd, logs[number], number < fresh)
            for number, (command, environment) in enumerate(launches)
        ]
        try:
            print(json.dumps([imports, requests], default=str), file=server.stdin, flush=True)
            statuses = json.loads(server.stdout.readline())
        except BaseException:  # such as the test's timeout
            _server.cache_clear()
            _stop(server)
            raise
        outputs = [log.read_text() for log in logs]
    assert not any(statuses), "\n".join(output[-4000:] for output in outputs)
    return outputs[0]


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-m", __name__], cwd=ROOT, start_new_session=True, **pipes)
    atexit.register(_stop, server)
    return server


def _stop(server):
    if server.returncode is None:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # A framework may print as it is imported.
    gc.disable()
    importlib.metadata.metadata = functools.cache(importlib.metadata.metadata)  # accelerate asks it all the time
    for line in sys.stdin:
        imports, requests = json.loads(line)
        for name in imports:
            importlib.import_module(name)
        gc.freeze()  # or each child's collections would copy all of these pages
        sys.stdout.flush()
        children = [os.fork() or _become(*request) for request in requests]
        print(json.dumps([os.waitpid(child, 0)[1] for child in children]), file=answers, flush=True)


def _become(command, environment, cwd, log, is_fresh):
    status = 1
    try:
        output = os.open(log, os.O_WRONLY | os.O_CREAT)
        for source, target in (os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2):
            os.dup2(source, target)
        os.chdir(cwd)
        if is_fresh:
            os.execve(command[0], command, environment)
        os.environ.clear()
        os.environ.update(environment)
        # The program's variables stay alive. Freeing a DDP model after its group has ended can hang in torch.
        _variables = _run(command[1:])
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()  # These stop persistent workers.
        sys.stdout.flush()
        os._exit(status)


def _run(arguments):
    import numpy
    import torch

    # In real ranks these differ, so a test must not pass because they are alike.
    numpy.random.seed()
    torch.seed()
    gc.enable()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        return runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
    return runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _serve()
