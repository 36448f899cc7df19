"""Runs Python in a new process, for what happens only once in each."""

import os
import subprocess
import sys
import textwrap


def python(*arguments, **environment):
    """The finished process, whatever its exit code."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)


def run_python(code, **environment):
    """What the code prints. It must succeed."""
    done = python("-c", textwrap.dedent(code), **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout
