"""Compute the values for a run's prose, and render it: abstract, methods, advice, notes and model card.

The wording is in `templates/`. All but the model card is plain text, which the caller must escape.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from weedrepro.analysis.comparisons import BASELINE, METRICS, UNDECIDED, compute_gains, totals
from weedrepro.analysis.detection_errors import MIN_CONVERGED_AP50, compute_count_errors, find_failed_detectors
from weedrepro.analysis.image_quality import list_site_size_warnings
from weedrepro.analysis.inference import (
    TARGET_POWER,
    estimate_required_replications,
    has_fixed_test_split,
    project_overlap_covariance,
)
from weedrepro.analysis.probe import list_probe_warnings
from weedrepro.dataset.annotations import AnnotatedImage
from weedrepro.dataset.audit import MIN_TEST_BOX_COUNT, is_too_rare
from weedrepro.dataset.writing import flag_synthetic_boxes
from weedrepro.detector.options import COUNTING_NMS_IOU, EXPORT_FORMAT, MAX_DETECTIONS, MIN_DECODED_IMAGE_PX
from weedrepro.report import render_lines, render_markdown, render_text
from weedrepro.report.run_data import (
    DataMismatch,
    RunData,
    build_run_design,
    compare_paired_runs,
    compute_mean_seconds,
    find_rare_classes,
    has_scorable_class,
    have_common_arm,
    have_same_splits,
    matches_paper_experiment,
    rank_arms_by_score,
    recommend_arm,
    select_planned_comparisons,
)
from weedrepro.report.tables import build_score_table, build_verdict_table, build_weed_mean_table, format_interval
from weedrepro.synthesis.options import REJECTED_LABEL_SOURCES
from weedrepro.workflow.migrations import get_retired_settings
from weedrepro.workflow.record import get_result_names, versions
from weedrepro.workflow.variants import list_run_differences


class Paragraph(NamedTuple):
    """A paragraph whose `headline`, if it has one, is shown in bold before its `body`."""

    headline: str
    body: str


# Verdicts and the recommendation


def _list_gains(data: RunData) -> list[dict[str, Any]]:
    """Return the planned comparisons in `data`, with the arm's `label` and the `interval` as text (or None)."""
    gains = []
    for row in select_planned_comparisons(data).to_dict("records"):
        low = row["ci_low_corrected"]
        interval = None if pd.isna(low) else format_interval(low, row["ci_high_corrected"])
        label = data.labels[row["arm"]]
        gains.append(
            {"arm": row["arm"], "label": label, "gain": row["gain"], "interval": interval, "verdict": row["verdict"]}
        )
    return gains


def _describe_gain(data: RunData, arm: str) -> str:
    """Return the gain of `arm` in `data` and what it means, or an empty string if it has no verdict."""
    gains = [gain for gain in _list_gains(data) if gain["arm"] == arm]
    return render_text("verdicts", "gain", comparison=gains[0]) if gains else ""


def describe_verdict_scope(data: RunData) -> str:
    """Return what the verdicts of the run `data` apply to, and what they do not."""
    repeats_test_split = data.splits.replication.max() > 1 and has_fixed_test_split(data.splits)
    return render_text("verdicts", "scope", repeats_test_split=repeats_test_split)


def describe_failed_detectors(data: RunData, arms: Collection[str] | None = None) -> list[str]:
    """Return a warning for each of `arms` (default: all in `data`) with a detector that failed to converge."""
    return [
        render_text(
            "notes", "failed_detector", label=data.labels[arm], replications=replications, min_map=MIN_CONVERGED_AP50
        )
        for arm, replications in find_failed_detectors(data.scores).items()
        if arms is None or arm in arms
    ]


def _describe_rare_classes(data: RunData) -> str:
    """Return how rare classes in `data` limit the recommendation, or an empty string if there are none."""
    return render_text(
        "notes",
        "rare_classes",
        class_names=find_rare_classes(data),
        has_scorable_class=has_scorable_class(data),
        min_box_count=MIN_TEST_BOX_COUNT,
    )


