import pytest

from tests.plugins.sources import HEADER
from tests.support import write_sweep


@pytest.fixture
def sweep_with(tmp_path, scorer):
    """The source starts at line 5 of parts.py."""

    def write(source, settings=None, **keys):
        (tmp_path / "parts.py").write_text(HEADER + source)
        return write_sweep(tmp_path, scorer, settings, plugins=["parts.py"], **keys)

    return write
