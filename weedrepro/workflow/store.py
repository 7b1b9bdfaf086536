"""The artifact store, and the jobs that fill it.

A job is a function call. Its result is a directory that is named after the fingerprint of the call, is published
atomically, and is never overwritten.
"""

import json
import linecache
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from weedrepro.errors import UserError
from weedrepro.utils.io import compute_sha256
from weedrepro.utils.progress import time_loops
from weedrepro.workflow.fingerprint import check_code_unchanged, compute_fingerprint, is_user_module

MANIFEST_FORMAT = 1
MANIFEST_FILE_NAME = "result.json"
CHECKPOINT_SUFFIX = ".checkpoint"  # files of an unfinished result that the next attempt may resume from
CODE_KEY = "its code"  # the entry of a manifest's `made_from` that holds the fingerprint of the job's function


@dataclass(frozen=True)
class External:
    """A job input from outside the store, such as a model. Only its `identity` is fingerprinted, not its `location`."""

    identity: str
    location: Path = field(compare=False)

    @classmethod
    def from_path(cls, path: Path) -> "External":
        """Identify the file or directory `path` by the SHA-256 of its files. Hidden files inside it are ignored."""
        files = sorted(file for file in (path, *path.rglob("[!.]*")) if file.is_file())
        return cls(" ".join(map(compute_sha256, files)), path.resolve())


@dataclass(frozen=True)
class StoredResult:
    """A result directory in `store`. Its identity is its `name` alone, so a store can be moved."""

    name: str
    store: Path = field(compare=False)

    @property
    def location(self) -> Path:
        return self.store / self.name

    def read_manifest(self) -> dict[str, Any]:
        """Return the manifest, or an empty dict if it is missing or corrupt.

        Its keys are `format`, `seconds`, `loop_seconds`, `resumed`, `made_from` and `files`.
        """
        try:
            manifest = json.loads((self.location / MANIFEST_FILE_NAME).read_bytes())
            is_newer = manifest["format"] > MANIFEST_FORMAT
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
        if is_newer:
            raise UserError(f"{self.location} was written by a newer weedrepro. Update, or use another --store.")
        return manifest

    def is_intact(self) -> bool:
        """Return whether every file matches the manifest. A file is hashed only if its size or mtime has changed."""
        try:
            return all(
                _get_size_and_mtime(self.location / name) == size_and_mtime
                or compute_sha256(self.location / name) == digest
                for name, (size_and_mtime, digest) in self.read_manifest()["files"].items()
            )
        except (FileNotFoundError, KeyError):
            return False

    def create_lock(self) -> FileLock:
        """Return the file lock that is held while this result is computed or deleted."""
        (self.store / "drafts").mkdir(parents=True, exist_ok=True)
        return FileLock(self.store / "drafts" / f"{self.name}.lock")

    def publish(self, write_files: Callable[[Path], None], made_from: Mapping[str, str]) -> None:
        """Call `write_files` on a temporary directory, then move that into the store, unless the result exists.

        A concurrent call for the same result waits for this one. `made_from` is saved in the manifest.
        """
        staging_directory = self.store / "drafts" / self.name
        # A store on a cloud drive should receive finished files only, since deleted files still use its quota.
        work_directory = Path(os.environ.get("WEEDREPRO_SCRATCH") or staging_directory.parent, self.name)
        with self.create_lock():
            if self.is_intact():
                return
            shutil.rmtree(self.location, ignore_errors=True)
            _prepare_work_directory(work_directory)
            is_resumed = any(work_directory.iterdir())
            manifest: dict[str, Any] = {"format": MANIFEST_FORMAT, "resumed": is_resumed, "made_from": made_from}

            start_time = time.perf_counter()
            with time_loops() as loop_timer:
                write_files(work_directory)
            manifest["loop_seconds"] = round(loop_timer.estimate_seconds(), 3)
            manifest["seconds"] = round(time.perf_counter() - start_time, 2)

            for checkpoint in work_directory.glob(f"*{CHECKPOINT_SUFFIX}"):
                checkpoint.unlink()
            if work_directory != staging_directory:
                shutil.rmtree(staging_directory, ignore_errors=True)
                shutil.move(work_directory, staging_directory)
            manifest["files"] = {
                path.relative_to(staging_directory).as_posix(): [_get_size_and_mtime(path), compute_sha256(path)]
                for path in staging_directory.rglob("*")
                if path.is_file()
            }
            (staging_directory / MANIFEST_FILE_NAME).write_text(json.dumps(manifest), encoding="utf-8")
            staging_directory.rename(self.location)