def _describe_choice(data: RunData) -> Paragraph:
    """Return the arm that the run `data` recommends, and the reason."""
    arm = recommend_arm(data)
    failures = describe_failed_detectors(data, [arm])
    headline = render_text("verdicts", "choice", arm=arm, label=data.labels[arm], has_failed=bool(failures))
    if failures:
        return Paragraph(headline, failures[0])
    if not has_scorable_class(data):
        return Paragraph(headline, _describe_rare_classes(data))
    means = rank_arms_by_score(data)
    reason = render_text(
        "verdicts",
        "choice_reason",
        arm=arm,
        best_arm=str(means.index[0]),
        labels=dict(data.labels),
        means=means.to_dict(),
        minutes=(compute_mean_seconds(data) / 60).to_dict(),
        replication_count=data.scores.replication.nunique(),
        has_one_test_split=has_fixed_test_split(data.splits),
        verdict=select_planned_comparisons(data).set_index("arm").verdict.get(arm),
        rare_class_note=_describe_rare_classes(data),
    )
    return Paragraph(headline, reason)


def describe_recommendation(data: RunData) -> str:
    """Return the arm that the run `data` recommends, with the reason, its gain and its cost."""
    arm = recommend_arm(data)
    lines = list(_describe_choice(data))
    if describe_failed_detectors(data, [arm]) or not has_scorable_class(data):
        return "\n".join(lines)
    if gain_description := _describe_gain(data, arm):
        lines.append(gain_description)
    minutes = compute_mean_seconds(data) / 60
    if arm in minutes and arm == rank_arms_by_score(data).index[0]:  # otherwise the reason has given the cost
        baseline_minutes = minutes.get(BASELINE) if arm != BASELINE else None
        lines.append(render_text("verdicts", "cost", minutes=minutes[arm], baseline_minutes=baseline_minutes))
    if not select_planned_comparisons(data).empty:
        lines.append(describe_verdict_scope(data))
    return "\n".join(lines)


def _estimate_extension_minutes(data: RunData, replication_count: float) -> float:
    """Return the wall time to extend the run `data` to `replication_count` replications on its own machine."""
    finished_count = data.scores.replication.max()
    stage_seconds = data.record["seconds"]
    total_seconds = sum(seconds for stage, seconds in stage_seconds.items() if stage not in ("dataset", "embedding"))
    hardware = data.record.get("hardware", {})
    worker_count = data.settings.compute.workers or len(hardware.get("gpus", [])) or hardware.get("cores", 1)
    return float(total_seconds / finished_count * (replication_count - finished_count) / worker_count / 60)


def describe_required_replications(data: RunData) -> str:
    """Return what it would take to decide the undecided arms in `data`, or an empty string if there are none."""
    comparisons = select_planned_comparisons(data)
    undecided_arms = set(comparisons.arm[comparisons.verdict == UNDECIDED])
    if not undecided_arms:
        return ""
    gains = compute_gains(totals(data.scores, METRICS[0]), BASELINE).dropna(axis=1)
    if gains.empty:
        return ""
    group_count = data.splits.group.nunique()
    fold_count = min(data.settings.split.folds_per_repeat, group_count)
    min_effect_size = data.settings.gain_that_matters
    longest_run = project_overlap_covariance(data.splits, fold_count)
    required_counts = estimate_required_replications(
        gains.to_numpy(), build_run_design(data), longest_run, fold_count, min_effect_size
    )
    labels_by_count: dict[float, list[str]] = {}
    for arm, count in zip(gains, required_counts, strict=True):
        if arm in undecided_arms:
            labels_by_count.setdefault(count, []).append(data.labels[str(arm)])
    feasible_counts = sorted(count for count in labels_by_count if np.isfinite(count))
    lines = render_lines(
        "verdicts",
        "required_replications",
        plans=[(labels_by_count[count], count, _estimate_extension_minutes(data, count)) for count in feasible_counts],
        infeasible_labels=labels_by_count.get(np.inf, []),
        power=TARGET_POWER,
        min_effect_size=min_effect_size,
        max_replication_count=len(longest_run),
        group_count=group_count,
        has_one_test_split=has_fixed_test_split(data.splits),
        replication_count=len(gains),
        fold_count=fold_count,
    )
    return "\n".join(lines)


