"""Analyze detection errors: by class and directory, in instance counts, and in the automatic labels.

`detections` and `ground_truth` are tables as in `average_precision`. A `confusion` table is from `compute_confusion`.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd

from weedrepro.analysis.average_precision import UNMATCHED, match_boxes_greedily, score_detections
from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage, Instance, compute_iou, list_instances
from weedrepro.dataset.audit import is_too_rare
from weedrepro.dataset.image_io import Box
from weedrepro.dataset.readers.listing import SPLIT_NAME_PATTERN
from weedrepro.synthesis.labelling import Label, colour_box, label_site
from weedrepro.synthesis.options import LabelOptions, scale_of
from weedrepro.synthesis.sites import SiteRegion
from weedrepro.utils.io import read_csv, write_csv

CONFUSION_IOU_THRESHOLD = 0.5
MIN_CONVERGED_AP50 = 2  # in percent
ROOT_DIRECTORY_LABEL = "(top folder)"

CONFIDENCE_THRESHOLDS = np.arange(2, 96) / 100
DEFAULT_CONFIDENCE_THRESHOLD = 0.25  # Ultralytics' default
THRESHOLD_SMOOTHING_WINDOW = 7  # in thresholds; with few images, the minimum at a single threshold is mostly noise
THRESHOLD_PENALTY = 5  # in miscounted instances, per unit of |log(threshold / DEFAULT_CONFIDENCE_THRESHOLD)|

# The values of `labels.trust_above` and `labels.replace_below` at which the labeling rule is evaluated.
TRUST_ABOVE_GRID = (0.1, 0.25, 0.5, 0.75)
REPLACE_BELOW_GRID = (0.0, 0.1, 0.25, 0.5)
SITE_TO_BOX_RATIO = 1.15  # the side of a site around a real instance, relative to the long side of its box


class CountErrors(NamedTuple):
    """Absolute counting errors, in percent of the number of ground-truth instances."""

    total: float  # of each class's total, in which a false negative and a false positive in two images cancel
    per_image: float  # of each class's count in each image


class LabelError(NamedTuple):
    """A row of `label_error.csv` for one instance. A value is NaN if the instance got no such box."""

    trust_above: float
    replace_below: float
    colour_iou: float
    detector_iou: float
    final_iou: float
    replaced: float
    wrong_species: float


def get_image_directory(image_id: str) -> str:
    """Return the directory of `image_id`, without the components that name a split or are `images`."""
    components = [
        component
        for component in PurePosixPath(image_id).parent.parts
        if not SPLIT_NAME_PATTERN.fullmatch(component.lower()) and component.lower() != "images"
    ]
    return "/".join(components) or ROOT_DIRECTORY_LABEL


def _pair_classes(detections: pd.DataFrame, ground_truth: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Yield (true class, detected class) pairs for one image. `detections` are in order of decreasing confidence."""
    ious = compute_iou(detections[BOX_COLUMNS].to_numpy(float), ground_truth[BOX_COLUMNS].to_numpy(float))
    matched_indices = match_boxes_greedily(ious, np.array([CONFUSION_IOU_THRESHOLD]))[:, 0].tolist()
    unmatched_classes = dict(enumerate(ground_truth["class"]))
    for index, detected_class in zip(matched_indices, detections["class"], strict=True):
        true_class = "" if index == UNMATCHED else unmatched_classes.pop(index)
        yield true_class, detected_class
    for true_class in unmatched_classes.values():
        yield true_class, ""


def compute_confusion(detections: pd.DataFrame, ground_truth: pd.DataFrame) -> pd.DataFrame:
    """Return `folder, class, detected_as, boxes`, from class-agnostic matching of `detections` to `ground_truth`.

    A false negative has an empty `detected_as`, and a false positive has an empty `class`.
    """
    ranked = detections.sort_values("confidence", ascending=False, kind="stable")
    detection_rows = ranked.groupby("photo").indices
    ground_truth_rows = ground_truth.groupby("photo").indices
    rows = []
    for image_id in ground_truth_rows | detection_rows:
        directory = get_image_directory(str(image_id))
        image_detections = ranked.iloc[detection_rows.get(image_id, [])]
        image_ground_truth = ground_truth.iloc[ground_truth_rows.get(image_id, [])]
        rows += [(directory, *classes) for classes in _pair_classes(image_detections, image_ground_truth)]
    table = pd.DataFrame(rows, columns=["folder", "class", "detected_as"])
    return table.value_counts().sort_index().rename("boxes").reset_index()


