"""Classify species with linear probes on encoder features, to evaluate generated weeds and to find label errors.

`settings` imports this module through `image_quality`, so scikit-learn, SciPy and torch are imported inside functions.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from weedrepro.dataset.annotations import AnnotatedImage, Instance, compute_iou
from weedrepro.generator.options import SITE_MARGIN, EncoderOptions

FOLD_COUNT = 5
SAMPLER_TRIAL_COLUMNS = ["measure", "exact", "fast", "n", "gain", "ci_low", "ci_high"]
MIN_PROBE_SKILL = 0.25  # an informative probe covers this fraction of the distance from chance accuracy to 100%

MIN_LABEL_CHECK_CROP_COUNT = 3  # a class's labels are scored only if the training folds have this many crops of it
DUPLICATE_BOX_IOU = 0.85
MAX_BOX_SIZE_RATIO = 8  # between a box's long side and its class's median
MAX_BOX_ASPECT_RATIO = 12

Classifier = Any  # a fitted scikit-learn classifier


class CropFeatures(NamedTuple):
    """The encoder features, class name and group of each of a set of crops."""

    features: np.ndarray
    classes: np.ndarray
    groups: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence["CropFeatures"]) -> "CropFeatures":
        """Return the crops of all `parts`, in order."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def crop_like_sites(instances: list[Instance]) -> list[np.ndarray]:
    """Return square crops of `instances` at their native resolution, with the margin of a generated patch."""
    crops = []
    for instance in instances:
        long_side_px = max(np.subtract(instance.box[2:], instance.box[:2]))
        crops.append(instance.square(int(long_side_px * (1 + 2 * SITE_MARGIN)) + 1, SITE_MARGIN))
    return crops


def pool_image_embeds(image_embeds: np.ndarray) -> np.ndarray:
    """Average `image_embeds` of shape (images, tokens, width) over the tokens, in float32."""
    return image_embeds.astype(np.float32).mean(axis=1)