# The abstract and the methods


def _describe_dataset(data: RunData) -> str:
    return render_text(
        "abstract",
        "dataset",
        name=data.settings.data_name,
        image_count=data.splits.photo.nunique(),
        class_count=len(data.classes),
    )


def _list_scored_labels(data: RunData) -> list[str]:
    return [data.labels[arm] for arm in data.scores.arm.unique()]


def _describe_findings(data: RunData) -> Paragraph:
    """Return the gains in `data` of the generated arms and of the best other arm."""
    gains = _list_gains(data)
    generated_gains = [gain for gain in gains if gain["arm"] in data.settings.synthetic_arms]
    other_gains = [gain for gain in gains if gain["arm"] not in data.settings.synthetic_arms]
    headline = render_text("verdicts", "headline", verdicts=sorted({gain["verdict"] for gain in generated_gains}))
    body = render_text(
        "abstract",
        "findings",
        baseline_score=totals(data.scores, METRICS[0]).mean().get(BASELINE),
        generated_gains=generated_gains,
        best_other_gain=max(other_gains, key=lambda gain: gain["gain"], default=None),
    )
    return Paragraph(headline, body)


def compose_abstract(data: RunData) -> list[Paragraph]:
    """Return the abstract of the run `data`: the experiment, the findings, the recommendation and the limitations."""
    experiment = render_text(
        "abstract",
        "experiment",
        dataset_description=_describe_dataset(data),
        arm_labels=_list_scored_labels(data),
        replication_count=data.scores.replication.nunique(),
    )
    limitations = render_text(
        "abstract",
        "limitations",
        is_paper_experiment=matches_paper_experiment(data),
        uses_compact_generator=bool(data.settings.synthetic_arms) and data.settings.base.model == "starter",
    )
    return [Paragraph("", experiment), _describe_findings(data), _describe_choice(data), Paragraph("", limitations)]


def _describe_splits(data: RunData) -> str:
    replication_count = data.scores.replication.nunique()
    group_count = data.splits.group.nunique()
    return render_text(
        "abstract",
        "splits",
        replication_count=replication_count,
        mean_sizes=(data.splits.groupby("split").size() / replication_count).to_dict(),
        group_count=group_count,
        is_grouped=data.settings.split.keep_groups and group_count < data.splits.photo.nunique(),
        has_one_test_split=has_fixed_test_split(data.splits),
        uses_folds=data.settings.split.folds,
    )


def _describe_generator(data: RunData) -> str:
    """Return how the run `data` generated weeds, or an empty string if it did not."""
    settings = data.settings
    if not settings.synthetic_arms:
        return ""
    return render_text(
        "abstract",
        "generator",
        settings=settings,
        base_name=Path(settings.base.model).name,
        encoder_labels=[settings.encoders[name].label for name in settings.synthetic_arms.values()],
        fast_sampler=settings.planned_sampler,
    )


def describe_methods(data: RunData) -> str:
    """Return a methods paragraph for a paper that uses the run `data`."""
    return render_text(
        "abstract",
        "methods",
        versions=data.record["versions"],
        origin=data.origin,
        dataset_description=_describe_dataset(data),
        max_image_px=data.max_image_px,
        split_description=_describe_splits(data),
        arm_labels=_list_scored_labels(data),
        generator_description=_describe_generator(data),
        initial_weights=Path(data.settings.detector.start).name,
        detector=data.detector_hyperparameters,
        has_tests=select_planned_comparisons(data).p_corrected.notna().any(),
        verdict_scope=describe_verdict_scope(data),
    )


# The summary and its notes


