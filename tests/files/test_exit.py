from support.processes import run_python


def test_python_ends_only_once_arrow_has_released_its_callbacks():
    """A timer stands in for the Arrow thread that is late, as it is on a busy machine."""
    code = """
    import atexit, threading
    held = []
    atexit.register(lambda: print(len(held)))  # it runs last
    from fieldwise.files import csv_text
    held.append(csv_text._Dialect(separator=",", quote='"').make_arrow_options())
    timer = threading.Timer(0.1, held.clear)
    timer.daemon = True
    timer.start()
    """
    assert run_python(code).stdout == "0\n"
