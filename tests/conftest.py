import os

import pytest
import torch

from tests.support import make_scorer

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
for name in ("MLFLOW_TRACKING_URI", "LANGDIT_WORKSPACE", "RAY_ADDRESS", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LANGDIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    """The folder of a tiny random GPT-2 with a byte-level tokenizer."""
    return make_scorer(tmp_path_factory.mktemp("scorer"))
