"""A bound on −ln p that is negative or not finite is never a result."""

import json
import math

import pandas as pd
import pytest
from pyarrow import Table, parquet

import langdit
from langdit.registry.metrics import is_possible_bound
from tests.support import langdit_here, run_folder, run_here, write_sweep

PLUGIN = """from langdit import plugins


@plugins.formulation("mine")
class Mine(plugins.LangFlow):
    def {method}(self, *arguments):
        return {{name: {value} for name, term in super().{method}(*arguments).items()}}
"""


@pytest.mark.parametrize(
    ("method", "value", "label"),
    [
        ("nelbo_terms", "-term", "NELBO"),
        ("nelbo_terms", "term * float('nan')", "NELBO"),
        ("further_bounds", "term * 0 - 1", "ODE bound"),
    ],
)
def test_it_fails_the_evaluation_once_and_keeps_the_weights(method, value, label, tmp_path, scorer, workspace):
    (tmp_path / "mine.py").write_text(PLUGIN.format(method=method, value=value))
    settings = {"formulation.name": "mine", "train.steps": 2, "eval.ode_rows": 2, "eval.ode_steps": 2}
    run_here(write_sweep(tmp_path, scorer, settings, plugins=["mine.py"]), expect=1)
    folder = run_folder(workspace, "R1-seed1")
    assert f"its {label} at step 2" in folder.state().cause
    assert "the plugin's formulation 'mine'" in folder.state().cause
    assert len(folder.state().attempts) == 1
    assert folder.checkpoint_steps() == [2]
    assert not folder.eval_keys()


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (-0.01, 0.01, True),
        (-1e-7, 0, True),
        (0, math.nan, True),
        (-0.01, 0.001, False),
        (-0.01, math.nan, False),
        (-3, 5, False),
        (math.inf, 1, False),
    ],
)
def test_only_noise_may_take_an_estimate_under_zero(value, error, expected):
    assert is_possible_bound(value, error) == expected


def test_a_stored_one_is_left_out_and_never_reused(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, {"train.steps": 2})
    run_here(sweep)
    assert langdit_here("export", sweep, "--out", tmp_path / "export")[0] == 0
    for file in [*workspace.glob("trials/*/evaluations/*"), *workspace.glob("trials/*/stages/*likelihood*")]:
        record = json.loads(file.read_text())
        record.get("metrics", record.get("values")).update(nelbo=-7.125, nelbo_byte=-7.125)
        file.write_text(json.dumps(record))
    exported = tmp_path / "export" / "evaluations.parquet"
    parquet.write_table(Table.from_pandas(pd.read_parquet(exported).assign(nelbo=-7.125)), exported)

    _, output, errors = langdit_here("show", sweep)
    assert "7.12" not in output
    assert "NELBO of R1 seed 1 is negative" in errors
    assert "R1 seed 1 gave a negative or infinite likelihood bound" in output
    for source in (workspace, tmp_path / "export"):
        with pytest.warns(UserWarning, match="is negative"):
            (row,) = langdit.analysis.load(source).evaluations.itertuples()
        assert pd.isna([row.nelbo, row.nelbo_byte, row.nelbo_prior]).all()
        assert row.gen_ppl > 1
        assert row.gen_ppl_se_unit == "ln"
    run_here(sweep, "--set", "eval.nfe=2", expect=1)
    assert "its NELBO at step 2 is -7.12" in run_folder(workspace, "R1-seed1").state().cause
