"""A fresh environment outside the checkout, made by the cluster's own setup commands."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from langdit.evaluation.scorer_files import fetch_scorer
from tests.support import ROOT, langdit_here

pytestmark = pytest.mark.installs


def run(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """The `bin` of a node, after the mounts and setup commands of the cluster file that `langdit init` writes."""
    home = tmp_path_factory.mktemp("home")
    project = tmp_path_factory.mktemp("project")
    assert langdit_here("init", project)[0] == 0
    config = yaml.safe_load((project / "cluster" / "gpu.yaml").read_text())
    (home / "langdit-source").mkdir()
    for target, source in config["file_mounts"].items():
        (shutil.copytree if (project / source).is_dir() else shutil.copy)(
            project / source, home / target.removeprefix("~/")
        )
    # pip keeps its settings and cache under the real home.
    kept = {
        f"XDG_{kind.upper()}_HOME": os.environ.get(f"XDG_{kind.upper()}_HOME", str(Path.home() / f".{kind}"))
        for kind in ("config", "cache")
    }
    environment = (
        os.environ
        | kept
        | {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    )
    for line in config["setup_commands"]:
        run("bash", "-c", line, env=environment, cwd=home)
    yield home / "langdit-env" / "bin"
    shutil.rmtree(home)


def test_the_setup_commands_install_the_pinned_versions(node):
    installed = {line.removesuffix("+cpu").lower() for line in run(node / "pip", "list", "--format=freeze").split()}
    pinned = set((ROOT / "constraints.txt").read_text().lower().split())
    names = {line.partition("==")[0] for line in pinned}
    assert {line for line in installed if line.partition("==")[0] in names} <= pinned
    assert {line for line in pinned if line.startswith(("ray==", "torch==", "mlflow=="))} <= installed
    assert run(node / "langdit", "--version").startswith("langdit ")


@pytest.fixture(scope="module")
def shared_workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_a_shipped_sweep(source, node, tmp_path, shared_workspace):
    """Both hold every file of the source. The first trains the sweep, and the second finds it done."""
    run(node / "pip", "uninstall", "--yes", "langdit")
    if source == "wheel":
        run(node / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    run(node / "pip", "install", next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}")
    package = Path(run(node / "python", "-c", "import langdit; print(langdit.__file__)", cwd=tmp_path).strip()).parent
    assert package.is_relative_to(node.parent)
    assert (package / "py.typed").exists()
    for name in run("git", "ls-tree", "-r", "--name-only", "HEAD", "langdit", "sweeps", cwd=ROOT).split():
        assert (package.parent / name).exists() or (package / "shipped" / name).exists() or not (ROOT / name).exists()

    fetch_scorer("distilbert/distilgpt2")
    options = ["ladder", "--scale", "smoke", "--seeds", "42", "--workspace", shared_workspace]
    assert "R7 against R1" in run(ROOT / "tests" / "isolated", node / "langdit", "sweep", "run", *options, cwd=tmp_path)
    assert (tmp_path / run(node / "langdit", "report", *options, cwd=tmp_path).strip()).exists()
    run(node / "langdit", "init", "mine", cwd=tmp_path)
    assert "R8" in run(node / "langdit", "sweep", "plan", "mine/sweeps/swiglu.yaml", cwd=tmp_path)
    run(node / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path / "again", tmp_path / "mine" / "cluster" / "source")
