"""What can be removed from a workspace, and in which order, so that a kill leaves nothing that looks whole."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from langdit.config.identity import data_key
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.workspace.rounds import round_folders
from langdit.workspace.runs.folder import MANIFEST, OPTIMIZER_FILE, RunFolder
from langdit.workspace.runs.index import folder_ending
from langdit.workspace.runs.status import run_status
from langdit.workspace.studies import StudyRecord, earlier_id, studies_of
from langdit.workspace.workspace import Workspace


@dataclass(frozen=True)
class Removal:
    kind: str
    """What it is, in the plural."""
    path: str
    size: int


def _needed_runs(layout: SweepPlan) -> list[Run]:
    """A finding rests on its whole family, and a best value on the whole grid, whatever `--only` shows."""
    judged = layout.comparisons or any(run.grid for run in layout.runs)
    return layout.whole.runs if judged else layout.runs


def _is_half_of(workspace: Workspace, path: str, runs: Iterable[Run]) -> bool:
    """A user's copy of a run has its run.json."""
    return (
        path.endswith(tuple(map(folder_ending, runs)))
        and workspace.store.read_json_if_valid(f"{path}/run.json") is None
    )


class Disk:
    """The workspace as it is at one moment."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self.studies = workspace, studies_of(workspace)
        self._folders = workspace.run_folders()
        self._about = {run_id: folder.about() for run_id, folder in self._folders.items()}
        self._sizes: dict[str, int] = defaultdict(int)
        """Of every file and every folder."""
        for top in ("trials", "data", "set-aside"):
            for name, size in workspace.store.sizes(top).items():
                parts = [top, *name.split("/")]
                for depth in range(2, len(parts) + 1):
                    self._sizes["/".join(parts[:depth])] += size

    def _removals(self, kind: str, paths: Iterable[str]) -> list[Removal]:
        return [Removal(kind, path, self._sizes.get(path, 0)) for path in paths]

    def runs_of(self, study: StudyRecord) -> list[Run]:
        return [run for layout in study.layouts for run in layout.runs]

    def done_of(self, study: StudyRecord) -> set[str]:
        runs = self.runs_of(study)
        unfinished = {run.run_id for run in runs if run_status(run, self._folders.get(run.run_id)).status != "done"}
        return {run.run_id for run in runs} - unfinished

    def bytes_of(self, study: StudyRecord) -> int:
        """A run that two studies share counts for both."""
        held = {run.run_id for run in self.runs_of(study)} & self._folders.keys()
        return sum(self._sizes[self._folders[run_id].path] for run_id in held)

    def _needs(self, studies: Iterable[StudyRecord]) -> list[Run]:
        return [run for study in studies for layout in study.layouts for run in _needed_runs(layout)]

    def _with_ancestors(self, run_ids: Iterable[str]) -> set[str]:
        found = list(run_ids)
        for run_id in found:
            found += filter(None, [self._about.get(run_id, {}).get("parent")])
        return set(found)

    def _unused_tokens(self, kept_runs: Collection[str], studies: Iterable[StudyRecord]) -> list[str]:
        identities = [self._about[run_id]["identity"] for run_id in kept_runs if run_id in self._about]
        used = {data_key(each) for each in (*identities, *(run.identity for run in self._needs(studies))) if each}
        # With `--workspace .`, the user's own corpus may lie there too.
        keys = (name for name in self._workspace.store.children("data") if re.fullmatch(r"[0-9a-f]{16}", name))
        return [f"data/{key}" for key in keys if key not in used]

    def to_forget(self, study: StudyRecord) -> list[Removal]:
        """Its own record goes last, so that the same command finishes a removal that was cut short."""
        workspace, others = self._workspace, [each for each in self.studies if each.id != study.id]
        records = {
            path: record
            for path, record in workspace.sweep_record_files().items()
            if study.id == (record.study_id or earlier_id(path))
        }
        own = {
            run.run_id: run for run in (*self._needs([study]), *(r for each in records.values() for r in each.trials))
        }
        needed = {run.run_id for run in self._needs(others)}
        kept = self._with_ancestors(needed | (self._folders.keys() - own.keys()))
        going = sorted((run for run in own.values() if run.run_id not in kept), key=lambda run: -run.first_step)
        whole = {folder.path for folder in self._folders.values()}
        halves = [path for name in workspace.store.children("trials") if (path := f"trials/{name}") not in whole]
        folders = [self._folders[run.run_id].path for run in going if run.run_id in self._folders]
        folders += [path for path in halves if _is_half_of(workspace, path, going)]
        own_tokens = {f"data/{data_key(self._about[each]['identity'])}" for each in own if each in self._about}
        own_tokens |= {f"data/{run.data_key}" for run in own.values() if run.identity}
        tokens = [path for path in self._unused_tokens(kept, others) if path in own_tokens]
        grown = (layout for each in others for layout in each.layouts if layout.rounds or layout.until)
        shared = {path for layout in grown for path in round_folders(workspace, layout)}
        stored = [study.path] if study.path.removeprefix("studies/") in workspace.store.children("studies") else []
        rounds = {path for layout in study.layouts for path in round_folders(workspace, layout)} - shared
        return [
            *self._removals("runs", folders),
            *self._removals("token files", tokens),
            *self._removals("records", [*sorted(rounds), *records, *stored]),
        ]

    def _finished(self, busy: Collection[str]) -> Iterator[tuple[RunFolder, Sequence[Run]]]:
        """The runs that are done for every study that has them, and that no running study has."""
        asked: dict[str, list[Run]] = defaultdict(list)
        for run in self._needs(self.studies):
            asked[run.run_id].append(run)
        in_use = self._with_ancestors(run.run_id for run in self._needs(s for s in self.studies if s.id in busy))
        for run_id, runs in asked.items():
            folder = self._folders.get(run_id)
            if folder and run_id not in in_use and all(run_status(run, folder).status == "done" for run in runs):
                yield folder, runs

    def _continued_steps(self) -> Mapping[str, set[int]]:
        steps = defaultdict(set)
        for about in self._about.values():
            steps[about["parent"]].add(about["identity"].get("train.continue_from.step", 0))
        for run in self._needs(self.studies):
            steps[run.run_id].update(run.continued_at)
        return steps

    def to_prune(self, busy: Collection[str], optimizer_state: bool, earlier_checkpoints: bool) -> list[Removal]:
        """`busy` holds the ids of the studies that are running."""
        store, continued = self._workspace.store, self._continued_steps()
        damaged = (f"{folder.path}/damaged" for folder in self._folders.values())
        found = [
            *self._removals("set-aside runs", (f"set-aside/{name}" for name in store.children("set-aside"))),
            *self._removals("damaged checkpoints", (path for path in damaged if path in self._sizes)),
            *self._removals("unused token files", self._unused_tokens(self._folders, self.studies)),
        ]
        for folder, runs in self._finished(busy) if optimizer_state or earlier_checkpoints else ():
            steps = folder.checkpoint_steps()
            resumable = set(continued[runs[0].run_id])
            if steps and steps[-1] < runs[0].settings["train.steps"]:
                resumable.add(steps[-1])
            read = {step for run in runs for step in (run.last_step, *run.compared_steps, *run.resources.keep)}
            for step in (step for step in steps if step not in resumable):
                path = folder.checkpoint_path(step)
                if earlier_checkpoints and step not in read and step != steps[-1]:
                    found += self._removals("earlier checkpoints", [path])
                elif optimizer_state and f"{path}/{OPTIMIZER_FILE}" in self._sizes:
                    found += self._removals("optimiser states", [f"{path}/{OPTIMIZER_FILE}"])
        return found


def remove(workspace: Workspace, removal: Removal) -> None:
    folder, _, name = removal.path.rpartition("/")
    if name == OPTIMIZER_FILE:
        # The manifest first, or a kill in between would leave a checkpoint that looks damaged.
        if manifest := workspace.store.read_json_if_valid(f"{folder}/{MANIFEST}"):
            manifest["files"].pop(name, None)
            workspace.store.write_json(f"{folder}/{MANIFEST}", manifest, indent=1)
    elif folder == "trials" and workspace.store.read_json_if_valid(f"{removal.path}/run.json"):
        workspace.release(RunFolder(workspace.store, removal.path))
    workspace.store.delete(removal.path)