def normalize_features(features: np.ndarray) -> np.ndarray:
    """Return `features` with each row scaled to unit L2 norm."""
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def fit_probe(features: np.ndarray, classes: Sequence[str] | np.ndarray) -> Classifier:
    """Fit a class-balanced logistic regression that predicts `classes` from standardized `features`."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classifier = LogisticRegression(class_weight="balanced", max_iter=1000)
    return make_pipeline(StandardScaler(), classifier).fit(features, classes)


class FoldProbe(NamedTuple):
    """A classifier that was fitted without the crops of `test_groups`."""

    classifier: Classifier
    test_groups: np.ndarray

    def is_testable(self, crops: CropFeatures) -> np.ndarray:
        """Return a mask of the `crops` that are in a test group, and of a class that the classifier was fitted on."""
        return np.isin(crops.groups, self.test_groups) & np.isin(crops.classes, self.classifier.classes_)


def fit_fold_probes(
    crops: CropFeatures,
    test_groups_by_fold: Iterable[np.ndarray],
    fit_classifier: Callable[[np.ndarray, np.ndarray], Classifier] = fit_probe,
    min_class_count: int = 1,
) -> Iterator[FoldProbe]:
    """Yield a probe for each of `test_groups_by_fold`, fitted by `fit_classifier` on the `crops` of the other groups.

    A class with fewer than `min_class_count` training crops is omitted. A fold with fewer than two classes is skipped.
    """
    for test_groups in test_groups_by_fold:
        is_train = ~np.isin(crops.groups, test_groups)
        class_names, class_counts = np.unique(crops.classes[is_train], return_counts=True)
        class_names = class_names[class_counts >= min_class_count]
        if len(class_names) > 1:
            is_train &= np.isin(crops.classes, class_names)
            yield FoldProbe(fit_classifier(crops.features[is_train], crops.classes[is_train]), test_groups)


def compute_probe_accuracy(real_crops: CropFeatures, crops_by_arm: Mapping[str, CropFeatures]) -> pd.DataFrame:
    """Return `arm, class, value, n`: the percentage of `crops_by_arm` that probes fitted on `real_crops` get right.

    The class `all` is the mean over classes. Cross-validation is by group, so a crop's probe has seen neither the
    reference of a generated weed nor the same plant in an adjacent video frame.
    """
    groups = np.unique(np.concatenate([real_crops.groups, *(crops.groups for crops in crops_by_arm.values())]))
    test_groups_by_fold = [groups[fold::FOLD_COUNT] for fold in range(FOLD_COUNT)]
    rows = []
    for probe in fit_fold_probes(real_crops, test_groups_by_fold):
        for arm, crops in crops_by_arm.items():
            is_test = probe.is_testable(crops)
            if not is_test.any():
                continue
            predicted_classes = probe.classifier.predict(crops.features[is_test])
            for class_name, predicted_class in zip(crops.classes[is_test], predicted_classes, strict=True):
                rows.append((arm, class_name, 100.0 * (class_name == predicted_class)))
    predictions = pd.DataFrame(rows, columns=["arm", "class", "accuracy"])
    class_table = predictions.groupby(["arm", "class"]).accuracy.agg(value="mean", n="size").reset_index()
    mean_table = class_table.groupby("arm").agg(value=("value", "mean"), n=("n", "sum")).reset_index()
    return pd.concat([class_table, mean_table.assign(**{"class": "all"})], ignore_index=True)


def list_probe_warnings(quality: pd.DataFrame, baseline: str) -> list[str]:
    """Return a warning if the probe cannot classify the real crops of the arm `baseline` in `quality.csv`."""
    baseline_rows = quality[(quality.metric == "probe_accuracy") & (quality.arm == baseline)]
    if baseline_rows.empty:
        return ["The probe needs two classes, each in several groups of images, so it evaluated no generated weed."]
    accuracy = baseline_rows.value[baseline_rows["class"] == "all"].mean()
    chance_accuracy = 100 / (baseline_rows["class"].nunique() - 1)  # `all` is not a class
    if accuracy >= chance_accuracy + MIN_PROBE_SKILL * (100 - chance_accuracy):
        return []
    return [
        f"The probe's accuracy on real crops is only {accuracy:.0f}%, where chance is {chance_accuracy:.0f}%. "
        "So it cannot tell whether the generated weeds resemble their species."
    ]


def compare_samplers(
    patches_by_sampler: list[list[np.ndarray]],
    references: list[Instance],
    real_instances_by_class: dict[str, list[Instance]],
    encoder: EncoderOptions,
    encoder_files: Path,
) -> pd.DataFrame:
    """Return SAMPLER_TRIAL_COLUMNS and `is_worse` for two metrics, in percent, of the fast and the exact sampler.

    `patches_by_sampler` holds the exact and then the fast sampler's patch for each of `references`. The metrics, in
    the features of `encoder`, are the cosine similarity to the reference and the accuracy of a probe fitted on
    `real_instances_by_class`. The fast sampler is worse if the paired 95% interval of its gain is below zero.
    """
    from weedrepro.analysis.comparisons import run_paired_t_test
    from weedrepro.generator.encoders import load_encoder

    image_encoder = load_encoder(encoder, encoder_files)

    def extract_features(images: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [pool_image_embeds(image_embeds) for image_embeds in image_encoder.encode_batches(images)]
        )

    features_by_sampler = [extract_features(patches) for patches in patches_by_sampler]
    reference_features = normalize_features(extract_features(crop_like_sites(references)))
    similarities = [
        100 * (normalize_features(features) * reference_features).sum(axis=1) for features in features_by_sampler
    ]
    values_by_metric = {"likeness to the reference": similarities}
    if len(real_instances_by_class) > 1:
        instances = [instance for members in real_instances_by_class.values() for instance in members]
        probe = fit_probe(extract_features(crop_like_sites(instances)), [instance.class_name for instance in instances])
        expected_classes = [reference.class_name for reference in references]
        accuracies = [100.0 * (probe.predict(features) == expected_classes) for features in features_by_sampler]
        values_by_metric["species named by the probe"] = accuracies
    rows = []
    for metric, (exact, fast) in values_by_metric.items():
        gains = fast - exact
        row = {"measure": metric, "exact": exact.mean(), "fast": fast.mean(), "n": len(gains), "gain": gains.mean()}
        rows.append(row | run_paired_t_test(pd.Series(gains)))
    table = pd.DataFrame(rows, columns=SAMPLER_TRIAL_COLUMNS)
    return table.assign(is_worse=table.ci_high.fillna(table.gain) < 0).round(2)


def _fit_label_probe(features: np.ndarray, classes: np.ndarray) -> Classifier:
    """Fit the logistic regression of `score_label_errors`, whose `features` have unit norm."""
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(alpha=1 / 30, class_weight="balanced", max_iter=500).fit(features, classes)


def _split_groups_into_folds(groups: np.ndarray) -> list[np.ndarray]:
    """Return the test groups of up to FOLD_COUNT folds of similar size. `groups` has an entry per crop."""
    from sklearn.model_selection import GroupKFold

    fold_count = min(FOLD_COUNT, len(set(groups)))
    if fold_count < 2:
        return []
    return [np.unique(groups[test_rows]) for _, test_rows in GroupKFold(fold_count).split(groups, groups=groups)]


def score_label_errors(features: np.ndarray, classes: Sequence[str], groups: Sequence[str]) -> pd.DataFrame:
    """Return, for each crop, the most probable class other than its label (`looks_like`), and a score (`doubt`).

    The score is P(looks_like) / (P(looks_like) + P(label)), from a probe that predicts `classes` from `features` and
    is cross-validated by `groups`. It is NaN if the other groups have too few crops of the class.
    """
    from sklearn.preprocessing import StandardScaler, normalize

    unit_features = normalize(StandardScaler().fit_transform(features))
    crops = CropFeatures(unit_features, np.array(classes, str), np.array(groups, str))
    alternative_classes = np.full(len(classes), "", object)
    error_scores = np.full(len(classes), np.nan)
    test_groups_by_fold = _split_groups_into_folds(crops.groups)
    for probe in fit_fold_probes(crops, test_groups_by_fold, _fit_label_probe, MIN_LABEL_CHECK_CROP_COUNT):
        is_test = probe.is_testable(crops)
        if not is_test.any():
            continue
        probabilities = probe.classifier.predict_proba(crops.features[is_test])
        is_label = probe.classifier.classes_ == crops.classes[is_test, None]
        other_probabilities = np.where(is_label, 0, probabilities)
        alternative_probabilities = other_probabilities.max(axis=1)
        alternative_classes[is_test] = probe.classifier.classes_[other_probabilities.argmax(axis=1)]
        error_scores[is_test] = alternative_probabilities / (alternative_probabilities + probabilities[is_label])
    return pd.DataFrame({"looks_like": alternative_classes, "doubt": error_scores})


def _describe_duplicate_boxes(image: AnnotatedImage) -> Iterator[str]:
    """Yield, for each box of `image`, a description of its first duplicate, or an empty string."""
    boxes_xyxy = image.boxes_xyxy
    for index, box_xyxy in enumerate(boxes_xyxy):
        is_duplicate = compute_iou(box_xyxy[None], boxes_xyxy)[0] >= DUPLICATE_BOX_IOU
        is_duplicate[index] = False
        yield f"boxed twice, also as {image.classes[is_duplicate.argmax()]}" if is_duplicate.any() else ""


def find_box_issues(images: Sequence[AnnotatedImage]) -> list[str]:
    """Return, for each box of `images`, whether it is a duplicate, a sliver or a size outlier, or an empty string."""
    relative_sizes_wh = np.concatenate(
        [np.ptp(image.boxes_xyxy.reshape(-1, 2, 2), axis=1) / max(image.size_wh) for image in images]
    )
    long_sides = relative_sizes_wh.max(axis=1)
    is_sliver = long_sides > MAX_BOX_ASPECT_RATIO * relative_sizes_wh.min(axis=1)
    log_sizes = pd.Series(np.log(long_sides))
    by_class = log_sizes.groupby(np.array([class_name for image in images for class_name in image.classes]))
    medians = by_class.transform("quantile", 0.5)
    interquartile_ranges = by_class.transform("quantile", 0.75) - by_class.transform("quantile", 0.25)
    # A class whose sizes vary widely gets a wider tolerance.
    tolerances = np.maximum(np.log(MAX_BOX_SIZE_RATIO), 3 * interquartile_ranges)
    shape_issues = np.select(
        [is_sliver, log_sizes > medians + tolerances, log_sizes < medians - tolerances],
        ["a sliver", "far larger than the others of its class", "far smaller than the others of its class"],
        "",
    )
    duplicate_issues = (issue for image in images for issue in _describe_duplicate_boxes(image))
    return [duplicate or str(shape) for duplicate, shape in zip(duplicate_issues, shape_issues, strict=True)]
