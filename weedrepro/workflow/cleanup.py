"""Report the store's disk usage, and garbage-collect its results.

A stage is recorded only when it ends, so `run.json` alone does not say what must be kept. Each run therefore also has
a journal, with the jobs that it has requested but not recorded yet and the leases of the processes that use it.
Journals are in the store: a variant has no directory until its first stage ends, and some commands may only read a run.
"""

import hashlib
import json
import os
import shutil
import uuid
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from weedrepro.errors import UserError
from weedrepro.workflow.migrations import FINAL_STAGE, FIRST_STAGE
from weedrepro.workflow.record import (
    RECORD_FILE_NAME,
    Record,
    format_relative_path,
    get_result_names,
    read_record,
    write_json,
)
from weedrepro.workflow.store import CODE_KEY, MANIFEST_FILE_NAME, StoredResult, list_results

LEASE_VARIABLE = "WEEDREPRO_LEASE"  # the command's lease, which also covers the runs that its kernels open


@dataclass
class Journal:
    """The unrecorded jobs and the live leases of the run in `run_directory`."""

    run_directory: Path
    job_names: set[str] = field(default_factory=set)
    lease_ids: set[str] = field(default_factory=set)
    is_complete: bool = False  # False if the run began without it: in version 0.4.0 or earlier, or at another path


class Lease:
    """A file lock that lasts until this object is garbage-collected or its process ends, even by a kill."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex[:16]
        self._is_acquired = False

    def acquire(self, store: Path) -> None:
        """Lock this lease's file in `store`, unless it is locked already."""
        if not self._is_acquired:
            lock = FileLock(_get_lease_path(store, self.id), thread_local=False)
            lock.acquire()
            weakref.finalize(self, lock.release)
            self._is_acquired = True


def _get_journal_directory(store: Path) -> Path:
    return store / "drafts" / "journals"


def _get_lease_path(store: Path, lease_id: str) -> Path:
    return _get_journal_directory(store) / f"{lease_id}.lease"


def _get_journal_path(store: Path, run_directory: Path) -> Path:
    digest = hashlib.sha256(format_relative_path(run_directory, store).encode()).hexdigest()
    return _get_journal_directory(store) / f"{digest[:16]}.json"


def _create_journal_lock(store: Path) -> FileLock:
    """Return the lock of `store` that garbage collection holds throughout, and that every journal update takes."""
    (store / "drafts").mkdir(parents=True, exist_ok=True)
    return FileLock(store / "drafts" / "journals.mutex")  # an empty file, so it can be created on a full disk


def _is_locked(lock: FileLock) -> bool:
    """Return whether another owner holds `lock`."""
    try:
        with lock.acquire(timeout=0):
            return False
    except Timeout:
        return True


def _is_lease_live(store: Path, lease_id: str) -> bool:
    """Return whether a process holds the lease `lease_id`. Delete the lease's file if it has expired."""
    path = _get_lease_path(store, lease_id)
    if not path.exists():
        return False
    if _is_locked(FileLock(path)):
        return True
    with suppress(OSError):
        path.unlink()
    return False


