"""Holding subclasses of Plaid to its rules. The first release did not, so variants with stored runs are let be."""

from collections.abc import Sequence

from langdit.errors import InputError
from langdit.spec.evaluations import no_ode_bound
from langdit.spec.sweep import Sweep
from langdit.spec.values import SettingError
from langdit.workspace.workspace import Workspace


def refuse_new_misfits(sweeps: Sequence[Sweep], workspace: Workspace) -> None:
    for sweep in sweeps:
        bounded = any(variant.spec.traits.further_bounds for variant in sweep.variants)
        for variant in (each for each in sweep.variants if each.spec.subclasses_plaid):
            if workspace.exists and any(workspace.find_run(variant.run_id(seed)) for seed in sweep.seeds):
                continue
            try:
                variant.spec.check_formulation()
                if variant.spec.eval.ode_rows and not bounded:
                    raise SettingError(no_ode_bound(variant.spec), "eval.ode_rows")
            except SettingError as error:
                where = next((variant.written_at[key] for key in error.keys if key in variant.written_at), sweep.path)
                raise InputError(f"{where}: in {variant.base_name}, {error}") from None
