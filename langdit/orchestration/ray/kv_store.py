"""A few shared values in Ray's key-value store: the order to stop, workers' reports, and each attempt's outcome.

They do not go through the workspace, which may be full, or slow to show a new file on another node.
"""

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from langdit.orchestration.messages import Outcome, WorkerReport

_NAMESPACE = b"langdit"


class KVStore:
    """One command's keys in Ray's key-value store, which the scheduler and every worker can reach."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id

    def _get(self, name: str) -> bytes | None:
        value: bytes | None = _internal_kv_get(f"{self._session_id}/{name}", namespace=_NAMESPACE)
        return value

    def _put(self, name: str, value: str, *, overwrite: bool) -> None:
        _internal_kv_put(f"{self._session_id}/{name}", value, overwrite=overwrite, namespace=_NAMESPACE)

    def _delete(self, name: str) -> None:
        _internal_kv_del(f"{self._session_id}/{name}", namespace=_NAMESPACE)

    def order_stop(self) -> None:
        """Tells every worker to stop at a checkpoint."""
        self._put("stop", "1", overwrite=False)

    def stop_ordered(self) -> bool:
        """Whether `order_stop` was called."""
        return self._get("stop") is not None

    def post_report(self, trial_id: str, rank: int, report: WorkerReport) -> None:
        """Replaces a worker's latest report."""
        self._put(f"{trial_id}/{rank}", report.model_dump_json(), overwrite=True)

    def reports(self, trial_id: str, workers: int) -> dict[int, WorkerReport]:
        """The latest report of each worker that has one, by rank."""
        posted = {rank: self._get(f"{trial_id}/{rank}") for rank in range(workers)}
        return {rank: WorkerReport.model_validate_json(report) for rank, report in posted.items() if report}

    def delete_report(self, trial_id: str, rank: int) -> None:
        """Deletes the report of a worker that has ended."""
        self._delete(f"{trial_id}/{rank}")

    def post_outcome(self, trial_id: str, outcome: Outcome) -> None:
        """Stores an attempt's outcome. The first stands, since other workers' errors only follow from it."""
        self._put(trial_id, outcome.model_dump_json(), overwrite=False)

    def pop_outcome(self, trial_id: str) -> Outcome | None:
        """Removes and gives an attempt's outcome. None if its workers died without posting one."""
        posted = self._get(trial_id)
        self._delete(trial_id)
        return Outcome.model_validate_json(posted) if posted else None