def list_site_warnings(data: RunData) -> list[str]:
    """Return a warning for each class in `data` whose planned sites differ in size from its real instances."""
    return list(list_site_size_warnings(data.read("site_sizes"))) if data.has("site_sizes") else []


def list_quality_warnings(data: RunData) -> list[str]:
    """Return the reasons, if any, to distrust the species probe of the run `data`."""
    return list_probe_warnings(data.read("quality"), BASELINE) if data.has("quality") else []


def describe_retired_settings(data: RunData) -> str:
    """Return a sentence if the run `data` trained Fresh paste with settings that no longer exist, else ""."""
    retired_settings = get_retired_settings(data.record)
    assignments = [f"{name}={value}" for name, value in retired_settings.items()]
    return render_text("notes", "retired_settings", assignments=assignments)


def _list_data_notes(data: RunData) -> list[str]:
    """Return the notes on leaked test images, the fast sampler and failed patches in `data`."""
    notes = []
    if data.has("near_duplicates"):
        leaks = data.read("near_duplicates")
        notes.append(render_text("notes", "near_duplicates", fraction=leaks.leaking.sum() / leaks.photos.sum()))
    if data.has("sampler_trial"):
        is_worse = data.read("sampler_trial").groupby(["replication", "arm"]).is_worse.any()
        notes.append(render_text("notes", "fast_sampler", pass_count=(~is_worse).sum(), trial_count=len(is_worse)))
    failed_count = data.read("instances").get("failed", pd.Series()).sum() if data.has("instances") else 0
    if failed_count:
        notes.append(render_text("notes", "failed_patches", count=failed_count, action=data.settings.labels.rejected))
    return notes


def _list_provenance_notes(data: RunData) -> list[str]:
    """Return the notes on how the results in `data` were produced."""
    stages = data.record["stages"]
    detection_stage = stages.get("detection", {})
    matched_arms = [key.arm for key in get_result_names(detection_stage) if key.kind == "matched_sites"]
    is_match_ambiguous = matched_arms and len(data.settings.synthetic_arms) > 1
    return render_lines(
        "notes",
        "provenance",
        labels=dict(data.labels),
        matched_arm=matched_arms[0] if is_match_ambiguous else None,
        is_outdated=detection_stage.get("outdated"),
        resumed_jobs=[f"{name} {key}" for name, stage in stages.items() for key in stage.get("resumed", [])],
        retired_settings_note=describe_retired_settings(data),
        kept_jobs=data.settings.keep,
    )


def list_score_notes(data: RunData) -> list[str]:
    """Return the caveats that a reader of the scores in `data` should know."""
    notes = []
    if data.crops:
        weed_means = build_weed_mean_table(data).iloc[-1]
        notes.append(render_text("notes", "weed_means", crops=data.crops, means=list(weed_means.items())))
    if find_rare_classes(data):
        notes.append(_describe_rare_classes(data))
    notes += describe_failed_detectors(data)
    notes += list_site_warnings(data)
    notes += list_quality_warnings(data)
    notes += _list_data_notes(data)
    notes += _list_provenance_notes(data)
    return notes


def summarize_scores(data: RunData) -> str:
    """Return the mean score and verdict of each arm in `data`, followed by the notes."""
    initial_weights = Path(data.settings.detector.start).name
    lines = [render_text("notes", "summary_heading", origin=data.origin, initial_weights=initial_weights)]
    verdicts = build_verdict_table(data)
    for arm, mean in totals(data.scores, METRICS[0]).mean().items():
        label = data.labels[str(arm)]
        verdict = f" ({verdicts.gain[label]}: {verdicts.verdict[label]})" if label in verdicts.index else ""
        lines.append(f"  {label}: {mean:.1f}{verdict}")
    return "\n".join([*lines, *list_score_notes(data)])


# A variant and its parent


