import json
import os
import subprocess
import sys

import jsonschema
import pytest
import yaml

import langdit
from tests.support import BARE, ROOT, langdit_here, langdit_process, run_here, write_sweep


def without(modules, code):
    """Runs code in a process in which these modules cannot be imported."""
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules!r})); "
    return subprocess.run([sys.executable, "-c", blocked + code], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["sweep", "plan", "ladder", "matched", "extended", "--scale", "paper"],
        ["sweep", "plan", "plaid", "--scale", "gpu"],
    ],
)
def test_help_and_plan_need_no_heavy_library_or_workspace(arguments, workspace):
    result = without(
        ["ray", "mlflow", "transformers", "torch", "pandas", "huggingface_hub"],
        f"sys.argv[1:] = {arguments!r}; from langdit.cli import main; main()",
    )
    assert result.returncode == 0, result.stderr
    assert "sweep" in result.stdout or "distinct run(s)" in result.stdout
    assert not workspace.exists()


def test_an_ascii_terminal_gets_its_table(tmp_path, workspace, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "a.yaml").write_text("ladder: {café: {}}", encoding="utf-8")
    assert "caf\\xe9" in langdit_process("sweep", "plan", tmp_path / "a.yaml").stdout


def test_plan_takes_hours_from_a_stated_rate(workspace):
    output = langdit_here(
        "sweep",
        "plan",
        "ladder",
        "--scale",
        "paper",
        "--set",
        "train.stop_at=50k",
        "--set",
        "resources.tokens_per_s=200e3",
        "--json",
    )[1]
    assert json.loads(output)["runs"][6]["hours"] == pytest.approx(50_000 * 512 * 1024 / 200e3 / 3600)


@pytest.mark.slow
def test_the_benchmark_runs_on_a_bare_machine(tmp_path):
    # Every process that the benchmark starts reads this first.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({BARE!r}))")
    arguments = [sys.executable, "-m", "langdit.bench", "--json", "--set", "shortcut.detach=true"]
    arguments += ["--set", "resources.threads=1"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    result = subprocess.run(arguments, capture_output=True, text=True, check=False, env=environment)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["results"]
    assert len({(row["formulation"], row["task"], row["path"]) for row in rows}) == 24
    assert all(row["tokens_per_s"] > 0 and row["matmul_share"] > 0 for row in rows)


@pytest.mark.slow
def test_the_benchmark_measures_each_peak_in_a_process_of_its_own():
    settings = ["formulation.name=langflow", "model.vocab_rows=20k", "data.length=128"]
    rows = json.loads(langdit_process("bench", "--json", *(f"--set={setting}" for setting in settings)).stdout)[
        "results"
    ]
    logits = 32 * 128 * 20_000 * 4
    assert [row["path"] for row in rows] == ["tuned", "plain", "tuned", "plain"]
    assert max(row["peak_bytes"] for row in rows if row["path"] == "tuned") <= logits
    assert min(row["peak_bytes"] for row in rows if row["path"] == "plain") > logits


def test_init_copies_and_never_overwrites(tmp_path, workspace):
    assert langdit_here("init", tmp_path)[0] == 0
    assert (tmp_path / "cluster" / "gpu.yaml").exists()
    assert (
        langdit_here("sweep", "plan", tmp_path / "sweeps" / "gates.yaml")[1]
        == langdit_here("sweep", "plan", "gates")[1]
    )
    (tmp_path / "sweeps" / "ladder.yaml").write_text("mine")
    assert "Kept" in langdit_here("init", tmp_path)[2]
    assert (tmp_path / "sweeps" / "ladder.yaml").read_text() == "mine"


def test_the_schema_accepts_shipped_sweeps_and_catches_slips():
    validator = jsonschema.Draft202012Validator(json.loads(langdit_here("schema")[1]))
    validator.check_schema(validator.schema)
    for path in (ROOT / "sweeps").glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
    for slip in (
        {"sedes": [1]},
        {"set": {"model.nrom": "rms"}},
        {"ladder": {"R1": {"train": {"precision": "bf"}}}},
        {"variants": {"a": {"form": "b"}}},
    ):
        assert not validator.is_valid(slip), slip


def test_version_and_completion(monkeypatch):
    assert langdit_here("--version")[:2] == (0, f"langdit {langdit.__version__}\n")
    for name, value in {
        "_LANGDIT_COMPLETE": "complete_bash",
        "COMP_WORDS": "langdit sweep run cro",
        "COMP_CWORD": "3",
    }.items():
        monkeypatch.setenv(name, value)
    assert langdit_process().stdout.split() == ["crossing"]


def test_a_finished_sweep_needs_no_heavy_library_to_give_its_findings(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer)
    findings = run_here(sweep, mirror=True)[0]
    result = without(
        ["ray", "mlflow", "transformers", "torch"],
        f"sys.argv[1:] = ['sweep', 'run', {str(sweep)!r}]; from langdit.cli import main; main()",
    )
    assert result.returncode == 0, result.stderr
    assert "MLflow" not in result.stderr, result.stderr
    assert result.stdout.split() == findings.split()
