"""The record of a study, and the folder that holds a workspace's records."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from langdit.config.content_hashes import is_on_the_hub
from langdit.config.source_files import DICTIONARY, SourceFiles, is_placeholder
from langdit.config.sources import commit_decision
from langdit.errors import InputError
from langdit.registry.plugin import STORED_FILES, DeclaredFile, Plugin
from langdit.sweep.plan import SweepPlan
from langdit.sweep.planner import Overrides
from langdit.sweep.run import Run, RunKey
from langdit.text import slug
from langdit.values import Settings, fingerprint
from langdit.workspace.run_folders.plugin_copies import declared_files
from langdit.workspace.stores.base import Store

RECORD_NAME = r"[0-9a-f]{16}\.json"


def default_name(sweep_name: str, study_id: str) -> str:
    """The name of a study without `--name`. It is never the sweep's own name, which means the sweep's file."""
    return f"{slug(sweep_name)[:30]}-{study_id[:5]}"


class Request(Settings):
    """What a command asked for, with copies of the files that it read."""

    references: tuple[str, ...]
    """Its sweep files or shipped sweeps, as they were written."""
    overrides: Overrides
    sources: SourceFiles

    def command(self, name: str, is_named: bool) -> str:
        """The command line that gives this request again, as the study `name`."""
        if DICTIONARY in self.references:
            return f"langdit sweep run {shlex.quote(name)}  # From a dictionary in Python."
        words = ["langdit", "sweep", "run", *self.references]
        for option in ("scale", "seeds", "only", "within"):
            if value := getattr(self.overrides, option):
                words += [f"--{option}", value]
        for assignment in self.overrides.assignments:
            words += ["--set", assignment]
        if is_named:
            words += ["--name", name]
        if is_placeholder(self.sources.folder):
            return f"langdit sweep run {shlex.quote(name)}  # From a pack, as: {shlex.join(words[3:])}"
        return shlex.join(words)


class Study(Settings):
    """All that it takes to read the results of one `sweep run`, and to continue it."""

    id: str
    name: str
    is_named: bool
    """Whether its user chose the name."""
    created: float
    last_run: float
    command: str
    plans: tuple[SweepPlan, ...]
    request: Request | None
    """None if its files were not stored. It can then be read and removed, and its command continues it."""

    @property
    def shared_documents(self) -> list[str]:
        """The paths of its documents outside the run folders: the decisions behind its runs, and `outside_scores`."""
        runs = [run for plan in self.plans for run in plan.variants.values()]
        names = {f"micro-batch-{run.sizing.name}" for run in runs if run.sizing}
        corpora = [source.data for run in runs for source in run.sources.values()]
        names |= {commit_decision(data) for data in corpora if is_on_the_hub(data.source)}
        return [*(f"decisions/{name}.json" for name in sorted(names)), *self.outside_scores]

    @property
    def unique_name(self) -> str:
        """A name that stays its own when workspaces are copied together."""
        return f"{self.name}-{self.id[:8]}"

    @property
    def folder_name(self) -> str:
        """Its name where every file system keeps that apart from other names, and else one with its id."""
        return self.name if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,79}", self.name) else f"{slug(self.name)}-{self.id}"

    @property
    def runs(self) -> list[Run]:
        """The runs that it selects, in all of its sweeps."""
        return [run for plan in self.plans for run in plan.runs]

    @property
    def plugins(self) -> list[Plugin]:
        """Its copies of plugins and their helper modules."""
        return list(self.request.sources.plugins.values()) if self.request else []

    @property
    def plugin_modules(self) -> list[Plugin]:
        """Its plugins, with every module of their groups."""
        return [module for plugin in self.plugins for module in (plugin, *plugin.group)]

    @property
    def input_files(self) -> list[DeclaredFile]:
        """Its plugins' files and its starting weights, of which the workspace has copies."""
        files = [file for plugin in self.plugins for file in plugin.data.values()]
        return files + [run.start.file for plan in self.plans for run in plan.variants.values() if run.start.file]

    @property
    def outside_files(self) -> list[DeclaredFile]:
        """Its files of outside samples, of which the workspace has copies too."""
        return [samples.file for plan in self.plans for samples in plan.outside]

    @property
    def outside_scores(self) -> list[str]:
        """The paths of its outside samples' figures, whether or not they are stored yet."""
        scorings = (
            scoring for plan in self.plans if plan.outside for each in plan.versions for scoring in each.scorings
        )
        return sorted({scoring.stored_at for scoring in scorings})

    @property
    def needed_runs(self) -> list[Run]:
        """The runs that its figures rest on. A finding or a best value also reads those that `--only` left out."""
        runs = []
        for plan in self.plans:
            reads_the_whole = plan.comparisons or any(run.grid for run in plan.runs)
            runs += plan.whole.runs if reads_the_whole else plan.runs
        return [run for run in runs if run.generation is not None]

    @property
    def requests(self) -> list[list[Run]]:
        """For each needed run, all that the study has asked of it in any round. A parent comes before its children."""
        by_key: dict[RunKey, list[Run]] = {run.key: [] for run in self.needed_runs}
        for run in (run for plan in self.plans for version in plan.whole.versions for run in version.runs):
            by_key.get(run.key, []).append(run)
        return sorted(by_key.values(), key=lambda runs: runs[0].first_step)


