from support.processes import run_python


def test_python_ends_only_once_arrow_has_let_go_of_a_reader():
    """A timer stands in for the Arrow thread that is late, as it is on a busy machine."""
    code = """
    import atexit, threading, types
    held = []
    atexit.register(lambda: print(len(held)))  # it runs last
    from fieldwise.files import csv_text
    held.append(csv_text._parsing(types.SimpleNamespace(separator=",", quote='"', escape="")))
    timer = threading.Timer(0.1, held.clear)
    timer.daemon = True
    timer.start()
    """
    assert run_python(code).stdout == "0\n"
