"""A run's logged values, in segments that are each written whole."""

import re
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import TypedDict

from langdit.workspace.stores.base import Store

_SEGMENT_ROWS = 200
_SEGMENT = re.compile(r"\d+\.json")


class JournalEntry(TypedDict):
    """The values that were logged at one step."""

    step: int
    attempt: int
    time: float
    values: dict[str, float]


class Journal:
    """Reads and appends a run's logged values."""

    def __init__(self, store: Store, path: str) -> None:
        self._store = store
        self._path = path
        self._open: list[JournalEntry] = []
        self._unsaved: deque[JournalEntry] = deque()

    def _segments(self) -> list[str]:
        return [f"{self._path}/{name}" for name in self._store.files(self._path) if _SEGMENT.fullmatch(name)]

    def _rows(self, segment: str) -> list[JournalEntry]:
        stored = self._store.read_json_if_valid(segment, "The training curves lack its steps. No result rests on it.")
        rows: list[JournalEntry] = stored["rows"] if stored else []
        return rows

    def read(self) -> list[JournalEntry]:
        """The entries, one for each logged step, in order."""
        by_step = {row["step"]: row for segment in self._segments() for row in self._rows(segment)}
        return [by_step[step] for step in sorted(by_step)]

    def last_attempt(self) -> int:
        """The number of the attempt that logged last, or 0."""
        return max((row["attempt"] for segment in self._segments()[-1:] for row in self._rows(segment)), default=0)

    def rewind(self, step: int) -> None:
        """Forgets what came after a checkpoint, since those steps are taken again."""
        for segment in reversed(self._segments()):
            rows = self._rows(segment)
            if kept := [row for row in rows if row["step"] <= step]:
                if len(kept) < len(rows):
                    self._store.write_json(segment, {"rows": kept})
                return
            self._store.delete(segment)

    def append(self, step: int, attempt: int, values: Mapping[str, float]) -> None:
        """Adds a step's values. They are stored by the next `flush`, which another thread may call."""
        self._unsaved.append(JournalEntry(step=step, attempt=attempt, time=time.time(), values=dict(values)))

    def extend(self, entries: Iterable[JournalEntry]) -> None:
        """Stores entries from elsewhere, as far as they go beyond the last step that is logged here."""
        last = max((entry["step"] for entry in self.read()), default=0)
        self._unsaved.extend(entry for entry in entries if entry["step"] > last)
        self.flush()

    def flush(self) -> None:
        """Stores what has been appended."""
        while self._unsaved:
            if len(self._open) == _SEGMENT_ROWS:
                self._open = []
            while self._unsaved and len(self._open) < _SEGMENT_ROWS:
                self._open.append(self._unsaved.popleft())
            self._store.write_json(f"{self._path}/{self._open[0]['step']:09d}.json", {"rows": self._open})
