"""Fixtures for all tests, and an environment in which none can reach a cloud."""

import os
import uuid

import pytest
import torch

from langdit.evaluation.model_evaluator import ModelEvaluator
from langdit.training.step import TrainStep
from langdit.workspace.stores.base import LocalStore
from tests.processes import Started, Traps
from tests.support import forget_plugins, make_scorer

# No test may reach a cloud, even by accident.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    RAY_USAGE_STATS_ENABLED="0",
)
for name in ("MLFLOW_TRACKING_URI", "LANGDIT_WORKSPACE", "RAY_ADDRESS", "AWS_PROFILE", "AWS_SESSION_TOKEN", "COLUMNS"):
    os.environ.pop(name, None)
os.environ.pop("MLFLOW_EXPERIMENT_NAME", None)
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LANGDIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_plugins():
    yield
    forget_plugins()


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    """The folder of a tiny random GPT-2 with a byte-level tokenizer."""
    return make_scorer(tmp_path_factory.mktemp("scorer"))


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The workspace of every command in a test. Its path has a space and an accent, as users' do."""
    path = tmp_path / "my runs é"
    monkeypatch.setenv("LANGDIT_WORKSPACE", str(path))
    return path


@pytest.fixture
def start(tmp_path):
    """Starts a command in the background. Whatever is left of it is ended after the test."""
    started = []

    def begin(arguments, environment=None, **options):
        started.append(Started(arguments, tmp_path, environment, **options))
        return started[-1]

    yield begin
    for each in started:
        each.kill()


@pytest.fixture
def traps(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAPS", str(tmp_path))
    for owner, method in ((TrainStep, "step"), (LocalStore, "writing"), (ModelEvaluator, "samples")):
        monkeypatch.setattr(owner, method, getattr(owner, method))  # Put back, should this process load the plugin.
    return Traps(tmp_path)


@pytest.fixture
def aws(monkeypatch):
    """A local stand-in for AWS, with one bucket."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    bucket = f"bucket-{uuid.uuid4().hex[:8]}"
    boto3.session.Session().client("s3").create_bucket(Bucket=bucket)
    yield bucket
    server.stop()
