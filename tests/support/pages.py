"""Run the code blocks of a page of the manual in order, in one namespace and the current folder."""

import doctest
import re
import shlex
import subprocess

from fieldwise.cli import main


def blocks_of(text):
    """(language, code) of each block that is meant to run."""
    return re.findall(r"^```(python|pycon|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_blocks(text):
    names = {"__name__": "__main__"}
    for language, code in blocks_of(text):
        if language == "python":
            exec(code, names)
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(code, names, "page", None, 0)
            assert not doctest.DocTestRunner().run(session, clear_globs=False).failed, code
            names = session.globs
        else:
            for command in code.replace("\\\n", "").splitlines():
                _run_command(command)


def _run_command(command):
    """Ours run in this process, since each new one would spend seconds on imports."""
    if command.startswith("fieldwise "):
        assert main(shlex.split(command, comments=True)[1:]) == 0, command
    else:
        subprocess.run(command, shell=True, check=True)
