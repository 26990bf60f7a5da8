import os
import tempfile

import jax
from hypothesis import HealthCheck, settings

# Commands that the tests start inherit this, so nothing lands in the user's own cache.
os.environ.setdefault("ZOO_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"zoo-tests-{os.getuid()}"))

jax.config.update("jax_num_cpu_devices", 6)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Most of the suite's time is compilation of programs that run once.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile("zoo", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("zoo")
