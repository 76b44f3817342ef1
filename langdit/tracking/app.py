"""MLflow's own web application, as `langdit ui` serves it. pyproject.toml registers it with MLflow."""

import sys
import warnings
from typing import Any


def create() -> Any:
    # MLflow tries to import its optional sign-in for each request. Two requests at once find it half imported, and fail.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    warnings.filterwarnings("ignore", message="starlette.middleware.wsgi is deprecated")
    from mlflow.server.fastapi_app import app

    return app
