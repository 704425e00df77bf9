from hypothesis import HealthCheck, settings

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