def score_by_directory(
    detections: pd.DataFrame, ground_truth: pd.DataFrame, class_names: Sequence[str]
) -> pd.DataFrame:
    """Return `folder, class, ap50, ap50_95` of `detections`, for each directory that has a `ground_truth` box."""
    detection_directories = detections.photo.map(get_image_directory)
    tables = []
    for directory, directory_boxes in ground_truth.groupby(ground_truth.photo.map(get_image_directory)):
        scores = score_detections(detections[detection_directories == directory], directory_boxes, class_names)
        tables.append(scores.dropna().assign(folder=directory))
    return pd.concat(tables or [pd.DataFrame()]).reindex(columns=["folder", "class", "ap50", "ap50_95"])


def _select_true_positives(confusion: pd.DataFrame) -> pd.DataFrame:
    return confusion[confusion["class"] == confusion.detected_as]


def tabulate_precision_recall(confusion: pd.DataFrame, class_names: Sequence[str]) -> pd.DataFrame:
    """Return the box counts, precision and recall of `class_names`, from one arm's `confusion` in all replications."""

    def count_boxes(rows: pd.DataFrame, class_column: str) -> pd.Series:
        return rows.groupby(class_column).boxes.sum().reindex(class_names, fill_value=0)

    ground_truth_counts = count_boxes(confusion, "class")
    detection_counts = count_boxes(confusion, "detected_as")
    true_positive_counts = count_boxes(_select_true_positives(confusion), "class")
    is_rare = is_too_rare(ground_truth_counts / confusion.replication.nunique())
    remarks = is_rare.map({True: "too few boxes to judge", False: ""})
    remarks = remarks.mask(~is_rare & (true_positive_counts == 0), "none found")
    columns = {
        "test boxes": ground_truth_counts,
        "counted": detection_counts,
        "found": true_positive_counts,
        "precision (%)": (100 * true_positive_counts / detection_counts).round(1),
        "recall (%)": (100 * true_positive_counts / ground_truth_counts).round(1),
        "note": remarks,
    }
    return pd.DataFrame(columns).rename_axis(None)


def summarize_weed_recall(confusion: pd.DataFrame, crop_classes: Collection[str]) -> pd.Series:
    """Return "k of n" per directory of one arm's `confusion`: its true positives and boxes outside `crop_classes`."""
    weed_rows = confusion[confusion["class"].notna() & ~confusion["class"].isin(crop_classes)]
    ground_truth_counts = weed_rows.groupby("folder").boxes.sum()
    true_positive_counts = _select_true_positives(weed_rows).groupby("folder").boxes.sum()
    true_positive_counts = true_positive_counts.reindex(ground_truth_counts.index, fill_value=0)
    return true_positive_counts.astype(str) + " of " + ground_truth_counts.astype(str)


def find_failed_detectors(scores: pd.DataFrame) -> dict[str, list[int]]:
    """Return, by arm, the replications in `scores` whose mAP@50 is below MIN_CONVERGED_AP50."""
    failed = scores[(scores["class"] == "all") & (scores.ap50 < MIN_CONVERGED_AP50)]
    return {str(arm): list(arm_rows.replication) for arm, arm_rows in failed.groupby("arm", sort=False)}


def count_instances(detections: pd.DataFrame, ground_truth: pd.DataFrame) -> pd.DataFrame:
    """Return the number of boxes in `ground_truth` (`true`) and in `detections` (`counted`), by image and class."""
    counts = {
        "true": ground_truth.groupby(["photo", "class"]).size(),
        "counted": detections.groupby(["photo", "class"]).size(),
    }
    return pd.DataFrame(counts).fillna(0).astype(int)


def compute_count_errors(counts: pd.DataFrame) -> CountErrors:
    """Return the counting errors of `counts`, a table from `count_instances`."""
    residuals = counts.counted - counts.true
    instance_count = max(counts.true.sum(), 1)
    return CountErrors(
        total=100 * residuals.groupby("class").sum().abs().sum() / instance_count,
        per_image=100 * residuals.abs().sum() / instance_count,
    )


def select_counting_threshold(detections: pd.DataFrame, ground_truth: pd.DataFrame) -> float:
    """Return the confidence threshold at which `detections` have the lowest sum of both CountErrors.

    A penalty keeps it near DEFAULT_CONFIDENCE_THRESHOLD if `ground_truth` has too few instances to be informative.
    """
    boxes = pd.concat([detections, ground_truth.assign(confidence=0.0)], ignore_index=True)
    is_ground_truth = np.arange(len(boxes)) >= len(detections)
    is_counted = boxes.confidence.to_numpy(float)[:, None] > CONFIDENCE_THRESHOLDS
    # At each threshold, a counted detection contributes +1 and a ground-truth box -1.
    contributions = pd.DataFrame(is_counted.astype(int) - is_ground_truth[:, None])
    residuals = contributions.groupby([boxes["class"], boxes.photo]).sum()
    total_errors = residuals.groupby(level="class").sum().abs().sum()
    per_image_errors = residuals.abs().sum()
    errors = (total_errors + per_image_errors).rolling(THRESHOLD_SMOOTHING_WINDOW, min_periods=1, center=True).mean()
    penalties = THRESHOLD_PENALTY * np.abs(np.log(CONFIDENCE_THRESHOLDS / DEFAULT_CONFIDENCE_THRESHOLD))
    return float(CONFIDENCE_THRESHOLDS[np.argmin(errors + penalties)])


