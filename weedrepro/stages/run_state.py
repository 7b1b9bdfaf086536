"""A run's settings, directory and record, through which one stage hands its results to the next."""

import errno
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from weedrepro.errors import UserError, check_outside_data
from weedrepro.settings import Settings, update_settings, validate_settings
from weedrepro.stages import STAGES, get_stage_lineage
from weedrepro.utils.io import persist_digest_cache
from weedrepro.workflow.cleanup import Lease, update_journal
from weedrepro.workflow.executors import run_jobs
from weedrepro.workflow.fingerprint import collect_reachable_code, compute_fingerprint
from weedrepro.workflow.machine import derive_cpu_only_options
from weedrepro.workflow.migrations import drop_unknown_arms
from weedrepro.workflow.notebooks import get_message_stream, is_in_jupyter, is_in_kernel
from weedrepro.workflow.record import (
    RECORD_FILE_NAME,
    Key,
    Record,
    create_empty_record,
    create_stage_entry,
    format_relative_path,
    get_result_names,
    hardware,
    list_run_changes,
    read_record,
    update_stage_entry,
    versions,
    write_record,
)
from weedrepro.workflow.store import Job, StoredResult, create_job, find_missing_jobs
from weedrepro.workflow.variants import (
    NotebookState,
    find_sibling_runs,
    list_changed_settings,
    list_edited_code,
    list_smaller_settings,
    locate_run,
)

# Code that is excluded from a stage's code hash, because it only passes on or displays results. Each arm's code has a
# separate hash.
NO_PART_OF_A_STAGE = ("weedrepro.stages.run_state", "weedrepro.stages.results", "weedrepro.stages.arms.ARMS")

ReplacedSteps = Mapping[str, tuple[str, str]]  # the name and fingerprint of each function, by the argument it replaces
ArmLocator = Callable[[Iterable[str]], dict[str, tuple[str, str]]]  # the module and function of each known arm


class PendingRun(NamedTuple):
    """What a new run starts with: its initial `record`, and the run whose tables it copies."""

    record: Record
    source_directory: Path


