import os
import sys

import pytest

from tests.trainer.trackers.reading import InJSONLines, InMLflow, InWandB


@pytest.fixture(autouse=True)
def away_from_the_users_accounts(tmp_path, monkeypatch):
    """A client that is given no address can then reach nothing but a closed port on loopback."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_", "DATABRICKS_"))]:
        if name not in ("MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING"):
            monkeypatch.delenv(name)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture(scope="session")
def mlflow_uri(tmp_path_factory):
    """Making the tables takes seconds, so the tests share a database and each has an experiment."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def in_mlflow(mlflow_uri, tmp_path):
    return InMLflow(mlflow_uri, tmp_path.name)


@pytest.fixture(params=["lines", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mlflow", "wandb"))])
def store(request, tmp_path):
    if request.param == "mlflow":
        return request.getfixturevalue("in_mlflow")
    return {"lines": InJSONLines, "wandb": InWandB}[request.param](tmp_path / "store")
