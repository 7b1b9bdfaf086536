"""Decide which run a notebook's parameters refer to, and which directory that run belongs in.

The first run of a profile and a data set gets `runs/<profile>-<data>`. A run with other settings, steps or code is a
variant, in a directory that is named after the differences. A run that only adds replications, arms or data fractions
extends the existing directory.
"""

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from weedrepro.errors import UserError
from weedrepro.settings import Settings
from weedrepro.workflow.notebooks import NOTEBOOK_STATE_VARIABLE, is_in_kernel
from weedrepro.workflow.record import Record, write_json

SIZE_SETTINGS = ("replications", "arms", "data_shares")
# These change no score. The data are identified by their resolved paths instead of the `data` setting.
IGNORED_SETTINGS = ("profile", "data", "table", "rehearse", "crops", "gain_that_matters", "compute")
MAX_SUFFIX_LENGTH = 60  # of a variant's name; Windows limits a path to 260 characters


@dataclass(frozen=True)
class Request:
    """A notebook's parameters, and the steps that were replaced in it."""

    profile: str | None = None
    data: list[str] | None = None
    out: str | None = None
    store: str | None = None
    overrides: list[str] = field(default_factory=list)
    steps: dict[str, Any] = field(default_factory=dict)

    def merge_later(self, later: "Request") -> "Request":
        """Add the changes of `later` to this request, or return `later` if it names another run or store."""
        for name in ("profile", "data", "out", "store"):
            if getattr(later, name) not in (None, getattr(self, name)):
                return later
        earlier_overrides = [override for override in self.overrides if override not in later.overrides]
        return replace(self, overrides=[*earlier_overrides, *later.overrides], steps=self.steps | later.steps)


@dataclass(frozen=True)
class NotebookState:
    """The JSON file with each notebook's last request. Through it, later notebooks inherit an earlier one's changes."""

    path: Path
    notebook: str  # the name of the running notebook; names sort in the order of execution

    @classmethod
    def for_current_kernel(cls, runs_directory: Path, notebook: str) -> "NotebookState | None":
        """Return the state of `notebook`, or None in a script, which passes all of its parameters in each call."""
        if not is_in_kernel():
            return None
        path = Path(os.environ.get(NOTEBOOK_STATE_VARIABLE) or runs_directory / ".trail.json")
        return cls(path.resolve(), notebook)

    def _read_requests(self) -> dict[str, Request]:
        """Return the requests by notebook, in order. A missing or corrupt file counts as empty."""
        with suppress(OSError, ValueError, TypeError):
            return {name: Request(**fields) for name, fields in sorted(json.loads(self.path.read_bytes()).items())}
        return {}

    def inherit_changes(self, request: Request) -> Request:
        """Return this notebook's `request`, merged onto those of the earlier notebooks."""
        earlier_requests = [earlier for name, earlier in self._read_requests().items() if name < self.notebook]
        return reduce(Request.merge_later, [*earlier_requests, request], Request())

    def list_changed_notebooks(self) -> list[str]:
        """Return the notebooks, up to and including this one, that have a change that still applies."""
        merged = Request()
        names: list[str] = []
        for name, request in self._read_requests().items():
            if name > self.notebook:
                break
            updated = merged.merge_later(request)
            if updated != merged:
                discards_earlier_changes = updated is request
                names = [name] if discards_earlier_changes else [*names, name]
                merged = updated
        return names

    def save_request(self, request: Request) -> None:
        """Save `request` as this notebook's."""
        requests = self._read_requests() | {self.notebook: request}
        write_json(self.path, {name: asdict(saved) for name, saved in requests.items()})

    def get_steps(self) -> dict[str, Any]:
        """Return the steps that were last replaced in this notebook."""
        return self._read_requests().get(self.notebook, Request()).steps

    def save_steps(self, steps: dict[str, Any]) -> None:
        """Save `steps` as this notebook's replaced steps, and keep its parameters."""
        request = self._read_requests().get(self.notebook, Request())
        self.save_request(replace(request, steps=steps))


class RunLocation(NamedTuple):
    """The directory of a run, and what the run inherits there."""

    directory: Path
    is_new: bool
    parent: Path | None  # the first run, if this one is a variant
    size: dict[str, Any]  # the values that the `SIZE_SETTINGS` grow to
    fixed_size_keys: list[str]  # the settings in which it is smaller than an otherwise identical run


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every leaf in the nested `values`."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _flatten_result_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by dotted key, the `settings` in which a difference creates a variant."""
    selected = Settings.select_result_settings(settings)
    excluded = SIZE_SETTINGS + IGNORED_SETTINGS
    return dict(_flatten_settings({name: value for name, value in selected.items() if name not in excluded}))