@dataclass(frozen=True)
class Run:
    """The `settings` of a run, its directory `folder`, and the `store` that holds its results.

    Its definition and directory never change. The `with_*` methods return a copy, which shares this run's lease and
    list of requested jobs.
    """

    settings: Settings
    folder: Path
    store: Path
    base_directory: Path | None = None  # `runs/<profile>-<data>`, or None if `--out` set the directory
    changes: list[str] = field(default_factory=list)  # the settings that differ from the profile's
    steps: dict[str, Any] = field(default_factory=dict)  # the replaced steps, by argument name
    overridden_keys: set[str] = field(default_factory=set)  # the settings that the user set; see `locate_run`
    data_paths: list[Path] = field(default_factory=list)
    # Passed in because `stages.arms` imports this module. Without it, the record has no code hashes of arms.
    locate_arms: ArmLocator | None = field(default=None, repr=False)
    owner: "Run | None" = field(default=None, repr=False)  # for a temporary run, the run whose journal lists its jobs
    requested_jobs: list[Job] = field(default_factory=list, repr=False)  # since a stage was last recorded
    lease: Lease = field(default_factory=Lease, repr=False, compare=False)
    _pending: PendingRun | None = field(default=None, repr=False)
    _verified_results: set[StoredResult] = field(default_factory=set, repr=False)
    may_write: ClassVar[bool] = True

    @property
    def replications(self) -> range:
        """The replication numbers, which start at 1."""
        return range(1, self.settings.replications + 1)

    @property
    def needed_stages(self) -> list[str]:
        """The names of the stages that the run's arms require, in execution order."""
        return [name for name, stage in STAGES.items() if self.settings.synthetic_arms or not stage.needs_generator]

    @property
    def numbers(self) -> Path:
        """The directory with the finished stages' CSV files. Until a variant is written, that is its source's."""
        pending = self._get_pending()
        return pending.source_directory if pending else self.folder

    @property
    def downloads(self) -> Path:
        """The directory for downloaded data sets and weights."""
        return self.store / "downloads"

    def with_settings(self, settings: Settings) -> "Run":
        """Return a copy with `settings` and the same directory."""
        return replace(self, settings=settings)

    def with_steps(self, stage: str, steps: ReplacedSteps) -> "Run":
        """Return the variant in which `steps` are the replaced steps of `stage`, or this run if they already are.

        The variant drops the replaced steps of the stages downstream of `stage`. Nothing is written.
        """
        entries = _create_step_entries(stage, steps)
        if entries == {key: step for key, step in self.steps.items() if step["stage"] == stage}:
            return self
        unaffected = {key: step for key, step in self.steps.items() if stage not in get_stage_lineage(step["stage"])}
        return replace(self, steps=unaffected | entries).with_resolved_directory()

    def use_steps(self, stage: str, steps: ReplacedSteps) -> "Run":
        """Return `with_steps(stage, steps)`, marked as in use. A stage continues with the run that this returns."""
        variant = self.with_steps(stage, steps)
        if variant is not self:
            variant.lease_existing_results()
        return variant

    def with_resolved_directory(self) -> "Run":
        """Return a copy in the directory that its definition belongs in, with the size that it inherits there.

        Nothing is written. A run whose directory was set by `--out` is returned as it is.
        """
        if not self.base_directory:
            return self
        definition = self._build_definition()
        siblings = find_sibling_runs(self.base_directory, definition, self._read_record_of)
        location = locate_run(self.base_directory, definition, siblings, self.overridden_keys)
        settings = update_settings(self.settings, location.size)
        run = replace(self, folder=location.directory, settings=settings, _pending=None)
        if not location.is_new:
            return run
        record = create_empty_record() | run._build_definition() | {"fixed_extent": location.fixed_size_keys}
        if not location.parent:
            return replace(run, _pending=PendingRun(record, run.folder))
        record["parent"] = location.parent.name
        record["edited"] = list_edited_code(record, siblings[location.parent])[:1]
        return replace(run, _pending=run._inherit_stages(record, siblings))

    def _inherit_stages(self, record: Record, siblings: Mapping[Path, Record]) -> PendingRun:
        """Add to this new variant's `record` the stages of the one among `siblings` that it has most in common with."""
        source_directory = self.folder
        for directory, sibling in siblings.items():
            edited_stages = {part if part in STAGES else "detection" for part in list_edited_code(record, sibling)}
            shared_stages = [
                stage
                for stage in sibling["stages"]
                if self._is_stage_current(sibling, stage) and edited_stages.isdisjoint(get_stage_lineage(stage))
            ]
            # The first run is visited first and sets the split. A variant may predate a correction of the labels.
            first_stage = next(iter(record["stages"]), None)
            has_same_split = first_stage is None or sibling["stages"].get(first_stage) == record["stages"][first_stage]
            if has_same_split and len(shared_stages) > len(record["stages"]):
                source_directory = directory
                record["stages"] = {stage: sibling["stages"][stage] for stage in shared_stages}
                record["seconds"] = {stage: sibling["seconds"][stage] for stage in shared_stages}
        return PendingRun(record, source_directory)

    def _get_pending(self) -> PendingRun | None:
        """Return what this run starts with if it is new and has no record on disk yet, or else None."""
        if self._pending and not (self.folder / RECORD_FILE_NAME).exists():
            return self._pending
        return None

    def _build_definition(self) -> Record:
        """Return the part of the record that identifies this run: its settings, data, steps, code and versions."""
        entry_points: dict[str, tuple[str, str]] = {name: STAGES[name].entry_point for name in self.needed_stages}
        if self.locate_arms:
            entry_points |= self.locate_arms(self.settings.arms)
        code_hashes = {
            part: compute_fingerprint(collect_reachable_code(module, name, NO_PART_OF_A_STAGE))
            for part, (module, name) in entry_points.items()
        }
        return {
            "settings": self.settings.model_dump(mode="json"),
            "data_name": self.settings.data_name,
            "data": [format_relative_path(path, self.folder) for path in self.data_paths],
            "store": format_relative_path(self.store, self.folder),
            "changes": self.changes,
            "steps": self.steps,
            "code": code_hashes,
            "versions": versions(),
        }

    def create_job(self, function: Callable[..., None], /, **arguments: Any) -> Job:
        """Return the job `function(output_directory, **arguments)`, and list it as an input of the current stage."""
        job = create_job(self.store, function, **arguments)
        if function.__name__ in self.settings.keep:
            job = job.reuse_ignoring_code_hash()
        self.requested_jobs.append(job)
        return job

    def compute(self, jobs: Iterable[Job], title: str = "", *, light: bool = False) -> None:
        """Run those of `jobs` that have no stored result.

        With a `title`, they run in workers under a progress bar, and without one in this process. `light` marks jobs
        that load no network, which run on the local CPU whatever the `compute` settings are.
        """
        jobs = list(jobs)
        self.journal_jobs([*jobs, *self.requested_jobs])
        if title:
            options = self.settings.compute
            run_jobs(jobs, title, derive_cpu_only_options(options) if light else options)
        else:
            for job in find_missing_jobs(jobs).values():
                job.run()

    def journal_jobs(self, jobs: Iterable[Job] = ()) -> None:
        """Protect `jobs`, their inputs and this run's results from `store --keep-only`. Writes to the store only."""
        if self.owner:
            self.owner.journal_jobs(jobs)
            return
        job_names = set()
        pending_jobs = list(jobs)
        while pending_jobs:
            job = pending_jobs.pop()
            if job.name not in job_names:
                job_names.add(job.name)
                pending_jobs += job.list_dependencies()
        self._update_journal(added=job_names)

    def lease_existing_results(self) -> None:
        """Mark this run as in use, without creating a store that does not exist yet."""
        if (self.store / "drafts").is_dir():
            self.journal_jobs()

    def _update_journal(self, added: Iterable[str] = (), removed: Iterable[str] = ()) -> None:
        """Add and remove job names in this run's journal, and lease the run, its parent and its source."""
        if not self.may_write or self.owner:
            return
        parent = self.read_record()["parent"]
        # A variant reuses results of these runs that it has not requested yet.
        source_directories = {self.numbers, self.folder.with_name(parent) if parent else self.folder} - {self.folder}
        try:
            update_journal(self.store, self.folder, self.lease, added, removed)
            for directory in source_directories:
                with suppress(UserError):  # its record may be corrupt
                    update_journal(self.store, directory, self.lease)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):  # the results in a read-only store are still usable
                raise

    def announce_download(self, name: str, size_bytes: int) -> None:
        """Print that the download of `name` starts. `size_bytes` is 0 if the size is unknown."""
        size_text = f" ({size_bytes / 1e9:.2f} GB)" if size_bytes else ""
        print(f"Downloading {name}{size_text}", file=get_message_stream())

    def cache_file_digests(self) -> AbstractContextManager[None]:
        """Return a context in which file digests are read from and saved to the store's digest cache."""
        return persist_digest_cache(self.store / "digests.json", writable=self.may_write)

    def check_output_path(self, path: Path, option: str) -> None:
        """Raise `UserError` if `path`, which was set by the flag `option`, is inside the run's data.

        This checks the recorded data paths, and also the paths in the settings, relative to the working directory.
        """
        configured_paths = [Path(name) for name in (*self.settings.data, self.settings.fresh_paste.backgrounds)]
        directories = [directory for directory in configured_paths if directory.name not in ("", "..", "simulated")]
        check_outside_data(path, [*self.data_paths, *directories], option)

    def read_record(self) -> Record:
        """Return the run's record. A variant that is not written yet has the stages that it will inherit."""
        pending = self._get_pending()
        return pending.record if pending else self._read_record_of(self.folder)

    def _read_record_of(self, run_directory: Path) -> Record:
        """Return the record in `run_directory`, without unknown arms."""
        record = read_record(run_directory)
        if self.locate_arms:
            drop_unknown_arms(record, self.locate_arms)
        return record

    def _has_same_data(self, record: Record) -> bool:
        """Return whether `record` has this run's data paths and data set name."""
        if [(self.folder / path).resolve() for path in record["data"]] != self.data_paths:
            return False
        return validate_settings(record["settings"], RECORD_FILE_NAME).data_name == self.settings.data_name

    def _is_stage_current(self, record: Record, stage: str) -> bool:
        """Return whether `record` has results of `stage` from the settings, steps and data that this run would use."""
        if stage not in record["stages"] or record["stages"][stage].get("outdated"):
            return False
        lineage = get_stage_lineage(stage)
        keys = {key for name in lineage for key in STAGES[name].settings}
        stored_settings = validate_settings(record["settings"], f"the run {self.folder}")
        current_steps = [step for step in self.steps.values() if step["stage"] in lineage]
        stored_steps = [step for step in record["steps"].values() if step["stage"] in lineage]
        return (
            stored_settings.dump_result_settings(include=keys) == self.settings.dump_result_settings(include=keys)
            and current_steps == stored_steps
            and self._has_same_data(record)
        )

    def _is_same_run(self, record: Record, definition: Record) -> bool:
        """Return whether this run, with `definition`, equals or extends the one in `record`."""
        if self.steps != record["steps"] or not self._has_same_data(record):
            return False
        if list_smaller_settings(definition, record):
            return False
        stored_settings = validate_settings(record["settings"], RECORD_FILE_NAME).model_dump(mode="json")
        return not list_changed_settings(definition["settings"], stored_settings)

    def has_stage(self, stage: str) -> bool:
        """Return whether the run has current results of `stage`."""
        return self._is_stage_current(self.read_record(), stage)

    def get_results(self, stage: str) -> dict[Key, StoredResult]:
        """Return the results that `stage` recorded. Raise `UserError` if they are missing, outdated or corrupt."""
        if not self.has_stage(stage):
            required_stages = [name for name in get_stage_lineage(stage) if name in (stage, *self.needed_stages)]
            first_missing = next(name for name in required_stages if not self.has_stage(name))
            message = (
                f"{self.folder.name} has no {stage} results yet. "
                f"Run the notebooks from {STAGES[first_missing].notebook} on, or python run_all.py."
            )
            if is_in_kernel():
                message += " A notebook inherits the `overrides` of earlier ones, so make a change in that first one."
            raise UserError(message)
        names = get_result_names(self.read_record()["stages"][stage])
        results = {key: StoredResult(name, self.store) for key, name in names.items()}
        if not all(result.is_intact() for result in set(results.values()) - self._verified_results):
            raise UserError(
                f"The {stage} results of {self.folder.name} are missing from the store {self.store}, or corrupt. "
                f"Pass the store that the run used, or run {STAGES[stage].notebook} again."
            )
        self._verified_results.update(results.values())
        return results

    def create_run_directory(self) -> None:
        """Write a new run's record, and copy the tables of the stages that it inherits. An existing run is skipped."""
        pending = self._get_pending()
        if not pending:
            return
        self._update_journal()
        self.folder.mkdir(parents=True, exist_ok=True)
        for stage in pending.record["stages"]:
            for file_name in STAGES[stage].files:
                if (pending.source_directory / file_name).exists():
                    shutil.copyfile(pending.source_directory / file_name, self.folder / file_name)
        write_record(self.folder, pending.record)

    def record_stage(self, stage: str, results: Mapping[Key, StoredResult]) -> None:
        """Record `results` as those of `stage`, and invalidate the stages that this makes stale."""
        self._update_journal()
        self.create_run_directory()
        record = self.read_record()
        definition = self._build_definition()
        is_different_run = bool(record["stages"]) and not self._is_same_run(record, definition)
        if is_different_run and self.base_directory:
            raise UserError(f"{self.folder.name} has changed since it was opened. Run this notebook from its top.")
        update_stage_entry(
            self.folder,
            record,
            stage,
            create_stage_entry(results, [job.name for job in self.requested_jobs]),
            outputs={name: STAGES[name].outputs for name in STAGES},
            downstream_stages=[name for name in STAGES if stage in get_stage_lineage(name)],
            is_current=partial(self._is_stage_current, record),
            is_different_run=is_different_run,
        )
        record["seconds"][stage] = round(sum(result.read_manifest()["seconds"] for result in set(results.values())), 1)
        definition["code"] = record.get("code", {}) | definition["code"]
        write_record(self.folder, record | definition | {"hardware": hardware(self.settings.compute.device != "cpu")})
        entry = record["stages"][stage]
        self._update_journal(removed=[*get_result_names(entry).values(), *entry["inputs"]])
        self.requested_jobs.clear()

    def describe_run(self) -> str:
        """Return a message with the run's name, its changes and its parent."""
        record = self.read_record()
        changes = ", ".join(list_run_changes(record | {"changes": self.changes, "steps": self.steps}))
        lines = [f"This is the run {self.folder.name}" + (f", with {changes}." if changes else ".")]
        if record["parent"]:
            lines.append(f"It is a variant of {record['parent']}, which stays as it is.")
        return "\n".join(lines)