def _prepare_work_directory(directory: Path) -> None:
    """Create `directory`, and delete all that an earlier attempt left in it except for checkpoints."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if path.suffix == CHECKPOINT_SUFFIX:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _get_size_and_mtime(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def list_results(store: Path, function_name: str = "*") -> list[StoredResult]:
    """Return the results in `store` of the jobs that match the glob pattern `function_name`, oldest first."""
    manifest_paths = store.glob(f"{function_name}-{'[0-9a-f]' * 16}/{MANIFEST_FILE_NAME}")
    sorted_paths = sorted(manifest_paths, key=lambda path: path.stat().st_mtime)
    return [StoredResult(path.parent.name, store) for path in sorted_paths]


@contextmanager
def locate_user_errors() -> Iterator[None]:
    """Convert an exception that passed through user-defined code to a `UserError` that names the user's line.

    This hides the package's frames between the user's cell and the user's function.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        user_frames = [
            (frame, line_number)
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if is_user_module(frame.f_globals.get("__name__", ""))
        ]
        if not user_frames:
            raise
        frame, line_number = user_frames[-1]
        code = frame.f_code
        source_line = linecache.getline(code.co_filename, line_number).strip()  # empty for a cell, in a worker
        message = f"Your function {code.co_qualname} raised {type(error).__name__} in line {line_number}: {error}"
        raise UserError(f"{message}\n    {source_line}".rstrip()) from error


@dataclass(frozen=True)
class Job(StoredResult):
    """A result together with the call that computes it. As an argument of another job, it is passed as its path."""

    function: Callable[..., None] = field(compare=False, repr=False)
    arguments: dict[str, Any] = field(compare=False, repr=False)
    made_from: dict[str, str] = field(compare=False, repr=False)  # the fingerprint of each argument, and of the code

    def list_dependencies(self) -> list["Job"]:
        """Return this job's dependencies, the jobs among its arguments."""
        return [value for value in self.arguments.values() if isinstance(value, Job)]

    def run(self) -> None:
        """Compute and publish the result in this process, unless it exists."""
        arguments = {
            name: value.location if isinstance(value, StoredResult | External) else value
            for name, value in self.arguments.items()
        }
        with locate_user_errors():
            self.publish(lambda output_directory: self.function(output_directory, **arguments), self.made_from)

    def list_changed_inputs(self, other: StoredResult) -> list[str]:
        """Return the keys of `made_from` whose fingerprints differ from those in the manifest of `other`."""
        stored = other.read_manifest().get("made_from", {})
        return [name for name, fingerprint in self.made_from.items() if stored.get(name) != fingerprint]

    def reuse_ignoring_code_hash(self) -> "Job":
        """Return this job or, if it has no result, a copy that points at the newest result of the same arguments."""
        if self.is_intact():
            return self
        for result in reversed(list_results(self.store, self.function.__name__)):
            if self.list_changed_inputs(result) == [CODE_KEY] and result.is_intact():
                return replace(self, name=result.name)
        return self


def create_job(store: Path, function: Callable[..., None], /, **arguments: Any) -> Job:
    """Return the job that calls `function(output_directory, **arguments)` and keeps the result in `store`."""
    inputs = {CODE_KEY: function, **arguments}
    made_from = {name: compute_fingerprint(inputs[name]) for name in sorted(inputs)}
    check_code_unchanged()
    return Job(f"{function.__name__}-{compute_fingerprint(made_from)}", store, function, arguments, made_from)


def find_missing_jobs(jobs: Iterable[Job]) -> dict[str, Job]:
    """Return, by name, those of `jobs` and of their dependencies that must run. Each comes after its dependencies."""
    missing_jobs: dict[str, Job] = {}
    for job in jobs:
        if job.name not in missing_jobs and not job.is_intact():
            missing_jobs |= find_missing_jobs(job.list_dependencies())
            missing_jobs[job.name] = job
    return missing_jobs