def _create_region_around(box: Box, size_wh: tuple[int, int], padding_px: int) -> SiteRegion | None:
    """Return a site centered on `box`, or None if it does not fit, with `padding_px`, in an image of `size_wh`."""
    corners = np.reshape(box, (2, 2))
    side_px = int(np.ceil(np.ptp(corners, axis=0).max() * SITE_TO_BOX_RATIO))
    x, y = np.rint(corners.mean(axis=0) - side_px / 2).astype(int).tolist()
    region = SiteRegion(x, y, side_px, int(np.ceil(padding_px * scale_of(size_wh))))
    is_inside = region.padded_xyxy.min() >= 0 and (region.padded_xyxy[2:] <= size_wh).all()
    return region if is_inside else None


def _measure_instance_label(
    instance: Instance, image_rgb: np.ndarray, region: SiteRegion, detections: pd.DataFrame, options: LabelOptions
) -> Iterator[LabelError]:
    """Label `region` of `image_rgb` at each pair of thresholds, and yield the errors with respect to `instance`."""
    detected_xyxy = detections[BOX_COLUMNS].to_numpy(float)
    confidences = detections.confidence.to_numpy(float)

    def label_at_thresholds(trust_above: float, replace_below: float) -> Label:
        thresholds = {"trust_above": trust_above, "replace_below": replace_below}
        return label_site(image_rgb, region, detected_xyxy, confidences, options.model_copy(update=thresholds))

    def compute_box_iou(box_xyxy: np.ndarray) -> float:
        return compute_iou(box_xyxy[None], np.array([instance.box])).item()

    color_xyxy = colour_box(image_rgb, region, options)
    color_iou = np.nan if color_xyxy is None else compute_box_iou(color_xyxy)
    # With these thresholds, the rule returns the detector's box if there is one.
    detector_label = label_at_thresholds(trust_above=1e-9, replace_below=0)
    detector_iou = compute_box_iou(detector_label.box_xyxy) if detector_label.source == "detector" else np.nan
    detected_classes = detections["class"][confidences == detector_label.confidence]
    for trust_above, replace_below in product(TRUST_ABOVE_GRID, REPLACE_BELOW_GRID):
        label = label_at_thresholds(trust_above, replace_below)
        is_kept = label.source != "replaced"
        final_iou = compute_box_iou(label.box_xyxy) if is_kept else np.nan
        has_class = is_kept and not detected_classes.empty
        is_wrong_class = detected_classes.iloc[0] != instance.class_name if has_class else np.nan
        yield LabelError(trust_above, replace_below, color_iou, detector_iou, final_iou, not is_kept, is_wrong_class)


def measure_labels(
    output_directory: Path,
    *,
    images: list[AnnotatedImage],
    detections_directory: Path,
    options: dict[str, LabelOptions],
    padding_px: int,
) -> None:
    """Job: label the real instances in `images` as if they were generated, and write the errors to `label_error.csv`.

    The table has the means of LabelError, in percent, for each pair of thresholds. `detections_directory` contains
    `detections.csv` for `images`. Only the classes in `options` are labeled, in sites with `padding_px`.
    """
    detections = read_csv(detections_directory / "detections.csv")
    rows: list[LabelError] = []
    for image in images:
        image_detections = detections[detections.photo == image.name]
        image_rgb = image.read()
        for instance in list_instances([image]):
            if instance.class_name not in options:
                continue
            region = _create_region_around(instance.box, image.size_wh, padding_px)
            if region is not None:
                class_options = options[instance.class_name]
                rows += _measure_instance_label(instance, image_rgb, region, image_detections, class_options)
    errors = pd.DataFrame(rows, columns=list(LabelError._fields), dtype=float)
    by_thresholds = errors.groupby(["trust_above", "replace_below"])
    table = (100 * by_thresholds.mean()).round(1).assign(n=by_thresholds.size()).reset_index()
    write_csv(table, output_directory / "label_error.csv")
