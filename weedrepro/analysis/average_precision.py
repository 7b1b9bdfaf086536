"""Compute average precision (AP): as COCO defines it, as the paper computed it, and under a bootstrap.

`ground_truth` tables have the columns `photo, class, x0, y0, x1, y1`. `detections` tables also have `confidence`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from weedrepro.dataset.annotations import BOX_COLUMNS, compute_iou
from weedrepro.dataset.audit import is_too_rare

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
UNMATCHED = -1
MIN_BOOTSTRAP_GROUP_COUNT = 10
BOOTSTRAP_COLUMNS = ["resample", "arm", "ap50", "ap50_95"]


class Matches(NamedTuple):
    """Detections in order of decreasing confidence, and which of them match a ground-truth box."""

    detections: pd.DataFrame
    is_true_positive: np.ndarray  # (detections, IOU_THRESHOLDS)


def match_boxes_greedily(ious: np.ndarray, iou_thresholds: np.ndarray, *, best_only: bool = False) -> np.ndarray:
    """Return the index of each detection's ground-truth box, or UNMATCHED, with shape (detections, thresholds).

    `ious` has a row per detection, by decreasing confidence, and a column per ground-truth box. At each of
    `iou_thresholds`, a detection takes the unmatched box with the highest IoU, if that reaches the threshold. With
    `best_only`, a detection whose highest-IoU box is already matched stays unmatched.
    """
    detection_count, ground_truth_count = ious.shape
    matched_indices = np.full((detection_count, len(iou_thresholds)), UNMATCHED)
    is_available = np.ones((len(iou_thresholds), ground_truth_count), bool)
    max_ious = ious.max(axis=1, initial=0)
    for index in np.flatnonzero(max_ious >= iou_thresholds.min()):
        candidate_ious = ious[index] * is_available
        if best_only:
            candidate_ious *= ious[index] == max_ious[index]
        is_match = candidate_ious.max(axis=1) >= iou_thresholds
        best_indices = candidate_ious.argmax(axis=1)[is_match]
        matched_indices[index, is_match] = best_indices
        is_available[is_match, best_indices] = False
    return matched_indices


def match(detections: pd.DataFrame, ground_truth: pd.DataFrame, *, best_only: bool = False) -> Matches:
    """Match `detections` to the `ground_truth` boxes of the same image and class, at each of IOU_THRESHOLDS.

    `best_only` is passed to `match_boxes_greedily`.
    """
    ranked = detections.sort_values("confidence", ascending=False, kind="stable", ignore_index=True)
    detected_xyxy = ranked[BOX_COLUMNS].to_numpy(float)
    ground_truth_xyxy = ground_truth[BOX_COLUMNS].to_numpy(float)
    is_true_positive = np.zeros((len(ranked), len(IOU_THRESHOLDS)), bool)
    detection_rows_by_key = ranked.groupby(["photo", "class"]).indices
    for key, ground_truth_rows in ground_truth.groupby(["photo", "class"]).indices.items():
        detection_rows = np.asarray(detection_rows_by_key.get(key, []), int)
        ious = compute_iou(detected_xyxy[detection_rows], ground_truth_xyxy[ground_truth_rows])
        is_true_positive[detection_rows] = match_boxes_greedily(ious, IOU_THRESHOLDS, best_only=best_only) != UNMATCHED
    return Matches(ranked, is_true_positive)


def precision_recall(
    is_true_positive: np.ndarray, ground_truth_count: float, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and the recall of the top k detections of one class, for every k.

        precision[k] = TP[k] / (TP[k] + FP[k])        recall[k] = TP[k] / ground_truth_count

    `is_true_positive` is in order of decreasing confidence. Detection i counts `weights[i]` times: once, except in
    a bootstrap resample.
    """
    true_positive_counts = np.cumsum(is_true_positive * weights)
    detection_counts = np.cumsum(weights)
    precision = true_positive_counts / np.maximum(detection_counts, 1)
    recall = true_positive_counts / ground_truth_count
    return precision, recall


