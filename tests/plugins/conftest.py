import pytest

from tests.plugins.support import HEADER
from tests.support import write_sweep


@pytest.fixture
def sweep_with(tmp_path, scorer):
    """Writes a sweep file that lists one plugin, parts.py, in which `source` follows the three lines of `HEADER`."""

    def write(source, settings=None, **keys):
        (tmp_path / "parts.py").write_text(HEADER + source)
        return write_sweep(tmp_path, scorer, settings, plugins=["parts.py"], **keys)

    return write
