"""A run's stored data, and the statistics that `analysis` computes from it. Needs no store, images or torch.

`RunData` only reads the run directory. Each statistic is a function of it, cached if it is slow.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from weedrepro.analysis.comparisons import (
    BASELINE,
    METRICS,
    build_design,
    choose_arm,
    compare_arms,
    compare_runs,
    exclude_rare_classes,
    rank_arms,
)
from weedrepro.analysis.inference import Design
from weedrepro.dataset.audit import is_too_rare
from weedrepro.dataset.reading import normalize_class_name
from weedrepro.dataset.sources import (
    AUTO_LEAVE_OUT,
    PAPER_DATASET_NAME,
    PUBLISHED_DATASETS,
    identify_published_dataset,
    resolve_leave_out,
)
from weedrepro.detector.options import Hyperparameters
from weedrepro.errors import UserError
from weedrepro.plots.style import ArmLabels
from weedrepro.settings import Settings
from weedrepro.utils.io import read_csv
from weedrepro.workflow.migrations import rename_legacy_arms
from weedrepro.workflow.record import Record, list_run_changes

CACHED_RUN_COUNT = 4


class ArmDescription(NamedTuple):
    """What the report and the model card say about an arm."""

    label: str
    training_data: str = ""  # completes "Trains on ..."
    insertion_method: str = ""  # in Markdown
    uses_generator: bool = False


class DataMismatch(NamedTuple):
    """Why a difference in two runs' scores cannot be attributed to their settings."""

    summary: str  # for a table cell or a figure title
    detail: str
    is_confirmed: bool = True  # False if the data could not be compared


@dataclass(frozen=True, eq=False)
class RunData(ABC):
    """Read-only access to the CSV files and the `run.json` of a run.

    The abstract members need the definitions of the arms and stages. `stages.results.Results` implements them.
    """

    folder: Path  # the run directory
    settings: Settings
    out: Path  # the directory for figures, tables and the report
    record: Record  # the contents of run.json

    @property
    @abstractmethod
    def labels(self) -> ArmLabels:
        """The display name and color of each arm."""

    @property
    @abstractmethod
    def detector_hyperparameters(self) -> Hyperparameters:
        """The detector's settings, with every `auto` resolved."""

    @property
    @abstractmethod
    def max_image_px(self) -> int:
        """The long side to which the run downscaled its images."""

    @abstractmethod
    def describe_arm(self, arm: str) -> ArmDescription:
        """Return the description of `arm`, which need not be one of the run's arms."""

    def has(self, name: str) -> bool:
        """Return whether the run has the table `<name>.csv`."""
        return (self.folder / f"{name}.csv").exists()

    def read(self, name: str, *columns: str) -> pd.DataFrame:
        """Read `<name>.csv`, which must have `columns`. Arms that were renamed since get their current names."""
        table = read_csv(self.folder / f"{name}.csv", columns)
        return rename_legacy_arms(table, self.record)

    def read_if_present(self, name: str) -> pd.DataFrame | None:
        """Read `<name>.csv`, or return None if the run lacks it."""
        return self.read(name) if self.has(name) else None

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The test AP of each replication, arm and class. The class `all` holds the mAP."""
        return self.read("scores", "replication", "arm", "class", *METRICS)

    @cached_property
    def splits(self) -> pd.DataFrame:
        """The group and split of each image in each replication."""
        return self.read("splits", "replication", "photo", "group", "split")

    @cached_property
    def test_box_counts(self) -> pd.DataFrame:
        """The number of test boxes, in the columns `replication, class, boxes`."""
        return self.read("classes", "split").query("split == 'test'")[["replication", "class", "boxes"]]

    @cached_property
    def classes(self) -> list[str]:
        """The names of the scored classes."""
        return [name for name in self.scores["class"].unique() if name != "all"]

    @cached_property
    def crops(self) -> list[str]:
        """The classes that are not weeds. A published data set's crop counts even if the run inserted it."""
        excluded = resolve_leave_out(self.settings.leave_out or [AUTO_LEAVE_OUT], self.classes, self.settings.classes)
        crop_names = set(map(normalize_class_name, self.settings.crops or excluded))
        return [name for name in self.classes if normalize_class_name(name) in crop_names]

    @property
    def origin(self) -> str:
        """The run's profile, data set and changes, for captions."""
        origin = f"profile {self.settings.profile}, data {self.settings.data_name}"
        changes = ", ".join(list_run_changes(self.record))
        return f"{origin}, with {changes}" if changes else origin


@lru_cache(CACHED_RUN_COUNT)
def build_run_design(data: RunData) -> Design:
    """Return the statistical design of the run `data`.

    Each smaller number of replications at which the run already had verdicts counts as an earlier interim analysis.
    """
    last_replication = data.scores.replication.max()
    if last_replication > data.splits.replication.max():
        raise UserError(f"{data.folder / 'splits.csv'} lacks replication {last_replication}, which scores.csv has.")
    earlier_looks = [count for count in data.record.get("looks", []) if count < last_replication]
    return build_design(data.splits[data.splits.replication <= last_replication], len(earlier_looks) + 1)


