import os

from hypothesis import HealthCheck, settings

# Seeded, and free of deadlines that a busy machine would miss.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"
