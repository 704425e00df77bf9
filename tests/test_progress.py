import numba

from fieldwise.progress import showing_progress


def test_a_wait_for_the_compiler_is_explained_once_and_only_if_verbose(capfd):
    for verbose in (False, True):
        with showing_progress(verbose):
            for _ in range(2):
                numba.njit(lambda: 1)()
        assert capfd.readouterr().err.count("Compiling kernels") == verbose