def _read_journal(store: Path, path: Path) -> Journal | None:
    """Return the journal at `path` without its expired leases, or None if the file is missing or corrupt."""
    try:
        content = json.loads(path.read_bytes())
        lease_ids = {lease_id for lease_id in content["leases"] if _is_lease_live(store, lease_id)}
        return Journal((store / content["run"]).resolve(), set(content["jobs"]), lease_ids, content["is_complete"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _read_journals(store: Path) -> dict[Path, Journal]:
    """Return the journals in `store` by run directory. The caller holds the journal lock."""
    journals = (_read_journal(store, path) for path in _get_journal_directory(store).glob("[!.]*.json"))
    return {journal.run_directory: journal for journal in journals if journal}


def update_journal(
    store: Path, run_directory: Path, lease: Lease, added: Iterable[str] = (), removed: Iterable[str] = ()
) -> None:
    """Add and remove job names in the journal of `run_directory`, and mark the run as in use while `lease` lasts."""
    store = store.resolve()
    run_directory = run_directory.resolve()
    path = _get_journal_path(store, run_directory)
    with _create_journal_lock(store):
        path.parent.mkdir(exist_ok=True)
        lease.acquire(store)
        journal = _read_journal(store, path)
        if journal is None:
            journal = Journal(run_directory, is_complete="settings" not in read_record(run_directory))
        content = {
            "run": format_relative_path(run_directory, store),
            "is_complete": journal.is_complete,
            "jobs": sorted(journal.job_names.union(added).difference(removed)),
            "leases": sorted(journal.lease_ids | {lease.id, os.environ.get(LEASE_VARIABLE, lease.id)}),
        }
        write_json(path, content)


def _count_megabytes(manifests: Iterable[Record]) -> float:
    """Return the total size of the files that `manifests` list."""
    return sum(size for manifest in manifests for (size, _), _ in manifest.get("files", {}).values()) / 1e6


def format_store_usage(store: Path) -> str:
    """Return a text table of the result count, size and compute time per job function in `store`, largest first."""
    manifests_by_function = defaultdict(list)
    for result in list_results(store):
        manifests_by_function[result.name.rpartition("-")[0]].append(result.read_manifest())
    rows = sorted(manifests_by_function.items(), key=lambda row: -_count_megabytes(row[1]))
    if rows:
        rows.append(("total", [manifest for _, manifests in rows for manifest in manifests]))

    lines = [f"{'job':24}{'results':>8}{'MB':>10}{'compute minutes':>18}"]
    for label, manifests in rows:
        minutes = sum(manifest.get("seconds", 0) for manifest in manifests) / 60
        lines.append(f"{label:24}{len(manifests):8}{_count_megabytes(manifests):10.1f}{minutes:18.1f}")
    return "\n".join(lines)


def _get_recorded_names(store: Path, entries: Iterable[Record]) -> set[str]:
    """Return the names of the results in `store` that the stage `entries` produced or used."""
    names = set[str]()
    for entry in entries:
        names.update(get_result_names(entry).values())
        for name in entry["inputs"]:
            names.update([path.name for path in store.glob(name)] if "*" in name else [name])
    return names


def _read_other_records(store: Path, named_runs: Collection[Path], journaled: Collection[Path]) -> dict[Path, Record]:
    """Read the records of the runs besides `named_runs`: `journaled` ones, all siblings, and `runs/` beside `store`."""
    parents = {store.parent / "runs", *(directory.parent for directory in (*named_runs, *journaled))}
    siblings = {path.parent.resolve() for parent in parents for path in parent.glob(f"*/{RECORD_FILE_NAME}")}
    records = {}
    for directory in sorted(siblings.union(journaled).difference(named_runs)):
        with suppress(UserError, OSError):
            records[directory] = read_record(directory)
    return records


def _infer_unrecorded_names(
    store: Path, run_directory: Path, records: Mapping[Path, Record], stored_names: set[str]
) -> set[str]:
    """Return the `stored_names` that the run in `run_directory`, which has no complete journal, may have produced."""
    record = records[run_directory]
    if "settings" not in record:
        return set()
    entries = {stage: entry for stage, entry in record["stages"].items() if not entry.get("outdated")}
    all_entries = [entry for other in records.values() for entry in other["stages"].values()]
    unclaimed_names = stored_names - _get_recorded_names(store, all_entries)
    is_finished = FINAL_STAGE in entries and entries == record["stages"]
    if not is_finished:
        # Another run on the same splits may since have recorded results that this one produced.
        split_names = get_result_names(entries.get(FIRST_STAGE, {}))
        shared_entries = [
            entry
            for other in records.values()
            if split_names and get_result_names(other["stages"].get(FIRST_STAGE, {})) == split_names
            for stage, entry in other["stages"].items()
            if stage not in entries
        ]
        return unclaimed_names | _get_recorded_names(store, shared_entries)

    # A notebook may have been extending the finished run, which its record does not show.
    def get_code_hash(name: str) -> str | None:
        return StoredResult(name, store).read_manifest().get("made_from", {}).get(CODE_KEY)

    code_hashes = set(map(get_code_hash, _get_recorded_names(store, entries.values()))) - {None}
    finish_time = (run_directory / RECORD_FILE_NAME).stat().st_mtime

    def may_extend_run(name: str) -> bool:
        manifest_path = store / name / MANIFEST_FILE_NAME
        if manifest_path.exists():
            return manifest_path.stat().st_mtime >= finish_time and get_code_hash(name) in code_hashes
        staging_directory = store / "drafts" / name
        return staging_directory.exists() and staging_directory.stat().st_mtime >= finish_time

    return set(filter(may_extend_run, unclaimed_names))


def _is_run_in_use(store: Path, journal: Journal, started_names: set[str]) -> bool:
    """Return whether the run with `journal` has a live lease, or one of its jobs among `started_names` is executing.

    The jobs are checked because Slurm jobs outlive their command, and with it its lease.
    """
    locks = (StoredResult(name, store).create_lock() for name in journal.job_names & started_names)
    return bool(journal.lease_ids) or any(map(_is_locked, locks))


def _delete_result(result: StoredResult) -> bool:
    """Delete `result` and its staging directory, unless its job is executing. Return whether anything was deleted."""
    try:
        with result.create_lock().acquire(timeout=0):
            paths = [path for path in (result.store / "drafts" / result.name, result.location) if path.exists()]
            for path in paths:
                shutil.rmtree(path, ignore_errors=True)
            return bool(paths)
    except Timeout:
        return False


def collect_garbage(store: Path, run_directories: Sequence[Path]) -> list[str]:
    """Delete the finished and unfinished results in `store` that neither `run_directories` nor a run in use needs.

    Return a message for each other run that is in use or has lost results.
    """
    store = store.resolve()
    named_runs = {directory.resolve(): directory for directory in run_directories}
    with _create_journal_lock(store):
        journals = _read_journals(store)
        records = {directory: read_record(directory) for directory in named_runs}
        records |= _read_other_records(store, named_runs, journals)
        journals |= {directory: Journal(directory) for directory in records.keys() - journals.keys()}
        started_names = {path.stem for path in store.glob("drafts/*.lock")}
        stored_names = started_names | {result.name for result in list_results(store)}
        names_by_run = {}
        for directory, journal in journals.items():
            entries = records.get(directory, {}).get("stages", {}).values()
            names_by_run[directory] = journal.job_names | _get_recorded_names(store, entries)

        for directory, argument in named_runs.items():
            record = records[directory]
            is_store_recorded = "store" in record and (directory / record["store"]).resolve() == store
            if not (names_by_run[directory] & stored_names or is_store_recorded):
                raise UserError(f"{argument} is not a run with results in {store}, so nothing was deleted.")

        runs_in_use = {directory for directory in journals if _is_run_in_use(store, journals[directory], started_names)}
        kept_names = set[str]()
        for directory in runs_in_use.union(named_runs):
            kept_names |= names_by_run[directory]
            if not journals[directory].is_complete and directory in records:
                kept_names |= _infer_unrecorded_names(store, directory, records, stored_names)
        deleted_names = {name for name in stored_names - kept_names if _delete_result(StoredResult(name, store))}

        messages = []
        for directory in sorted(journals.keys() - named_runs.keys()):
            if directory in runs_in_use:
                messages.append(f"{directory} keeps its results: a running command or kernel is using it.")
                continue
            lost_count = len(names_by_run[directory] & deleted_names)
            if lost_count:
                messages.append(f"{directory} lost {lost_count} stored result(s). Running it again recomputes them.")
            if not directory.exists():
                _get_journal_path(store, directory).unlink(missing_ok=True)
        return messages
