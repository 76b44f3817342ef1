"""A few shared values in Ray's own store: the order to stop, and each attempt's outcome.

They do not go through the workspace, which may be full, or slow to show a new file on another node.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from langdit.orchestration.messages import Outcome

_NAMESPACE = b"langdit"
_POLL_SECONDS = 0.5


class Board:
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

    @contextmanager
    def watching_for_stop(self) -> Iterator[Callable[[], bool]]:
        """A check that is cheap enough for every step."""
        ordered, finished = threading.Event(), threading.Event()

        def watch() -> None:
            while not self.stop_ordered():
                if finished.wait(_POLL_SECONDS):
                    return
            ordered.set()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield ordered.is_set
        finally:
            finished.set()

    def post(self, ticket: str, outcome: Outcome) -> None:
        """The first word stands: the run's other workers then fail too, with errors that only follow from it."""
        self._put_first(ticket, outcome.model_dump_json())

    def collect(self, ticket: str) -> Outcome | None:
        posted = self._get(ticket)
        _internal_kv_del(f"{self._token}/{ticket}", namespace=_NAMESPACE)
        return Outcome.model_validate_json(posted) if posted else None