def area_under_curve(precision: np.ndarray, recall: np.ndarray) -> float:
    """Return COCO's 101-point interpolated AP of the curve with these `precision` and `recall` values, in percent.

        AP = 100 · mean over r = 0, 0.01, ..., 1 of max{precision[k] : recall[k] ≥ r}

    A recall that the detector never reaches has a precision of zero.
    """
    padded_precision = np.append(precision, 0)
    precision_envelope = np.maximum.accumulate(padded_precision[::-1])[::-1]
    first_indices = np.searchsorted(recall, RECALL_THRESHOLDS)  # the first k with recall[k] ≥ r
    return 100 * precision_envelope[first_indices].mean()


def compute_average_precision(
    is_true_positive: np.ndarray, ground_truth_count: float, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return one class's COCO AP at each IoU threshold, or NaN if `ground_truth_count` is zero.

    `is_true_positive` holds that class's rows of `Matches.is_true_positive`. Their `weights` default to 1.
    """
    if not ground_truth_count:
        return np.full(len(IOU_THRESHOLDS), np.nan)
    if weights is None:
        weights = np.ones(len(is_true_positive))
    # Precision only rises at a true positive, so each run of false positives is merged into one weighted row.
    rows = np.flatnonzero(is_true_positive.any(axis=1))
    false_positive_weights = np.diff(np.cumsum(weights)[rows], prepend=0) - weights[rows]
    merged_weights = np.column_stack([false_positive_weights, weights[rows]]).ravel()
    merged_is_true_positive = np.insert(is_true_positive[rows], range(len(rows)), False, axis=0)
    curves = (precision_recall(column, ground_truth_count, merged_weights) for column in merged_is_true_positive.T)
    return np.array([area_under_curve(precision, recall) for precision, recall in curves])


def _compute_published_average_precision(is_true_positive: np.ndarray, ground_truth_count: int) -> np.ndarray:
    """Return one class's AP at each IoU threshold, by the trapezoidal rule of Ultralytics 8.3.67."""
    if not ground_truth_count:
        return np.full(len(IOU_THRESHOLDS), np.nan)
    if not len(is_true_positive):
        return np.zeros(len(IOU_THRESHOLDS))
    detection_counts = np.arange(1, len(is_true_positive) + 1)
    areas = []
    for true_positive_counts in is_true_positive.cumsum(axis=0).T:
        precision = np.r_[1, true_positive_counts / detection_counts, 0]
        recall = np.r_[0, true_positive_counts / ground_truth_count, 1]
        precision_envelope = np.maximum.accumulate(precision[::-1])[::-1]
        interpolated_precision = np.interp(RECALL_THRESHOLDS, recall, precision_envelope)
        areas.append(100 * np.trapezoid(interpolated_precision, RECALL_THRESHOLDS))
    return np.array(areas)


def select_classes_for_mean(box_counts: pd.Series) -> pd.Index:
    """Return the classes that mAP averages over: those that are not too rare, or all classes if each is.

    `box_counts` is the number of ground-truth boxes, indexed by class name.
    """
    is_scorable = ~is_too_rare(box_counts)
    return box_counts.index[is_scorable] if is_scorable.any() else box_counts.index


def _tabulate_scores(
    matches: Matches,
    ground_truth: pd.DataFrame,
    class_names: Sequence[str],
    compute_class_ap: Callable[[np.ndarray, int], np.ndarray],
) -> pd.DataFrame:
    """Return the table that `score_detections` describes, with each class's AP from `compute_class_ap`."""
    rows = {}
    for class_name in class_names:
        is_true_positive = matches.is_true_positive[matches.detections["class"] == class_name]
        ap_by_threshold = compute_class_ap(is_true_positive, (ground_truth["class"] == class_name).sum())
        rows[class_name] = [ap_by_threshold[0], ap_by_threshold.mean()]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["ap50", "ap50_95"])
    table.loc["all"] = table.reindex(select_classes_for_mean(ground_truth["class"].value_counts())).mean()
    return table.rename_axis("class").reset_index()


