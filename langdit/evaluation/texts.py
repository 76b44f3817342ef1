"""The metrics of texts from anywhere."""

from pathlib import Path
from typing import Any

from langdit.data.sources import json_records
from langdit.errors import InputError
from langdit.evaluation.metrics import Sample, measure
from langdit.evaluation.scorer_files import fetch_scorer
from langdit.spec.settings import Protocol


def _is_id_list(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def score_file(path: Path, scorer_location: str, protocol: Protocol, batch: int | None, device: str) -> dict[str, Any]:
    """The texts are scored as they stand: dropping special tokens is part of decoding, which is already done."""
    records = list(json_records(path, "text"))
    if not records:
        raise InputError(f'{path}: the file is empty. Write one object a line, such as {{"text": "…"}}.')
    folder = fetch_scorer(scorer_location, "--scorer")
    from langdit.evaluation.scorer import load_scorer
    from langdit.training.team import usable_device

    scorer, texts = load_scorer(folder).to(usable_device(device)), [text for text, _ in records]
    own_ids = all(_is_id_list(record.get("token_ids")) for _, record in records)
    rows = [record["token_ids"] if own_ids else scorer.encode(text) for text, record in records]
    described = {
        "entropy_over": "token_ids" if own_ids else "scorer tokens",
        "samples": len(texts),
        "protocol": protocol,
        "scorer": scorer_location,
    }
    scores = scorer.score(texts, protocol, batch)
    return (
        measure([Sample(row, text, *score) for row, text, score in zip(rows, texts, scores, strict=True)]) | described
    )
