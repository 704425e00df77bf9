from typing import NamedTuple

import pytest
from support.samples import clicks

from fieldwise.cli import main

QUICK = "--model fm --solver adagrad --n-factors 3 --random-state 0 --max-iter 4"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds `clicks.csv`; `train` gets quick settings."""
    monkeypatch.chdir(tmp_path)
    table, y = clicks()
    table.assign(click=y).to_csv("clicks.csv", index=False)

    def run(command, *verbatim):
        if "--continue-from" not in command:
            command = command.replace("train ", f"train {QUICK} ", 1)
        return Outcome(main([*command.split(), *verbatim]), *capfd.readouterr())

    return run


@pytest.fixture
def trained(run):
    assert run("train clicks.csv --target click --output m.fm").status == 0
