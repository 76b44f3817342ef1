"""MLflow's own web application, as `langdit ui` serves it. pyproject.toml registers it with MLflow."""

import sys
import warnings
from typing import Any


def create() -> Any:
    """The application that MLflow's server is to run."""
    # Each request tries to import MLflow's optional sign-in. Of two at once, one finds it half imported, and fails.
    sys.modules["mlflow.server.auth"] = None  # type: ignore[assignment]
    warnings.filterwarnings("ignore", message="starlette.middleware.wsgi is deprecated")
    from mlflow.server.fastapi_app import app

    return app
