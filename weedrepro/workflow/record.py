"""Read and update a run's record, `run.json`: what defines the run, and which stored results each stage produced."""

import json
import os
import platform
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from filelock import FileLock, Timeout

from weedrepro.errors import UserError
from weedrepro.nvidia import query_gpus
from weedrepro.utils.io import concat_tables, read_csv, write_atomically
from weedrepro.workflow.fingerprint import get_library_version
from weedrepro.workflow.machine import count_cores, get_memory_gb
from weedrepro.workflow.migrations import migrate_record
from weedrepro.workflow.store import StoredResult

RECORD_FORMAT = 3
RECORD_FILE_NAME = "run.json"
LIBRARIES = ("weedrepro", "torch", "diffusers", "transformers", "timm", "ultralytics", "torchmetrics", "numpy", "scipy")
Record = dict[str, Any]


class Key(NamedTuple):
    """Identifies one of a stage's results. A field that does not apply keeps its default."""

    kind: str
    replication: int = 0
    arm: str = ""
    part: float = 0  # a shard index, or a fraction of the training images


class StageOutputs(NamedTuple):
    """Glob patterns for the files that a stage writes into a run directory."""

    notebook: str
    figures: Collection[str]
    tables: Collection[str]


def versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that most affect results."""
    library_versions = {name: str(get_library_version(name)).partition("==")[2] for name in LIBRARIES}
    return {"python": platform.python_version()} | library_versions


def hardware(uses_gpu: bool = False) -> dict[str, Any]:
    """Return this machine's operating system, core count and memory, and its GPU names if `uses_gpu`."""
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": count_cores(),
        "memory_gb": round(get_memory_gb()),
        "gpus": [gpu.name for gpu in query_gpus()] if uses_gpu else [],
    }


def create_empty_record() -> Record:
    """Return the record of a directory that holds no run."""
    return {
        "format": RECORD_FORMAT,
        "parent": "",
        "changes": [],
        "steps": {},
        "edited": [],
        "seconds": {},
        "stages": {},
    }


def read_record(run_directory: Path) -> Record:
    """Return the record of `run_directory` in the current format, or an empty record if there is none."""
    path = run_directory / RECORD_FILE_NAME
    if not path.exists():
        return create_empty_record()
    try:
        record = json.loads(path.read_bytes())
        migrate_record(record)
        is_newer = record["format"] > RECORD_FORMAT
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is corrupt ({error}). Run again with another --out: the results are still in the store."
        ) from error
    if is_newer:
        raise UserError(f"{path} was written by a newer weedrepro. Update this installation.")
    return record


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as indented UTF-8 JSON."""
    with write_atomically(path) as file:
        file.write(f"{json.dumps(content, indent=1, ensure_ascii=False)}\n".encode())


def write_record(run_directory: Path, record: Record) -> None:
    """Write `record` into `run_directory`, which is created if necessary."""
    write_json(run_directory / RECORD_FILE_NAME, record)


def format_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to `start`, so that the two can be moved together. It stays absolute across drives."""
    return Path(os.path.relpath(path, start) if path.anchor == start.anchor else path).as_posix()


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Hold the lock of `run_directory` within the context. Raise `UserError` if another command holds it."""
    run_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run_directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"{run_directory} is in use by another command. Wait for it to end, or choose another --out."
        ) from None
    with lock:
        yield


def list_run_changes(record: Record) -> list[str]:
    """Return the overridden settings, edited code and replaced steps that distinguish `record` from its profile."""
    edits = [f"edited code in {part}" for part in record["edited"]]
    step_names = [step["name"] for step in record["steps"].values()]
    return [*record["changes"], *edits, *step_names]


def concat_result_tables(
    results: Mapping[Key, StoredResult], kind: str, file_name: str, *key_fields: str
) -> pd.DataFrame:
    """Concatenate the CSV file `file_name` of all `results` of `kind`, with their `key_fields` as leading columns."""
    tables = {
        tuple(getattr(key, name) for name in key_fields): read_csv(result.location / file_name)
        for key, result in results.items()
        if key.kind == kind
    }
    return concat_tables(tables, *key_fields)


def create_stage_entry(results: Mapping[Key, StoredResult], input_names: Iterable[str]) -> Record:
    """Return a stage's entry for `results`. `input_names` are other results that it used, such as unpacked images."""
    rows = []
    resumed = []
    for key, result in results.items():
        key_fields = {name: value for name, value in key._asdict().items() if value}
        rows.append(key_fields | {"result": result.name})
        if result.read_manifest()["resumed"]:
            resumed.append(" ".join(map(str, key_fields.values())))
    inputs = set(input_names) - {result.name for result in results.values()}
    return {"results": rows, "inputs": sorted(inputs), "resumed": resumed}


def get_result_names(entry: Record) -> dict[Key, str]:
    """Return the name in the store of each result in a stage's `entry`."""
    names = {}
    for row in entry.get("results", []):
        key_fields = {name: value for name, value in row.items() if name != "result"}
        names[Key(**key_fields)] = row["result"]
    return names


def _delete_files(directory: Path, *patterns: str) -> None:
    """Delete the files in `directory` that match any of the glob `patterns`."""
    for pattern in patterns:
        for path in directory.glob(pattern):
            path.unlink()


def update_stage_entry(
    run_directory: Path,
    record: Record,
    stage: str,
    entry: Record,
    *,
    outputs: Mapping[str, StageOutputs],
    downstream_stages: Collection[str],
    is_current: Callable[[str], bool],
    is_different_run: bool,
) -> None:
    """Put `entry` into `record` as the entry of `stage`, and invalidate the stages that this makes stale.

    If `entry` only adds results, stale stages are marked as outdated and keep their tables and figures. If it replaces
    results, stale stages are removed from `record`, and their files from `run_directory`.

    Args:
        outputs: The files of every stage.
        downstream_stages: `stage` and the stages that depend on it.
        is_current: Returns whether a recorded stage matches the run's current definition.
        is_different_run: Whether `run_directory` holds a run with other settings, steps or data.
    """
    entries = record["stages"]
    old_names = get_result_names(entries.get(stage, {}))
    new_names = get_result_names(entry)
    is_recomputed = is_current(stage) and any(new_names.get(key, name) != name for key, name in old_names.items())
    is_replacement = is_different_run or is_recomputed
    stale_stages = [
        name for name in entries if not is_current(name) or (new_names != old_names and name in downstream_stages)
    ]
    if is_different_run:  # every figure and executed notebook names its run
        for stage_outputs in outputs.values():
            _delete_files(run_directory, stage_outputs.notebook, *stage_outputs.figures)
    if is_replacement:  # new scores start a new experiment, with no interim analyses
        record.pop("looks", None)
    for name in stale_stages:
        _delete_files(run_directory, outputs[name].notebook)
        if is_replacement:
            _delete_files(run_directory, *outputs[name].figures, *outputs[name].tables)
            del entries[name]
            del record["seconds"][name]
        else:
            entries[name]["outdated"] = True
    if stage in stale_stages or stage not in entries:
        entries[stage] = entry
