"""However a sweep ends, it leaves nothing in the temporary folders, and only caches in the home folder."""

import signal
from pathlib import Path

import pytest

from tests.processes import TRAPPED, wait_for
from tests.support import command, write_sweep

pytestmark = pytest.mark.clusters
ENDINGS = {
    "done": ([], 0),
    "debug": (["--debug"], 0),
    "two workers": (["--set", "resources.workers=2"], 0),
    "worker killed": (["--set", "resources.retries=0"], 1),
    "Ctrl-C": (["--set", "resources.stop_grace=1"], 130),
    "command killed": (["--set", "resources.stop_grace=1"], -signal.SIGKILL),
}


def rays_folders(running):
    """Ray's folder is in /tmp itself, which others use too. Its processes name it."""
    words = [word for process in running.family() for word in process.cmdline()]
    return {Path(word.partition("=")[2]) for word in words if word.startswith("--temp_dir=")}


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_left(ending, tmp_path, scorer, workspace, start, traps, monkeypatch):
    options, code = ENDINGS[ending]
    temporary, home = tmp_path / "temporary", tmp_path / "home"
    temporary.mkdir()
    home.mkdir()
    for name in ("TORCHINDUCTOR_CACHE_DIR", "LANGDIT_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    traps.arm("training")
    sweep = write_sweep(tmp_path, scorer, TRAPPED, plugins=["trap.py"])
    running = start(command("sweep", "run", sweep, *options), {"TMPDIR": str(temporary), "HOME": str(home)})
    worker = traps.caught("training", running)
    folders = rays_folders(running)
    assert len(folders) == (ending != "debug")

    if ending == "worker killed":
        worker.kill()
    elif ending == "Ctrl-C":
        running.process.send_signal(signal.SIGINT)
    elif ending == "command killed":
        running.process.kill()
    else:
        traps.release("training")
    running.finish(expect=code)
    wait_for(lambda: not running.family(), "everything to end")

    assert list(temporary.iterdir()) == []
    assert not any(folder.exists() for folder in folders)
    assert [path.relative_to(home) for path in (*home.iterdir(), *home.glob("*/*"))] == [
        Path(".cache"),
        Path(".cache/langdit"),
    ]
    assert len(list(workspace.glob("logs/ray-*.log"))) == (ending != "debug")
