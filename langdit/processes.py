"""Starting a module of this package in a new Python, which has none of the plugins that this one has loaded."""

import sys
from pathlib import Path


def python_command(module: str) -> list[str]:
    """It runs the module's `main`, from this very copy of the package."""
    home = str(Path(__file__).parents[1])
    return [sys.executable, "-P", "-c", f"import sys; sys.path.insert(0, {home!r}); from {module} import main; main()"]
