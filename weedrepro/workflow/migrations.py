"""Convert the `run.json` and the tables of earlier releases to the current format, in memory."""

from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

RETIRED_BEST_SETTINGS = ("most_decoys", "candidates", "own_soil", "outlines")
BUILT_IN_DATASETS = ("simulated", "growingsoy", "3seasonweeddet10")
RENAMED_ARMS = {"best": "fresh_paste"}
# Format 2 joined a key's fields with slashes. Where it omitted the kind, the stage implied it.
IMPLIED_KINDS = {
    "adapters": "adapter",
    "embedding": "embedding",
    "generation": "patches",
    "quality": "quality",
    "insertion": "squares",
    "autolabel": "labels",
}
# Format 2 did not record which of these results a run had used, so a migrated run counts as using all of them.
UNRECORDED_INPUTS = ["unpack-*", "unpack_each-*", "write_field-*", "fetch_growingsoy-*", "paste_sites-*"]
# The first and last stage of a run of version 0.4.0 or earlier, which has no journal.
FIRST_STAGE = "dataset"
FINAL_STAGE = "beyond"


def _migrate_format_1(record: dict[str, Any]) -> None:
    """Move the retired settings of the arm `best` to the entry of the stage whose detectors were trained with them."""
    best_settings = record.get("settings", {}).get("best", {})
    retired = {f"best.{name}": best_settings.pop(name) for name in RETIRED_BEST_SETTINGS if name in best_settings}
    if retired and "detection" in record["stages"] and "best" in record["settings"]["arms"]:
        record["stages"]["detection"]["retired_settings"] = retired


def _parse_joined_key(stage: str, joined_key: str) -> dict[str, Any]:
    """Return the `Key` fields of `joined_key`, a slash-separated key of format 2 in the entry of `stage`."""
    fields = joined_key.split("/")
    kind = IMPLIED_KINDS[stage] if stage == "embedding" or fields[0].isdigit() else fields.pop(0)
    if kind == "shard":
        return {"kind": kind, "part": int(fields[0])}
    if kind in ("embedding", "samples"):
        return {"kind": kind, "replication": 1, "arm": fields[0]}
    if stage == "beyond" and len(fields) == 3:
        fields.append(fields.pop(0))  # the data fraction came first
    parsers: dict[str, Any] = {"replication": int, "arm": lambda arm: RENAMED_ARMS.get(arm, arm), "part": float}
    return {"kind": kind} | {name: parse(text) for (name, parse), text in zip(parsers.items(), fields, strict=False)}


def _migrate_format_2(record: dict[str, Any]) -> None:
    """Split result keys into fields, move replaced steps to the top level, and rename the arm `best`."""
    record.pop("forks", None)
    record |= {"parent": "", "changes": [], "steps": {}, "edited": [], "renamed_arms": RENAMED_ARMS}
    for stage, entry in record["stages"].items():
        entry["results"] = [_parse_joined_key(stage, key) | {"result": name} for key, name in entry["results"].items()]
        entry["inputs"] = UNRECORDED_INPUTS if stage == "dataset" else []
        record["steps"] |= {name: {"stage": stage, "name": name} for name in entry.pop("changed_steps", [])}

    settings = record.get("settings")
    if not settings:
        return
    settings["fresh_paste"] = settings.pop("best", {})
    for key in {"arms", "table"} & set(settings):
        settings[key] = [RENAMED_ARMS.get(arm, arm) for arm in settings[key]]
    # Data paths were stored as typed. Assume that the command ran in the directory that contains `runs/`.
    sources = [settings["data"]] if isinstance(settings["data"], str) else settings["data"]
    paths = [
        name for name in sources if name.lower() not in BUILT_IN_DATASETS and PurePath(name).name not in ("", "..")
    ]
    record["data"] = [path if PurePath(path).is_absolute() else f"../../{path}" for path in paths]


MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2}  # by the format that they read


def migrate_record(record: dict[str, Any]) -> None:
    """Convert `record` to the current format, in place."""
    while record["format"] in MIGRATIONS:
        MIGRATIONS[record["format"]](record)
        record["format"] += 1


def drop_unknown_arms(record: dict[str, Any], select_known_arms: Callable[[list[str]], Iterable[str]]) -> None:
    """Remove the arms that `select_known_arms` does not return from the settings in `record`, in place.

    Version 0.4.0 recorded misspelled arms, which every later request would inherit and fail on.
    """
    arms = record.get("settings", {}).get("arms")
    if arms:
        record["settings"]["arms"] = list(select_known_arms(arms)) or ["real"]


def rename_legacy_arms(table: "pd.DataFrame", record: dict[str, Any]) -> "pd.DataFrame":
    """Return `table`, a CSV file of the run with `record`, with current names in its `arm` and `baseline` columns."""
    columns = {"arm", "baseline"} & set(table)
    return table.replace(dict.fromkeys(columns, record.get("renamed_arms", {})))


def get_retired_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that no longer exist, if the run with `record` trained `fresh_paste` with version 0.2.0."""
    return record["stages"].get("detection", {}).get("retired_settings", {})
