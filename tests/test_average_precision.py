"""Box matching, COCO's AP, the paper's AP and the bootstrap."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from weedrepro.analysis.average_precision import (
    UNMATCHED,
    bootstrap_scores,
    compute_average_precision,
    match,
    match_boxes_greedily,
    score_as_published,
    score_detections,
)
from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage
from weedrepro.dataset.audit import find_rare_classes

IMAGE_COUNT = 12


def sample_boxes(seed):
    """Return detections that are shifted, duplicated, misclassified or missing, and their ground truth."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (60, 2))
    ground_truth = pd.DataFrame(np.c_[corners, corners + rng.uniform(15, 50, (60, 2))], columns=BOX_COLUMNS)
    ground_truth["photo"] = rng.integers(IMAGE_COUNT, size=60)
    ground_truth["class"] = rng.integers(3, size=60)
    detections = ground_truth.sample(120, replace=True, random_state=seed).reset_index(drop=True)
    detections[BOX_COLUMNS] += rng.normal(0, 2.5, (120, 4))
    detections["class"] = np.where(rng.random(120) < 0.2, rng.integers(4, size=120), detections["class"])
    detections["confidence"] = rng.random(120)
    return detections, ground_truth


def build_coco_annotations(boxes):
    annotations = []
    for annotation_id, row in enumerate(boxes.to_dict("records"), 1):
        width = row["x1"] - row["x0"]
        height = row["y1"] - row["y0"]
        annotation = {
            "id": annotation_id,
            "image_id": row["photo"],
            "category_id": row["class"],
            "bbox": [row["x0"], row["y0"], width, height],
            "area": width * height,
            "iscrowd": 0,
            "score": row.get("confidence"),
        }
        annotations.append(annotation)
    return annotations


def score_with_pycocotools(detections, ground_truth):
    """Return mAP@50 and mAP@50:95, in percent."""
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(IMAGE_COUNT)],
        "categories": [{"id": category_id} for category_id in range(4)],
        "annotations": build_coco_annotations(ground_truth),
    }
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(build_coco_annotations(detections)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[1], 100 * evaluation.stats[0]


@pytest.mark.parametrize(
    ("ious", "best_only", "expected"),
    [
        ([[0.9, 0.6], [0.8, 0.7]], False, [[0, 0], [1, UNMATCHED]]),
        ([[0.9, 0.6], [0.8, 0.7]], True, [[0, 0], [UNMATCHED, UNMATCHED]]),
        ([[0.6], [0.9]], False, [[0, UNMATCHED], [UNMATCHED, 0]]),
        ([[]], False, [[UNMATCHED, UNMATCHED]]),
    ],
    ids=["second-best box", "best box only", "independent thresholds", "no ground truth"],
)
def test_match_boxes_greedily_assigns_each_box_once(ious, best_only, expected):
    assert match_boxes_greedily(np.array(ious), np.array([0.5, 0.75]), best_only=best_only).tolist() == expected


@given(st.integers(0, 9999))
def test_map_equals_pycocotools(seed):
    detections, ground_truth = sample_boxes(seed)
    assume(ground_truth["class"].value_counts().min() >= 10)  # pycocotools also averages over rare classes
    scores = score_detections(detections, ground_truth, range(4)).set_index("class")
    assert tuple(scores.loc["all"]) == pytest.approx(score_with_pycocotools(detections, ground_truth), abs=1e-6)
    assert scores.loc[3].isna().all()  # detected, but absent from the ground truth


def test_ap_is_zero_without_detections():
    detections, ground_truth = sample_boxes(0)
    assert score_detections(detections[:0], ground_truth, range(3)).ap50_95.tolist() == [0, 0, 0, 0]


def test_weight_of_two_equals_duplicating_the_image():
    def duplicate_first_images(boxes):
        duplicates = boxes[boxes.photo < 5]
        return pd.concat([boxes, duplicates.assign(photo=duplicates.photo + 100)])

    detections, ground_truth = (boxes[boxes["class"] == 0] for boxes in sample_boxes(3))
    matches = match(detections, ground_truth)
    weights = 1 + (matches.detections.photo < 5).to_numpy()
    duplicated_ground_truth = duplicate_first_images(ground_truth)
    weighted_ap = compute_average_precision(matches.is_true_positive, len(duplicated_ground_truth), weights)
    expected = score_detections(duplicate_first_images(detections), duplicated_ground_truth, [0])
    assert weighted_ap.mean() == pytest.approx(expected.ap50_95[0])


def test_bootstrap_is_paired_and_requires_ten_groups():
    detections, ground_truth = sample_boxes(0)
    detections = pd.concat([detections.assign(replication=1, arm=arm) for arm in "ab"])
    ground_truth = ground_truth.assign(replication=1)
    groups = pd.Series(range(IMAGE_COUNT))
    bootstrap = bootstrap_scores(detections, ground_truth, groups, 50, seed=0)
    scores_by_arm = bootstrap.pivot(index="resample", columns="arm", values="ap50_95")
    assert scores_by_arm.a.equals(scores_by_arm.b)
    assert scores_by_arm.a.std() > 1
    assert bootstrap_scores(detections, ground_truth, groups % 9, 50, seed=0).empty


def test_published_ap_gives_credit_for_undetected_boxes():
    _, ground_truth = sample_boxes(0)
    ground_truth = ground_truth[:2].assign(photo=[0, 1], **{"class": 0})
    detections = ground_truth[:1].assign(confidence=0.9)
    # At recall 0.5 and precision 1, COCO credits 51 of 101 points. The paper adds a triangle of area 0.25.
    assert score_detections(detections, ground_truth, [0]).ap50[0] == pytest.approx(100 * 51 / 101)
    assert score_as_published(detections, ground_truth, [0]).ap50[0] == pytest.approx(75)


@pytest.mark.parametrize(("box_count", "expected_mean"), [(8, 100), (9, 100), (10, 50)])
def test_mean_and_bootstrap_exclude_the_classes_that_check_calls_rare(box_count, expected_mean):
    rows = [(index, name, 0, 0, 9, 9) for name, count in (("dock", 30), ("rye", box_count)) for index in range(count)]
    ground_truth = pd.DataFrame(rows, columns=["photo", "class", *BOX_COLUMNS]).assign(replication=1)
    detections = ground_truth[ground_truth["class"] == "dock"].assign(confidence=0.9, arm="real")
    assert score_detections(detections, ground_truth, ["dock", "rye"]).ap50_95.iloc[-1] == expected_mean
    assert bootstrap_scores(detections, ground_truth, pd.Series(range(30)), 5, seed=0).ap50_95.median() == expected_mean
    image = AnnotatedImage("a.jpg", None, (9, 9), ((0, 0, 9, 9),) * box_count, ("rye",) * box_count)
    rare_classes = find_rare_classes([image] * 5, "abcde")  # a test split gets one of the five images
    assert ("rye" in rare_classes) == (expected_mean == 100)
