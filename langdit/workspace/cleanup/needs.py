"""What must stay in a workspace, because a study or a continued run rests on it."""

from collections import defaultdict
from collections.abc import Collection

from langdit.config.identity import data_shares
from langdit.errors import InputError
from langdit.sweep.run import Run, RunKey
from langdit.workspace.locks import STARTING
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.sharing import sharing_workspaces
from langdit.workspace.stores.locations import open_store
from langdit.workspace.workspace import Workspace


class Needs:
    """What the studies of a workspace need, and those of the workspaces that share its folders.

    It refuses if that cannot be known. `without` is the id of a study that is about to go.
    """

    def __init__(self, workspace: Workspace, without: str | None = None) -> None:
        self._workspace = workspace
        self._without = without
        self.folders: dict[RunKey, RunFolder] = {folder.label.key: folder for folder in workspace.index.all()}
        self.requests: dict[RunKey, list[Run]] = defaultdict(list)
        """All that studies ask of each run."""
        self.running: set[RunKey] = set()
        """The runs of studies that are running."""
        for user in self._users_of("trials"):
            for run, is_running in self._runs_in(user):
                self.requests[run.key].append(run)
                if is_running:
                    self.running.add(run.key)

    def _users_of(self, top: str) -> list[Workspace]:
        locations = sharing_workspaces(open_store(self._workspace.location), top)
        others = [Workspace(location, read_only=True) for location in locations]
        for other in others:
            if other.locks.is_shared(STARTING):
                raise InputError(f"a sweep in {other.location}, which shares {top}/, is preparing its runs. Try again.")
        return [self._workspace, *others]

    def _runs_in(self, user: Workspace) -> list[tuple[Run, bool]]:
        for record in user.studies.unreadable():
            raise InputError(
                f"{record} is damaged, so the runs that it needs are not known. Give that study's "
                "`langdit sweep run` again, or move the file elsewhere to give the study up."
            )
        runs = []
        for study in user.studies.all():
            if user is not self._workspace or study.id != self._without:
                is_running = user.locks.is_shared(study.id)
                runs += [(run, is_running) for run in study.needed_runs]
        return runs

    def unneeded(self, candidates: Collection[RunKey]) -> set[RunKey]:
        """Those of the candidates that no study asks for, and that no run which stays continues from."""
        staying = [*self.requests, *(key for key in self.folders if key not in candidates)]
        for key in staying:
            if key in self.folders and (parent := self.folders[key].label.parent):
                staying.append((parent, self.folders[key].label.parent_generation))
        return set(candidates).difference(staying)

    def continued_steps(self, key: RunKey) -> set[int]:
        """The steps of a run that other runs continue from, or will."""
        steps = {step for run in self.requests.get(key, ()) for step in run.continued_at}
        for folder in self.folders.values():
            if (folder.label.parent, folder.label.parent_generation) == key:
                steps.add(folder.label.identity["train.continue_from.step"])
        return steps

    def input_files(self) -> set[str]:
        """The paths of the studies' input files, and of their outside samples' figures. No checkpoint needs them."""
        studies = [study for study in self._workspace.studies.all() if study.id != self._without]
        copies = {file.stored_at for study in studies for file in (*study.input_files, *study.outside_files)}
        return copies.union(*(study.outside_scores for study in studies))

    def token_files(self, going: Collection[RunKey] = ()) -> set[str]:
        """The keys of the token files that a study or a run's folder uses, once the runs `going` are gone."""
        staying = [folder for key, folder in self.folders.items() if key not in going]
        keys = {key for folder in staying for key in data_shares(folder.label.identity)}
        for user in self._users_of("data"):
            keys.update(*(run.data_keys for run, _ in self._runs_in(user)))
        return keys
