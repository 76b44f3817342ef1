"""From sweeps to jobs: one for each distinct run, with everything that any sweep wants of it."""

from collections import defaultdict
from collections.abc import Sequence

from langdit.data.assets import data_path
from langdit.orchestration.jobs import Fit, Job
from langdit.spec import costs
from langdit.spec.identity import Evaluation, fingerprint
from langdit.spec.sweep import Sweep, Trial


def trials_by_run(sweeps: Sequence[Sweep]) -> dict[str, list[tuple[Sweep, Trial]]]:
    """Seed by seed across all the sweeps, so that a whole table exists early."""
    ordered = sorted(
        ((sweep, trial) for sweep in sweeps for trial in sweep.trials),
        key=lambda pair: pair[0].seeds.index(pair[1].seed),
    )
    runs = defaultdict(list)
    for sweep, trial in ordered:
        runs[trial.run_id].append((sweep, trial))
    return runs


def _fit(sweep: Sweep) -> Fit:
    row_bytes = max(costs.activation_bytes_per_row(variant.spec) for variant in sweep.variants)
    resources = sweep.variants[0].spec.resources
    name = fingerprint({"for": [sweep.name, sweep.scale, row_bytes, resources.device, resources.gpu_share]})
    return Fit(name=name, row_bytes=row_bytes, parameters=max(variant.parameters for variant in sweep.variants))


def make_jobs(sweeps: Sequence[Sweep]) -> list[Job]:
    fits = {sweep.name: _fit(sweep) for sweep in sweeps}
    jobs = []
    for run_id, members in trials_by_run(sweeps).items():
        sweep, trial = members[0]
        variant, spec = trial.variant, trial.variant.spec
        due: dict[int, dict[str, Evaluation]] = defaultdict(dict)
        for _, member in members:
            for step in member.variant.spec.evaluated_steps:
                due[step] |= {evaluation.id: evaluation for evaluation in member.variant.evaluations}
        jobs.append(
            Job(
                run_id=run_id,
                label=f"{variant.name} seed {trial.seed}",
                seed=trial.seed,
                spec=spec.model_dump(mode="json"),
                resources=spec.resources,
                first_step=spec.train.first_step,
                last_step=max(member.variant.spec.train.last_step for _, member in members),
                due={step: tuple(due[step].values()) for step in sorted(due)},
                parent_run_id=variant.parent.run_id(trial.seed) if variant.parent else None,
                data_path=data_path(variant),
                fit=fits[sweep.name],
                step_flops=costs.training_flops_per_step(spec),
            )
        )
    return jobs


def milestones(sweeps: Sequence[Sweep]) -> dict[str, set[int]]:
    """For each run, the steps that are evaluated, stopped at, continued from or named in `resources.keep`."""
    kept: dict[str, set[int]] = defaultdict(set)
    for sweep in sweeps:
        for trial in sweep.trials:
            spec = trial.variant.spec
            kept[trial.run_id] |= {*spec.evaluated_steps, spec.train.last_step, *spec.resources.keep}
            kept[trial.run_id] |= {step for key, step in sweep.continued_at if key == trial.variant.key}
    return kept
