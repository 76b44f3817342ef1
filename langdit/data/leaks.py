"""Looks for one corpus's held-out documents among the training documents of another."""

from collections import Counter
from itertools import islice

from langdit.config.sources import held_out_sources, training_sources
from langdit.data.assets import Manifests, readable_folder
from langdit.data.overview import COMPARED, MANY_SHARED, content_key, stored_documents
from langdit.data.tokens import stored_tokenizer
from langdit.sweep.run import Run
from langdit.values import fingerprint
from langdit.workspace.workspace import Workspace


def leak_warnings(workspace: Workspace, manifests: Manifests, run: Run) -> list[str]:
    """Warns of each corpus that trains on many held-out documents of another. Its own are in its summary."""
    data = run.spec().data
    evaluated = {source.key(run.content_hashes): source for source in held_out_sources(data)}
    warnings = []
    for source in training_sources(data):
        trained = source.key(run.content_hashes)
        others = sorted(evaluated.keys() - {trained})
        counts = _shared_documents(workspace, trained, others, manifests) if others else []
        for key, shared in zip(others, counts, strict=True):
            compared = manifests[key]["read"]["held_out_compared"]
            if shared and shared >= MANY_SHARED * compared:
                warnings.append(
                    f"{shared:,} of {compared:,} held-out documents of {evaluated[key].name} also occur in "
                    f"training, in {source.name}, so the NELBO and the reference rows are not of unseen text. "
                    "Remove them from one of the two."
                )
    return warnings


def _shared_documents(workspace: Workspace, trained: str, held_out: list[str], manifests: Manifests) -> list[int]:
    """Counts how many of the first held-out documents of each of `held_out` the corpus `trained` trains on.

    That reads all of its training tokens, so the workspace keeps the answer.
    """
    files = [manifests[trained]["files"]["train.bin"], *(manifests[key]["files"]["held_out.bin"] for key in held_out)]
    name = "shared-documents-" + fingerprint({"files": files})
    stored = workspace.decision(name)
    if stored is None:
        stored = workspace.decide_once(name, {"counts": _count(workspace, trained, held_out, manifests)})
    return list(stored["counts"])


def _count(workspace: Workspace, trained: str, held_out: list[str], manifests: Manifests) -> list[int]:
    folder = readable_folder(workspace, trained)
    dtype = manifests[trained]["dtype"]
    end = stored_tokenizer(folder, manifests[trained]).eos
    sought = []
    for key in held_out:
        documents = stored_documents(readable_folder(workspace, key) / "held_out.bin", manifests[key]["dtype"], end)
        sought.append(Counter(content_key(ids.astype(dtype)) for ids in islice(documents, COMPARED)))
    wanted = set().union(*sought)
    lengths = {length for length, _ in wanted}
    candidates = (ids for ids in stored_documents(folder / "train.bin", dtype, end) if len(ids) in lengths)
    found = wanted.intersection(map(content_key, candidates))
    return [sum(counts[each] for each in found) for counts in sought]
