"""Notebook 06, second half: count the plants in the test images as `weedrepro predict` does, and analyze the errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from weedrepro.analysis.comparisons import BASELINE, METRICS
from weedrepro.analysis.detection_errors import (
    CONFIDENCE_THRESHOLDS,
    compute_confusion,
    count_instances,
    score_by_directory,
    select_counting_threshold,
    summarize_weed_recall,
    tabulate_precision_recall,
)
from weedrepro.dataset.annotations import AnnotatedImage, list_class_names
from weedrepro.dataset.audit import box_table
from weedrepro.dataset.image_io import ImageFile
from weedrepro.plots.charts import plot_confusion_matrices
from weedrepro.plots.style import Plot
from weedrepro.stages.dataset import Split, all_photos, photos_of, strip_annotations
from weedrepro.stages.detection import count_plants, get_results_by_arm
from weedrepro.stages.results import Results
from weedrepro.stages.run_state import Run
from weedrepro.stages.scale import hyperparameters
from weedrepro.utils.io import read_csv, write_csv
from weedrepro.workflow.record import Key, concat_result_tables
from weedrepro.workflow.store import Job, StoredResult


def judge_counts(
    output_directory: Path,
    *,
    validation_result: Path,
    test_result: Path,
    validation_images: list[AnnotatedImage],
    test_images: list[AnnotatedImage],
) -> None:
    """Select the confidence threshold on `validation_images`, and evaluate counting with it on `test_images`.

    `validation_result` and `test_result` are the directories that hold the `detections.csv` of those images.
    """
    threshold = select_counting_threshold(read_csv(validation_result / "detections.csv"), box_table(validation_images))
    detections = read_csv(test_result / "detections.csv").query("confidence > @threshold")
    ground_truth = box_table(test_images)
    write_csv(pd.DataFrame({"threshold": [threshold]}), output_directory / "threshold.csv")
    write_csv(count_instances(detections, ground_truth).reset_index(), output_directory / "counts.csv")
    write_csv(
        compute_confusion(detections, ground_truth).assign(threshold=threshold), output_directory / "confusion.csv"
    )


def score_folders(
    output_directory: Path, *, test_result: Path, test_images: list[AnnotatedImage], classes: list[str]
) -> None:
    """Score the detections in the directory `test_result` for each subdirectory of `test_images`."""
    table = score_by_directory(read_csv(test_result / "detections.csv"), box_table(test_images), classes)
    write_csv(table.round(3), output_directory / "folder_scores.csv")


def create_counting_job(
    run: Run, replication: int, detector: StoredResult, originals: Mapping[str, ImageFile] = {}
) -> Job:
    """Return the job that evaluates how well `detector` counts the held-out plants of `replication`.

    `originals` maps image IDs to files to use in place of the downscaled images of `run`.
    """
    image_px = hyperparameters(run.settings, run.numbers).imgsz
    min_confidence = float(CONFIDENCE_THRESHOLDS[0])

    def create_detection_job(split: Split) -> Job:
        downscaled_images = strip_annotations(photos_of(run, replication, split))
        images = [replace(image, file=originals.get(image.name, image.file)) for image in downscaled_images]
        return run.create_job(
            count_plants, detector=detector, images=images, image_px=image_px, confidence=min_confidence
        )

    return run.create_job(
        judge_counts,
        validation_result=create_detection_job("validation"),
        test_result=create_detection_job("test"),
        validation_images=photos_of(run, replication, "validation"),
        test_images=photos_of(run, replication, "test"),
    )


def examine_all(run: Run) -> "Failures":
    """Analyze the errors of two arms of `run`: the baseline, and the recommended arm or else the best other one."""
    results = Results.of(run.folder)
    candidate_arms = [arm for arm in (results.recommended, *results.ranked_means.index) if arm != BASELINE]
    examined_arms = {BASELINE, *candidate_arms[:1]}
    test_results = get_results_by_arm(run, "test")
    jobs = {}
    for (replication, arm), detector in get_results_by_arm(run, "detector").items():
        if arm not in examined_arms:
            continue
        jobs[Key("counts", replication, arm)] = create_counting_job(run, replication, detector)
        jobs[Key("folders", replication, arm)] = run.create_job(
            score_folders,
            test_result=test_results[replication, arm],
            test_images=photos_of(run, replication, "test"),
            classes=list_class_names(all_photos(run)),
        )
    run.compute([dependency for job in jobs.values() for dependency in job.list_dependencies()], "Counting plants")
    run.compute(jobs.values())
    run.record_stage("failures", jobs)
    for kind, file_name in (("counts", "confusion.csv"), ("folders", "folder_scores.csv")):
        write_csv(concat_result_tables(jobs, kind, file_name, "replication", "arm"), run.folder / file_name)
    return Failures(results)


def confusion_figure(results: Results) -> Plot | None:
    """Plot and save the confusion matrices of `results`, or return None if the run has none."""
    if not results.has("confusion"):
        return None
    plot = plot_confusion_matrices(results.read("confusion"), results.classes, results.labels)
    return results.save("confusion", plot)


@dataclass(frozen=True)
class Failures:
    """The error analysis of the examined arms, from a run's saved tables."""

    results: Results

    def _read_by_arm(self, table_name: str) -> dict[str, pd.DataFrame]:
        """Return the rows of `<table_name>.csv` for each arm's label."""
        groups = self.results.read(table_name).groupby("arm", sort=False)
        return {self.results.labels[str(arm)]: rows for arm, rows in groups}

    def confusion(self) -> Plot | None:
        """Plot and save each arm's confusion matrix."""
        return confusion_figure(self.results)

    def by_class(self) -> pd.DataFrame:
        """Return each arm's precision and recall per class."""
        rows_by_arm = self._read_by_arm("confusion")
        return pd.concat(
            {label: tabulate_precision_recall(rows, self.results.classes) for label, rows in rows_by_arm.items()}
        )

    def by_folder(self) -> pd.DataFrame:
        """Return each arm's mAP@50:95 and detected weeds per subdirectory of the data set."""
        scores_by_arm = self._read_by_arm("folder_scores")
        tables = {}
        for label, confusion_rows in self._read_by_arm("confusion").items():
            means = scores_by_arm[label].query("`class` == 'all'").groupby("folder")[METRICS[0]].mean().round(1)
            detected_weeds = summarize_weed_recall(confusion_rows, self.results.crops)
            tables[label] = pd.DataFrame({"mAP@50:95": means, "weeds found": detected_weeds})
        return pd.concat(tables, axis=1).fillna({(label, "weeds found"): "no weeds" for label in tables})
