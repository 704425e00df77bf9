import numba
import pytest

from fieldwise import progress
from fieldwise.progress import show_progress


def test_a_wait_for_the_compiler_is_explained_once_and_only_if_verbose(capfd):
    for verbose in (False, True):
        with show_progress(verbose):
            for _ in range(2):
                numba.njit(lambda: 1)()
        assert capfd.readouterr().err.count("Compiling kernels") == verbose


def test_a_long_stage_prints_how_far_it_is(capfd, monkeypatch):
    with show_progress(True) as shown:
        shown.start("Sampling", 10)
        shown.advance(1)
        monkeypatch.setattr(progress, "_MAX_SILENT_SECONDS", 0)
        shown.advance(3)
    assert capfd.readouterr().err == "Sampling: 40%\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_note_is_shown_as_written_and_only_if_verbose(capfd, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    for verbose in (False, True):
        with show_progress(verbose) as shown:
            shown.note("solver [bold]")
        out, err = capfd.readouterr()
        assert (out, err.count("solver [bold]\n")) == ("", verbose)