def score_detections(detections: pd.DataFrame, ground_truth: pd.DataFrame, class_names: Sequence[str]) -> pd.DataFrame:
    """Return the COCO AP of `detections` as `class, ap50, ap50_95`, for `class_names` and their mean, `all`.

    A class without a box in `ground_truth` has NaN.
    """
    return _tabulate_scores(match(detections, ground_truth), ground_truth, class_names, compute_average_precision)


def score_as_published(
    detections: pd.DataFrame, ground_truth: pd.DataFrame, class_names: Sequence[str]
) -> pd.DataFrame:
    """Return the table of `score_detections` with the AP of Ultralytics 8.3.67, for comparison with the paper only.

    It differs from COCO's AP in two ways. A detection can only match the `ground_truth` box with which it has the
    highest IoU. And after the last of the `detections`, the curve continues linearly to (recall 1, precision 0)
    instead of dropping to zero, which gives credit for undetected boxes.
    """
    matches = match(detections, ground_truth, best_only=True)
    return _tabulate_scores(matches, ground_truth, class_names, _compute_published_average_precision)


def _bootstrap_detector(
    detections: pd.DataFrame, ground_truth: pd.DataFrame, group_indices: pd.Series, group_weights: np.ndarray
) -> np.ndarray:
    """Return one detector's mAP with shape (resamples, IoU thresholds).

    `group_indices` maps image IDs to columns of `group_weights`, which counts each group in each resample.
    """
    matches = match(detections, ground_truth)
    class_names = select_classes_for_mean(ground_truth["class"].value_counts())
    ap_by_class = []
    for class_name, class_boxes in ground_truth[ground_truth["class"].isin(class_names)].groupby("class"):
        is_in_class = (matches.detections["class"] == class_name).to_numpy()
        is_true_positive = matches.is_true_positive[is_in_class]
        detection_groups = group_indices[matches.detections.photo[is_in_class]].to_numpy()
        ground_truth_counts = group_weights[:, group_indices[class_boxes.photo].to_numpy()].sum(axis=1)
        ap_by_resample = [
            compute_average_precision(is_true_positive, ground_truth_count, weights[detection_groups])
            for weights, ground_truth_count in zip(group_weights, ground_truth_counts, strict=True)
        ]
        ap_by_class.append(ap_by_resample)
    return np.ma.masked_invalid(ap_by_class).mean(axis=0).filled(np.nan)


def bootstrap_scores(
    detections: pd.DataFrame, ground_truth: pd.DataFrame, groups: pd.Series, resample_count: int, seed: int
) -> pd.DataFrame:
    """Return BOOTSTRAP_COLUMNS for `resample_count` cluster-bootstrap resamples, averaged over replications.

    `detections` also has the columns `replication, arm`, and `ground_truth` has `replication`. `groups` maps each test
    image's ID to its group. Groups are sampled with replacement. All arms and replications use the same resamples, so
    differences between arms are paired. The table is empty with fewer than MIN_BOOTSTRAP_GROUP_COUNT groups.
    """
    group_codes, group_names = pd.factorize(groups)
    group_count = len(group_names)
    if group_count < MIN_BOOTSTRAP_GROUP_COUNT:
        return pd.DataFrame(columns=BOOTSTRAP_COLUMNS)
    group_indices = pd.Series(group_codes, groups.index)
    rng = np.random.default_rng(seed)
    group_weights = rng.multinomial(group_count, np.full(group_count, 1 / group_count), resample_count)
    rows = []
    for (replication, arm), arm_detections in detections.groupby(["replication", "arm"], sort=False):
        test_boxes = ground_truth[ground_truth.replication == replication]
        mean_aps = _bootstrap_detector(arm_detections, test_boxes, group_indices, group_weights)
        for resample, ap_by_threshold in enumerate(mean_aps):
            rows.append((resample, arm, ap_by_threshold[0], ap_by_threshold.mean()))
    table = pd.DataFrame(rows, columns=BOOTSTRAP_COLUMNS)
    return table.groupby(["resample", "arm"], sort=False, as_index=False).mean()