def unused_id(study_id: str, studies: Sequence[Study]) -> str:
    """The id, or else the next that follows from it whose start, as default names show it, no study has."""
    while any(study.id[:5] == study_id[:5] for study in studies):
        study_id = fingerprint({"after": study_id})
    return study_id


class Studies:
    """The studies of a workspace. Each has a backup, since nothing else says which runs are its own."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def _parse(self, record: Any) -> Study:
        study = Study.model_validate(record)
        if study.request:
            study.request.sources.fetch_from(self._store.download)
        return study

    def _records(self) -> dict[str, Study | None]:
        repair = "Its backup stands in for it, until that study's `langdit sweep run` writes it again."
        records = self._store.records("studies", RECORD_NAME, self._parse, repair)
        damaged = [name for name, study in records.items() if study is None]
        if damaged:
            lost = "That study is left out, until its `langdit sweep run` is given again."
            records |= self._store.records("backups", "|".join(map(re.escape, damaged)), self._parse, lost)
        return records

    def all(self) -> list[Study]:
        """Every study, oldest first. Where several have one name, each goes by its unique name."""
        studies = sorted(filter(None, self._records().values()), key=lambda study: study.created)
        counts = Counter(study.name for study in studies)
        return [
            study.model_copy(update={"name": study.unique_name}) if counts[study.name] > 1 else study
            for study in studies
        ]

    def unreadable(self) -> list[str]:
        """The locations of the records that are damaged together with their backups."""
        return [self._store.url(f"studies/{name}") for name, study in self._records().items() if study is None]

    def with_id(self, study_id: str) -> Study | None:
        """The study as it is stored now."""
        return self._records().get(f"{study_id}.json")

    def named(self, name: str) -> Study | None:
        """The one study that a name means, in every command."""
        found = [study for study in filter(None, self._records().values()) if name in (study.name, study.unique_name)]
        if len(found) > 1:
            lines = "".join(f"\n  {study.unique_name}: {study.command}" for study in found)
            raise InputError(f"several studies are called '{name}'. Give one of these names:{lines}")
        return next((study for study in self.all() if found and study.id == found[0].id), None)

    def paths_of(self, study: Study) -> list[str]:
        """The files of a study's record, in the order in which they are written and deleted."""
        return [f"backups/{study.id}.json", f"studies/{study.id}.json"]

    def write(self, study: Study) -> None:
        """Stores a study, in place of any with its id. Its plugins' files go first, each once for the workspace."""
        for plugin in (plugin for plugin in study.plugins if plugin.data):
            stored = {f"{STORED_FILES}/{name}" for name in self._store.files(STORED_FILES)}
            if any(file.stored_at not in stored for file in plugin.data.values()):
                for path, copy in declared_files([plugin]).items():
                    self._store.upload(path, copy)
        for path in self.paths_of(study):
            self._store.write_json(path, study.model_dump(mode="json"))