def _describe_paired_changes(parent: RunData, variant: RunData, mismatch: DataMismatch | None) -> list[str]:
    """Return a line for each arm that differs between `parent` and `variant`, and one for all that do not."""
    comparisons = compare_paired_runs(parent, variant, mismatch)
    is_identical = comparisons.verdict == "identical"
    index = ["arm", "class", "replication"]
    score_changes = variant.scores.set_index(index)[METRICS[0]] - parent.scores.set_index(index)[METRICS[0]]
    train_box_counts = variant.read("classes").query("split == 'train'").groupby("class").boxes.mean()
    lines = []
    for row in comparisons[~is_identical].to_dict("records"):
        class_changes = score_changes[row["arm"]].drop("all", level="class").dropna().groupby("class").mean()
        class_name = class_changes.abs().idxmax()
        line = render_text(
            "variant",
            "changed_arm",
            label=variant.labels[row["arm"]],
            gain=row["gain"],
            interval=None if pd.isna(row["ci_low"]) else format_interval(row["ci_low"], row["ci_high"]),
            verdict=row["verdict"],
            class_name=class_name,
            class_change=class_changes[class_name],
            box_count=train_box_counts[class_name],
        )
        lines.append(line)
    if is_identical.any():
        labels = [variant.labels[arm] for arm in comparisons.arm[is_identical]]
        lines.append(render_text("variant", "identical_arms", labels=labels))
    return [f"  {line}" for line in lines]


def _compute_generator_metrics(data: RunData, replication_count: int) -> dict[str, float]:
    """Return the percentages in `data` that first show a change to the generator or to the labels.

    Only the first `replication_count` replications count.
    """
    metrics = {}
    if data.has("quality"):
        rows = data.read("quality").query("metric == 'probe_accuracy' and `class` == 'all'")
        rows = rows[(rows.arm != BASELINE) & (rows.replication <= replication_count)]
        metrics["probe_accuracy"] = rows.value.mean()
    if data.has("instances"):
        instances = data.read("instances")
        label_sources = instances.label_source[instances.replication <= replication_count]
        metrics["rejection_rate"] = 100 * label_sources.isin(REJECTED_LABEL_SOURCES).mean()
    return metrics


def _describe_generator_changes(parent: RunData, variant: RunData) -> list[str]:
    """Return a line for each generator metric that differs between `parent` and `variant` at one decimal."""
    replication_count = min(variant.settings.replications, parent.settings.replications)
    parent_metrics = _compute_generator_metrics(parent, replication_count)
    return [
        render_text("variant", "changed_metric", metric=metric, before=parent_metrics[metric], after=value)
        for metric, value in _compute_generator_metrics(variant, replication_count).items()
        if metric in parent_metrics and abs(round(value, 1) - round(parent_metrics[metric], 1)) > 0
    ]


def describe_variant(variant: RunData, parent: RunData | None, mismatch: DataMismatch | None) -> str:
    """Return the effect of the changes from `parent` to `variant`, or an empty string for a run that is no variant.

    `parent` is None if it has no scores. `mismatch` says how the two runs' data differ.
    """
    if parent is None:
        return render_text("variant", "missing_parent", parent_name=variant.record["parent"])
    names = {"parent_name": parent.folder.name, "changes": list_run_differences(variant.record, parent.record)}
    if mismatch and mismatch.is_confirmed:
        return "\n".join(render_lines("variant", "different_data", detail=mismatch.detail, **names))
    is_paired = have_common_arm(parent, variant) and have_same_splits(parent, variant)
    lines = [render_text("variant", "introduction", is_paired=is_paired, **names)]
    if is_paired:
        lines += _describe_paired_changes(parent, variant, mismatch)
    elif have_common_arm(parent, variant):
        changes = totals(variant.scores, METRICS[0]).mean() - totals(parent.scores, METRICS[0]).mean()
        lines.append(render_text("variant", "different_splits", mean_change=changes.dropna().mean()))
    else:
        lines.append(render_text("variant", "no_common_arm"))
    if mismatch:
        lines.append(render_text("variant", "unverified_data", detail=mismatch.detail))
    return "\n".join([*lines, *_describe_generator_changes(parent, variant)])


