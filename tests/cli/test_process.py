"""What only a process of its own can show: imports, pipes, terminals and signals."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.processes import run_python
from support.samples import clicks

from fieldwise import load
from fieldwise.cli import app

FIELDWISE = [sys.executable, "-m", "fieldwise"]
TRAIN = [
    *FIELDWISE,
    *["train", "--solver", "adagrad", "--n-factors", "3", "-t", "click", "-o", "m.fm"],
]
on_unix = pytest.mark.skipif(os.name != "posix", reason="uses signals or a terminal")


def imported_by(*arguments):
    code = """
        import sys
        from fieldwise.cli import main

        assert main(sys.argv[1:]) == 0
        print(*{"sklearn", "numba", "numpy"} & set(sys.modules), file=sys.stderr)
    """
    return set(run_python(code, *arguments).stderr.split())


def test_help_imports_no_numerical_library_and_predict_no_scikit_learn(trained):
    assert imported_by("--help") == imported_by("train", "--help") == set()
    assert imported_by("predict", "m.fm", "clicks.csv") == {"numba", "numpy"}


@pytest.mark.parametrize("command", ["", *(command.name for command in app.registered_commands)])
def test_every_command_has_help(run, command):
    status, out, _ = run("", *command.split(), "--help")
    assert status == 0 and "Usage" in out


def test_rows_come_from_standard_input_which_is_no_output_either(run):
    rows = Path("clicks.csv").read_bytes()
    subprocess.run([*TRAIN, "-"], input=rows, capture_output=True, check=True)
    scores = subprocess.run([*FIELDWISE, "predict", "m.fm", "-"], input=rows, capture_output=True)
    assert scores.stdout.decode() == run("predict m.fm clicks.csv").out
    with Path("clicks.csv").open("rb") as file:
        command = [*FIELDWISE, "predict", "m.fm", "-", "-o", "clicks.csv"]
        assert b"it is an input" in subprocess.run(command, stdin=file, capture_output=True).stderr


@on_unix
def test_a_reader_that_leaves_early_causes_no_message(trained):
    clicks(20_000)[0].to_csv("many.csv")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*FIELDWISE, "predict", "m.fm", "many.csv"], **pipes) as process:
        assert process.stdout.readline() == b"probability\n"
        process.stdout.close()
        assert process.stderr.read() == b""


@on_unix
def test_a_terminal_gets_a_progress_bar(run):
    screen, terminal = os.openpty()
    process = subprocess.Popen(
        [*TRAIN, "clicks.csv"],
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:  # Linux ends it so
        while chunk := file.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert b"Reading" in shown and b"Training" in shown and b"100%" in shown


@on_unix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupted_run_leaves_only_its_checkpoint_and_resumes(run, tmp_path, name):
    (scratch := tmp_path / "scratch").mkdir()
    command = [
        *TRAIN,
        *["-", "--checkpoint", "epochs", "--max-iter", "300", "--no-early-stopping", "-v"],
        *["--solver", "adagrad"],
    ]
    settings = {
        "env": os.environ | {"TMPDIR": str(scratch)},
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with (
        Path("clicks.csv").open() as rows,
        subprocess.Popen(command, stdin=rows, **settings) as process,
    ):
        next(line for line in process.stderr if "epoch 2," in line)
        process.send_signal(getattr(signal, name))
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + getattr(signal, name)
    assert (list(scratch.iterdir()), Path("m.fm").exists()) == ([], False)
    with Path("clicks.csv").open() as rows:
        assert "epoch 1," not in subprocess.run(command, stdin=rows, check=True, **settings).stderr
    assert (load("m.fm").n_iter_, Path("epochs").exists()) == (300, False)


@on_unix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_a_fit_that_waits_for_a_silent_pipe(tmp_path, name):
    command = [*FIELDWISE, "train-recommender", "-", "-o", tmp_path / "m.fm"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        while not list(tmp_path.glob("*/-")):  # the pipe's copy
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(getattr(signal, name))
        assert process.wait(600) == 128 + getattr(signal, name)
    assert list(tmp_path.iterdir()) == []
