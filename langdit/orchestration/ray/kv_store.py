"""A few shared values in Ray's own store: the order to stop, workers' reports, and each attempt's outcome.

They do not go through the workspace, which may be full, or slow to show a new file on another node.
"""

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from langdit.orchestration.messages import Outcome, WorkerReport

_NAMESPACE = b"langdit"


class KVStore:
    def __init__(self, token: str) -> None:
        self._token = token

    def _get(self, name: str) -> bytes | None:
        value: bytes | None = _internal_kv_get(f"{self._token}/{name}", namespace=_NAMESPACE)
        return value

    def _put_first(self, name: str, value: str) -> None:
        _internal_kv_put(f"{self._token}/{name}", value, overwrite=False, namespace=_NAMESPACE)

    def order_stop(self) -> None:
        self._put_first("stop", "1")

    def stop_ordered(self) -> bool:
        return self._get("stop") is not None

    def report(self, ticket: str, rank: int, report: WorkerReport) -> None:
        _internal_kv_put(f"{self._token}/{ticket}/{rank}", report.model_dump_json(), namespace=_NAMESPACE)

    def reports(self, ticket: str, workers: int) -> dict[int, WorkerReport]:
        posted = {rank: self._get(f"{ticket}/{rank}") for rank in range(workers)}
        return {rank: WorkerReport.model_validate_json(report) for rank, report in posted.items() if report}

    def withdraw(self, ticket: str, rank: int) -> None:
        _internal_kv_del(f"{self._token}/{ticket}/{rank}", namespace=_NAMESPACE)

    def post(self, ticket: str, outcome: Outcome) -> None:
        """The first word stands: the run's other workers then fail too, with errors that only follow from it."""
        self._put_first(ticket, outcome.model_dump_json())

    def collect(self, ticket: str) -> Outcome | None:
        posted = self._get(ticket)
        _internal_kv_del(f"{self._token}/{ticket}", namespace=_NAMESPACE)
        return Outcome.model_validate_json(posted) if posted else None
