import os
import signal

from hypothesis import HealthCheck, settings

# Workers share the cores, so an idle thread of PyTorch or BLAS must sleep and not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# Spark's JVMs are too short-lived for the optimising compiler and a concurrent collector to pay,
# and spend a tenth of their time verifying Spark's own classes.
os.environ.setdefault(
    "JAVA_TOOL_OPTIONS",
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
)

# A shell's background job starts with Ctrl-C ignored, so the tests that press it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Seeded and quick. The first example compiles kernels, so none has a deadline.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Spark's tests are the longest. Run first, they all fall to one worker and its one session."""
    items.sort(key=lambda item: item.path.parent.name != "spark")