# The model card of an export


class ExportContents(NamedTuple):
    """What an export contains, and how well its detector counts."""

    arm: str  # of the detector
    is_recommended: bool
    is_final: bool  # the detector was retrained on all images
    thresholds: pd.Series  # each replication's confidence threshold for counting
    counts: pd.DataFrame  # replication, photo, class, true, counted
    images_arm: str | None  # the arm that inserted weeds into the training images
    real_images: list[AnnotatedImage]  # the training images without inserted weeds
    training_images: list[AnnotatedImage]
    copy_count: int

    @property
    def confidence_threshold(self) -> float:
        """The exported detector's threshold: the first replication's, or the median for a retrained detector."""
        return float(self.thresholds.median() if self.is_final else self.thresholds.iloc[0])


def _measure_counting_errors(counts: pd.DataFrame) -> tuple[float, ...] | None:
    """Return the percent errors of `counts` in the class totals and per image, or None if there is no true plant."""
    return (
        tuple(compute_count_errors(counts.set_index(["replication", "photo", "class"]))) if counts.true.sum() else None
    )


def _summarize_counts(data: RunData, counts: pd.DataFrame, is_exported_detector: bool) -> Mapping[str, Any]:
    """Return the errors and class totals of `counts`: one column of the model card's counting results."""
    is_crop = counts["class"].isin(data.crops)
    class_totals = counts.groupby("class")[["true", "counted"]].sum().reindex(data.classes, fill_value=0)
    class_totals["is_rare"] = is_too_rare(class_totals.true / max(counts.replication.nunique(), 1))
    return {
        "is_exported_detector": is_exported_detector,
        "weed_errors": _measure_counting_errors(counts[~is_crop]),
        "crop_errors": _measure_counting_errors(counts[is_crop]),
        "class_totals": class_totals.to_dict("index"),
        "has_rare_class": class_totals.is_rare.any(),
    }


def write_card(path: Path, data: RunData, export: ExportContents) -> None:
    """Write the model card of `export`, which comes from the run `data`, to `path` as Markdown."""
    count_summaries = []
    if not export.is_final:
        count_summaries.append(_summarize_counts(data, export.counts[export.counts.replication == 1], True))
    if export.is_final or len(export.thresholds) > 1:
        count_summaries.append(_summarize_counts(data, export.counts, False))
    real_boxes = {image.name: image.boxes for image in export.real_images}
    inserted_count = 0
    if export.images_arm:
        inserted_count = sum(sum(flag_synthetic_boxes(image, real_boxes)) for image in export.training_images)
    imgsz = data.detector_hyperparameters.imgsz
    card = render_markdown(
        "model_card.md.jinja",
        export=export,
        export_format=EXPORT_FORMAT,
        origin=data.origin,
        classes=data.classes,
        crops=data.crops,
        imgsz=imgsz,
        nms_iou=COUNTING_NMS_IOU,
        max_detections=MAX_DETECTIONS,
        reduced_decoding_px=2 * max(MIN_DECODED_IMAGE_PX, imgsz),
        count_summaries=count_summaries,
        label=data.labels[export.arm],
        scores=totals(data.scores, METRICS[0])[export.arm],
        gain_description=_describe_gain(data, export.arm),
        rare_class_note=_describe_rare_classes(data),
        failure_warnings=describe_failed_detectors(data, [export.arm]),
        score_table=build_score_table(data, METRICS[0]).markdown().rstrip(),
        export_image_px=max(max(image.size_wh) for image in export.real_images),
        run_image_px=data.max_image_px,
        images_arm=data.describe_arm(export.images_arm) if export.images_arm else None,
        is_images_arm_scored=export.images_arm in set(data.scores.arm),
        inserted_count=inserted_count,
        run_version=data.record["versions"]["weedrepro"],
        current_version=versions()["weedrepro"],
        retired_settings_note=describe_retired_settings(data),
    )
    path.write_text(card, encoding="utf-8")
