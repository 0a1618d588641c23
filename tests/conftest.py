import gc
import os

import jax
import pytest

# Parallel workers share one accelerator.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Small matrices gain nothing from threads, which the workers would fight over.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if jax.__version_info__ < (0, 11):  # which still has an older code generator that compiles faster
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
# Nearly all of the time goes into tracing and compiling tiny programs.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000, 50, 100)


@pytest.fixture
def in_process_commands(monkeypatch):
    """Keep the commands' settings out of other tests, and their cache out of the home folder."""
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: None)
    yield
    jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Each holds memory maps, and a whole run would pass the system's limit on those."""
    yield
    jax.clear_caches()
