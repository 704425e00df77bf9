"""Run code as a user's own script."""

import os
import subprocess
import sys
import textwrap


def run_python(code, *arguments, folder=None, **environment):
    """The finished process, which must have succeeded."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    process = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process
