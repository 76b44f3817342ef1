"""Checkpoints of earlier releases. They are never rewritten, since one may have been copied anywhere."""

from typing import Any


def current_description(described: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's spec.json as today's release writes it.

    Format 1 named its plugins and held no copy of them. Format 3 had the setting `eval.nelbo_estimator`.
    """
    evaluation = {key: value for key, value in described["spec"]["eval"].items() if key != "nelbo_estimator"}
    return {"plugin_ids": [], "sampling": {}, **described, "spec": described["spec"] | {"eval": evaluation}}
