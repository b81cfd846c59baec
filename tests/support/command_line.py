"""Running the command line as a user does."""

import json
import os
import subprocess
import sys

from typer.testing import CliRunner

from shardtool_cli.main import app

SHARDTOOL = [sys.executable, "-m", "shardtool_cli"]


def run(*arguments, expect=0, env=None, cwd=None):
    command = [*SHARDTOOL, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, cwd=cwd)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def invoke(*arguments, expect=0, env=None):
    """Like `run`, but in this process, which saves its start-up."""
    done = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done


def invoke_json(*arguments, **options):
    return json.loads(invoke(*arguments, "--json", **options).stdout)
