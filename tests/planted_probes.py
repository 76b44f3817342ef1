"""Made-up curves of probes, for a workspace that `tests.synthetic` has filled."""


def plant_probes(workspace, plan, curves):
    """`curves(run, step, probe)` gives {series: {x: value}}, or None for a probe that is missing."""
    for run in plan.runs:
        for eval_key, (step, probe) in run.wanted_probes.items():
            if planted := curves(run, step, probe):
                series = {name: list(points.items()) for name, points in planted.items()}
                named = {"step": step, "id": probe.id, "label": probe.name, "probe": probe.name, "axis": probe.axis}
                record = named | {"family": run.spec().traits.family, "series": series, "metrics": {}, "time": 0}
                workspace.make_run(run).write_evaluation(eval_key, record)
