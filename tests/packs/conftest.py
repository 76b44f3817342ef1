import shutil

import pytest

from langdit.training.trainer import Trainer
from tests.packs.support import LADDER, PLUGIN, ok
from tests.support import forget_plugins, run_here, write_sweep


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr("langdit.report.writer.draw_figures", lambda findings: {})


class Author:
    """Someone whose folder has a space and an accent in its name, and holds a scorer and a workspace of its own."""

    def __init__(self, folder, scorer, monkeypatch):
        self.folder = folder
        self.workspace = folder / "runs"
        self.scorer = shutil.copytree(scorer, folder / "models" / "judge")
        self._monkeypatch = monkeypatch

    def work(self):
        """Makes later commands this person's."""
        forget_plugins()
        self._monkeypatch.chdir(self.folder)
        self._monkeypatch.setenv("LANGDIT_WORKSPACE", str(self.workspace))
        return self

    def sweep(self, settings=None, **keys):
        return write_sweep(self.folder, self.scorer, settings, **{"ladder": LADDER, "seeds": [1, 2]} | keys)

    def sweep_with_plugin(self):
        (self.folder / "code" / "tables").mkdir(parents=True)
        (self.folder / "code" / "tables" / "gain.txt").write_text("1.5")
        (self.folder / "code" / "idea.py").write_text(PLUGIN)
        plugins = [{"path": str(self.folder / "code" / "idea.py"), "files": ["code/tables/gain.txt"]}]
        return self.sweep(plugins=plugins, ladder={"R1": {}, "R2": {"model.norm": "scaled"}}, seeds=[1])

    def pack(self, *options, name="study"):
        out = self.folder.parent / f"{len(list(self.folder.parent.glob('*.zip')))}.zip"
        ok("pack", name, "--out", out, *options)
        return out

    def run_and_pack(self, sweep, *options):
        run_here(sweep, "--name", "study")
        return self.pack(*options)

    def leave(self):
        """Takes the folder away, as it is on any other machine."""
        self._monkeypatch.chdir(self.folder.parent)
        return self.folder.rename(self.folder.with_name("out of reach"))


@pytest.fixture
def sign_of_life(tmp_path, monkeypatch):
    monkeypatch.setenv("SIGN_OF_LIFE", str(tmp_path / "the plugin ran"))
    return tmp_path / "the plugin ran"


@pytest.fixture
def author(tmp_path, scorer, monkeypatch):
    return Author(tmp_path / "the packer's café", scorer, monkeypatch).work()


@pytest.fixture
def reader(tmp_path, scorer, monkeypatch):
    return Author(tmp_path / "reader", scorer, monkeypatch)


@pytest.fixture
def trained(monkeypatch):
    """The runs that have taken a training step since it was last cleared."""
    labels = []
    train = Trainer._train

    def noted(self, *arguments):
        labels.append(self._run.label)
        return train(self, *arguments)

    monkeypatch.setattr(Trainer, "_train", noted)
    return labels
