import logging
import os
import signal
import tempfile

import hypothesis
import jax
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")

# XLA's older emitters compile in two thirds of the time. Later versions have dropped them.
QUICK_EMITTERS = "--xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""


def pytest_configure(config):
    # A runner that was started in the background ignores Ctrl-C, and so would the processes that tests signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime would call home.
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}  # And so would these.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # An S3 client would ask the cloud for credentials.
    # Tests spend their time compiling, and not running what was compiled.
    os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=0 {QUICK_EMITTERS}".strip())
    # Tests build the same programs again and again. Workers and child processes inherit the folder.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="traxel-test-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def flags_for_tensorflow(monkeypatch):
    """TensorFlow has an XLA of its own, which aborts on a flag that it does not know. Each reads the flags once."""
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(QUICK_EMITTERS, "").strip())


@pytest.fixture
def messages(caplog):
    """What Traxel logged, notes included."""
    caplog.set_level(logging.INFO, logger="traxel")
    return caplog


@pytest.fixture
def compilations():
    """A list that gains an entry whenever JAX prepares a program, even one that the disk cache then serves."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