def _create_step_entries(stage: str, steps: ReplacedSteps) -> dict[str, Any]:
    """Return the replaced `steps` of `stage` in the format of a record's `steps`."""
    return {
        key: {"stage": stage, "name": name, "fingerprint": fingerprint} for key, (name, fingerprint) in steps.items()
    }


class RunHandle:
    """A reference to the current `Run`, to which it delegates every attribute that it does not define.

    Replacing a step moves the handle to the variant, so `run.folder` is the variant's after
    `insert_all(run, blend=function)`. In a kernel, the replacement is also saved to `notebook_state`.
    """

    __slots__ = ("notebook_state", "run")

    def __init__(self, run: Run, notebook_state: NotebookState | None = None) -> None:
        self.run = run
        self.notebook_state = notebook_state

    def __getattr__(self, name: str) -> Any:
        if name == "run":  # unset while the handle is being copied or unpickled
            raise AttributeError(name)
        return getattr(self.run, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.run)})

    def __repr__(self) -> str:
        return f"RunHandle({self.run!r})"

    def use_steps(self, stage: str, steps: ReplacedSteps) -> Run:
        """Move to the run in which `steps` are the replaced steps of `stage`, and return that run."""
        previous_run = self.run
        self.run = previous_run.use_steps(stage, steps)
        if self.notebook_state:
            saved_steps = self.notebook_state.get_steps()
            active_steps = {key: step for key, step in saved_steps.items() if self.run.steps.get(key) == step}
            active_steps |= _create_step_entries(stage, steps)
            if active_steps != saved_steps:
                self.notebook_state.save_steps(active_steps)
            if self.run is not previous_run or saved_steps.keys() - active_steps.keys():
                print(self.describe_run())
        return self.run

    def describe_run(self) -> str:
        """Return the run's description and, in an interactive notebook, how to return to the original run."""
        lines = [self.run.describe_run()]
        if self.notebook_state and is_in_jupyter():
            if not self.run.base_directory:
                lines.append("Its directory is set by `out`, so a change replaces its results.")
            notebook_numbers = " and ".join(name[:2] for name in self.notebook_state.list_changed_notebooks())
            if notebook_numbers:
                lines.append(
                    f"To go back, undo your change in notebook {notebook_numbers}, and run that notebook again."
                )
            if self.run.read_record()["edited"]:
                lines.append("To go back, undo your edit of the package, and restart the kernel.")
        return "\n".join(lines)