@lru_cache(CACHED_RUN_COUNT)
def compute_comparisons(data: RunData) -> pd.DataFrame:
    """Return every paired comparison of the arms in `data`, as in `comparisons.csv`."""
    bootstrap = data.read_if_present("bootstrap")
    return compare_arms(data.scores, build_run_design(data), data.settings.gain_that_matters, bootstrap)


def select_planned_comparisons(data: RunData) -> pd.DataFrame:
    """Return the comparisons in `data` that get a verdict: those that are not exploratory."""
    comparisons = compute_comparisons(data)
    return comparisons[comparisons.verdict != "exploratory"]


def compute_mean_seconds(data: RunData) -> pd.Series:
    """Return the mean compute time for one detector of each arm in `data`. It is empty without `costs.csv`."""
    return data.read("costs").groupby("arm").seconds.mean() if data.has("costs") else pd.Series()


def find_rare_classes(data: RunData) -> list[str]:
    """Return the classes in `data` that are too rare to score in at least one scored test split."""
    box_counts = data.test_box_counts[data.test_box_counts.replication.isin(data.scores.replication)]
    return list(box_counts["class"][is_too_rare(box_counts.boxes)].unique())


@lru_cache(CACHED_RUN_COUNT)
def _select_scorable_scores(data: RunData) -> pd.DataFrame:
    """Return the scores in `data` without rare classes, which the stored means can include."""
    return exclude_rare_classes(data.scores, data.test_box_counts) if find_rare_classes(data) else data.scores


def has_scorable_class(data: RunData) -> bool:
    """Return whether any class in `data` has enough test boxes in any replication."""
    return not _select_scorable_scores(data).empty


def _select_ranking_scores(data: RunData) -> pd.DataFrame:
    """Return the scores in `data` that rank the arms: without rare classes, unless all are rare."""
    return _select_scorable_scores(data) if has_scorable_class(data) else data.scores


def rank_arms_by_score(data: RunData) -> pd.Series:
    """Return the mean mAP@50:95 of each arm in `data` in descending order, without rare classes unless all are."""
    return rank_arms(_select_ranking_scores(data))


@lru_cache(CACHED_RUN_COUNT)
def recommend_arm(data: RunData) -> str:
    """Return the arm to use according to `data`. It is the baseline if every class is too rare to score."""
    if not has_scorable_class(data) and BASELINE in set(data.scores.arm):
        return BASELINE
    scores = _select_ranking_scores(data)
    return choose_arm(scores, compute_mean_seconds(data), build_run_design(data), data.settings.gain_that_matters)


def matches_paper_experiment(data: RunData) -> bool:
    """Return whether the run `data` has the paper's data set and method, so that it can test the paper's claims."""
    box_counts = data.read("classes", "boxes").query("replication == 1").groupby("class").boxes.sum()
    return (
        identify_published_dataset(box_counts.index) == PAPER_DATASET_NAME
        and PUBLISHED_DATASETS[PAPER_DATASET_NAME].matches_counts(data.splits.photo.nunique(), box_counts.sum())
        and data.settings.is_papers_method
        and not (data.record["steps"] or data.record["edited"])
    )


def have_same_splits(first: RunData, second: RunData) -> bool:
    """Return whether `first` and `second` have the same splits in the replications that both have."""
    last_shared = min(first.splits.replication.max(), second.splits.replication.max())
    first_splits = first.splits[first.splits.replication <= last_shared]
    second_splits = second.splits[second.splits.replication <= last_shared]
    return first_splits.equals(second_splits)


def have_common_arm(first: RunData, second: RunData) -> bool:
    """Return whether `first` and `second` both have scores for some arm."""
    return not set(first.scores.arm).isdisjoint(second.scores.arm)


def compare_paired_runs(first: RunData, second: RunData, mismatch: DataMismatch | None) -> pd.DataFrame:
    """Return each arm's score in `second` minus that in `first`, with an interval and a verdict.

    `mismatch` says how the runs' data differ. If it is confirmed, every verdict is `not comparable`.
    """
    if not have_same_splits(first, second):
        message = f"{first.folder} and {second.folder} have different splits, so their scores cannot be paired."
        if mismatch and mismatch.is_confirmed:
            message += f" Their data differ: {mismatch.detail}."
        raise UserError(message)
    if not have_common_arm(first, second):
        raise UserError(f"{first.folder} and {second.folder} have no arm in common.")
    design = build_run_design(second)
    design = design._replace(look=min(design.look, build_run_design(first).look))
    table = compare_runs(first.scores, second.scores, design, second.settings.gain_that_matters)
    if not mismatch:
        return table
    if not mismatch.is_confirmed:
        qualified_verdicts = table.verdict + f" ({mismatch.summary})"
        return table.assign(verdict=table.verdict.where(table.verdict == "identical", qualified_verdicts))
    return table.assign(ci_low=math.nan, ci_high=math.nan, p=math.nan, verdict=f"not comparable: {mismatch.summary}")