def _format_scalar(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_override(key: str, value: Any) -> str:
    """Return `key=value` in the syntax of `--set`."""
    items = value if isinstance(value, list) else [value]
    return f"{key}={','.join(map(_format_scalar, items))}"


def list_changed_settings(current: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    """Return the `current` settings that differ from `stored` and can change a result, in the syntax of `--set`."""
    current_values = _flatten_result_settings(current)
    stored_values = _flatten_result_settings(stored)
    return [_format_override(key, value) for key, value in current_values.items() if stored_values.get(key) != value]


def list_edited_code(current: Record, stored: Record) -> list[str]:
    """Return the stages and arms whose code differs between the records `current` and `stored`, in execution order."""
    stored_hashes = stored.get("code", {})
    return [part for part, code_hash in current["code"].items() if stored_hashes.get(part, code_hash) != code_hash]


def list_run_differences(current: Record, stored: Record) -> list[str]:
    """Return a short label for each setting, code edit and step in which the record `current` differs from `stored`.

    Only the first edited stage is listed, because the code of later stages includes its code.
    """
    edits = [f"edited_{part}" for part in list_edited_code(current, stored)[:1]]
    steps = [
        current["steps"][name]["name"] if name in current["steps"] else f"original_{name}"
        for name in current["steps"] | stored["steps"]
        if current["steps"].get(name) != stored["steps"].get(name)
    ]
    return [*list_changed_settings(current["settings"], stored["settings"]), *edits, *steps]


def _is_subset(size: Any, other_size: Any) -> bool:
    """Return whether `size`, a count or a list, is contained in `other_size`."""
    return size <= other_size if isinstance(size, int) else set(size) <= set(other_size)


def _merge_sizes(requested: Any, stored: Any) -> Any:
    """Return the smallest count or list that contains both `requested` and `stored`."""
    if _is_subset(requested, stored):
        return stored
    if _is_subset(stored, requested):
        return requested
    return list(dict.fromkeys([*stored, *requested]))


def list_smaller_settings(record: Record, other: Record) -> list[str]:
    """Return the `SIZE_SETTINGS` in which `record` lacks something that `other` has."""
    return [
        key
        for key in SIZE_SETTINGS
        if key in other["settings"] and not _is_subset(other["settings"][key], record["settings"][key])
    ]


def _get_run_origin(record: Record, run_directory: Path) -> list[object]:
    """Return the profile, release and data of `record`, which a run shares with its variants."""
    data_paths = [(run_directory / path).resolve() for path in record["data"]]
    return [record["settings"]["profile"], record["versions"]["weedrepro"], record["data_name"], *data_paths]


def find_sibling_runs(base_directory: Path, requested: Record, read: Callable[[Path], Record]) -> dict[Path, Record]:
    """Return the records of the runs beside `base_directory` with the same origin as `requested`, first run first.

    `read` returns the record of a directory.
    """
    siblings = {}
    for directory in sorted(base_directory.parent.glob(f"{glob.escape(base_directory.name)}*")):
        with suppress(UserError):  # a corrupt run only occupies its name
            record = read(directory)
            if "code" in record and _get_run_origin(record, directory) == _get_run_origin(requested, base_directory):
                siblings[directory] = record
    return dict(sorted(siblings.items(), key=lambda item: bool(item[1]["parent"])))


def is_occupied(path: Path) -> bool:
    """Return whether `path` is a file, or a directory with an entry that is not hidden."""
    return path.is_file() or any(path.glob("[!.]*"))


def _find_unused_directory(directory: Path) -> Path:
    """Return `directory` if it is unoccupied, or else the first unoccupied one with the suffix `-2`, `-3`, ..."""
    candidate = directory
    number = 1
    while is_occupied(candidate):
        number += 1
        candidate = directory.with_name(f"{directory.name}-{number}")
    return candidate


def locate_run(
    base_directory: Path, requested: Record, siblings: Mapping[Path, Record], overridden_keys: Collection[str]
) -> RunLocation:
    """Find the `requested` run among `siblings`, or name a new directory after `base_directory`.

    The `SIZE_SETTINGS` in `overridden_keys` keep the user's values. The others grow to those of the existing run or,
    for a new variant, to those of its parent, so that the scores of the two can be paired.
    """

    def inherit_size(record: Record) -> dict[str, Any]:
        keys = [key for key in SIZE_SETTINGS if key not in overridden_keys]
        return {key: _merge_sizes(requested["settings"][key], record["settings"][key]) for key in keys}

    fixed_size_keys: list[str] = []
    for directory, record in siblings.items():
        if list_run_differences(requested, record) or list_changed_settings(record["settings"], requested["settings"]):
            continue
        smaller_keys = [key for key in list_smaller_settings(requested, record) if key in overridden_keys]
        fixed_size_keys += [key for key in smaller_keys if key not in fixed_size_keys]
        stored_fixed_keys = record.get("fixed_extent", [])
        exceeds_fixed_size = any(key in stored_fixed_keys for key in list_smaller_settings(record, requested))
        if not smaller_keys and not exceeds_fixed_size:
            parent = directory.with_name(record["parent"]) if record["parent"] else None
            return RunLocation(directory, False, parent, inherit_size(record), stored_fixed_keys)

    first_run = next((directory for directory, record in siblings.items() if not record["parent"]), None)
    if first_run is None:
        return RunLocation(_find_unused_directory(base_directory), True, None, {}, [])
    labels = list_run_differences(requested, siblings[first_run])
    labels += [_format_override(key, requested["settings"][key]) for key in fixed_size_keys]
    suffix = re.sub(r"[^\w.=+-]+", "_", "-".join(labels).replace(",", "+"))
    suffix = suffix[:MAX_SUFFIX_LENGTH].rstrip(".") or "variant"
    directory = _find_unused_directory(first_run.with_name(f"{first_run.name}-{suffix}"))
    return RunLocation(directory, True, first_run, inherit_size(siblings[first_run]), fixed_size_keys)
