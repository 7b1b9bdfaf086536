"""Notebook 06: train one detector per replication and arm, and score it on held-out images (paper §2.3, §3.3).

The job functions import torch and Ultralytics in their bodies, so that a notebook kernel imports neither.
"""

import re
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from weedrepro.analysis.average_precision import score_detections as score_detection_table
from weedrepro.dataset.annotations import AnnotatedImage, list_class_names
from weedrepro.dataset.audit import box_table
from weedrepro.dataset.image_io import load_image, record_image_reads
from weedrepro.detector.options import MIN_DECODED_IMAGE_PX, Hyperparameters, TrainingSet
from weedrepro.errors import UserError
from weedrepro.stages.arms import MATCHED_PASTE, build_training_set, create_paste_job, get_matched_arm, resolve_arms
from weedrepro.stages.callbacks import check_sample, raise_invalid_return
from weedrepro.stages.dataset import Split, all_photos, photos_of, splits, strip_annotations
from weedrepro.stages.models import resolve_initial_detector
from weedrepro.stages.run_state import Run
from weedrepro.stages.scale import hyperparameters
from weedrepro.utils.io import read_csv, write_csv
from weedrepro.utils.progress import track_progress
from weedrepro.utils.seeds import derive_seed
from weedrepro.workflow.fingerprint import serialize_value
from weedrepro.workflow.record import Key, concat_result_tables, get_result_names
from weedrepro.workflow.store import Job, StoredResult, locate_user_errors

# (run, replication, argument) -> the arm's training set. The argument is always empty for an arm of `train_all`.
CustomArm = Callable[[Run, int, str], TrainingSet]

DETECTOR_FILE = "detector.safetensors"
SCORE_FILES: dict[Split, str] = {"validation": "validation_scores.csv", "test": "scores.csv"}
MATCHED_SITES = "matched_sites"  # a result kind, whose key names the synthetic arm that `matched_paste` followed
IMAGE_DIGEST_PATTERN = r'"([0-9a-f]{20})"'  # an `ImageFile.digest` in the text that a fingerprint hashes

# Keyword arguments of `predict_detections`: the authors' for labeling, and Ultralytics' for scoring.
LABELING_NMS_OPTIONS: dict[str, Any] = {"confidence_threshold": 0.05, "iou_threshold": 0.5, "multi_label": False}
SCORING_NMS_OPTIONS: dict[str, Any] = {"confidence_threshold": 0.001, "iou_threshold": 0.7, "multi_label": True}


# Job functions


def fit_detector(
    output_directory: Path,
    *,
    start: Path,
    training_set: TrainingSet,
    classes: list[str],
    hyperparameters: Hyperparameters,
    seed: int,
) -> None:
    """Fine-tune the weights file `start` on `training_set`. Write the detector and losses.csv."""
    from weedrepro.detector.model import load_detector, replace_class_head, save_detector
    from weedrepro.detector.training import train_detector

    model, losses = train_detector(
        lambda: replace_class_head(load_detector(start), classes),
        training_set,
        classes,
        hyperparameters,
        seed,
        output_directory / "training.checkpoint",
    )
    save_detector(model, output_directory / DETECTOR_FILE)
    write_csv(losses, output_directory / "losses.csv")


def detect(
    output_directory: Path, *, detector: Path, images: list[AnnotatedImage], image_px: int, nms_options: dict[str, Any]
) -> None:
    """Write detections.csv: the output of `detector` on `images` at the long side `image_px`, after `nms_options`."""
    from weedrepro.detector.inference import predict_detections
    from weedrepro.detector.model import load_detector

    detections = predict_detections(load_detector(detector / DETECTOR_FILE), images, image_px, **nms_options)
    decimals = {"confidence": 6, "x0": 2, "y0": 2, "x1": 2, "y1": 2}
    write_csv(detections.round(decimals), output_directory / "detections.csv")


def count_plants(
    output_directory: Path, *, detector: Path, images: list[AnnotatedImage], image_px: int, confidence: float
) -> None:
    """Write detections.csv: the plants that `weedrepro predict` would report in `images` above `confidence`."""
    from weedrepro.detector.inference import DETECTION_COLUMNS, detect_plants
    from weedrepro.detector.model import load_detector, prepare_for_inference

    model = prepare_for_inference(load_detector(detector / DETECTOR_FILE))
    decoded_px = max(image_px, MIN_DECODED_IMAGE_PX)
    rows = []
    for image in track_progress(images):
        image_rgb = np.asarray(load_image(image.file.path, decoded_px, exact_size=False))
        detections = detect_plants(model, image_rgb, image.size_wh, image_px, confidence)
        rows += [(image.name, *detection) for detection in detections]
    write_csv(pd.DataFrame(rows, columns=DETECTION_COLUMNS), output_directory / "detections.csv")


def convert_detector(output_directory: Path, *, detector: Path, image_px: int) -> None:
    """Write detector.pt: the stored `detector` as an Ultralytics checkpoint with the input size `image_px`."""
    from weedrepro.detector.model import load_detector, save_for_ultralytics

    save_for_ultralytics(load_detector(detector / DETECTOR_FILE), output_directory / "detector.pt", image_px)


def score_detections(
    output_directory: Path, *, detections: Path, images: list[AnnotatedImage], classes: list[str]
) -> None:
    """Write scores.csv: the average precision of `detections` for each of `classes`, against the boxes of `images`."""
    scores = score_detection_table(read_csv(detections / "detections.csv"), box_table(images), classes)
    write_csv(scores.round(3), output_directory / "scores.csv")


def score_without_leaks(
    output_directory: Path, *, detections: Path, images: list[AnnotatedImage], leaked_names: set[str]
) -> None:
    """Write leaks.csv: the mAP@50:95 of `detections` on all test `images`, and on those not in `leaked_names`."""
    detection_table = read_csv(detections / "detections.csv")
    ground_truth = box_table(images)

    def compute_map(excluded_names: set[str]) -> float:
        """Return the mAP@50:95 on the images that are not in `excluded_names`."""
        kept_detections = detection_table[~detection_table["photo"].isin(excluded_names)]
        kept_ground_truth = ground_truth[~ground_truth["photo"].isin(excluded_names)]
        scores = score_detection_table(kept_detections, kept_ground_truth, list_class_names(images))
        return scores["ap50_95"].iloc[-1]  # the last row is the mean over the classes

    row = {
        "photos": len(images),
        "leaking": len(leaked_names),
        "ap50_95": compute_map(set()),
        "ap50_95_without": compute_map(leaked_names),
    }
    write_csv(pd.DataFrame([row]).round(3), output_directory / "leaks.csv")


# Job construction


class ScoringJobs(NamedTuple):
    """The job that runs a detector on some images, and the job that scores its detections."""

    detections: Job
    scores: Job


def create_detector_job(run: Run, replication: int, training_set: TrainingSet) -> Job:
    """Return the job that trains a detector on `training_set`. The arms of a `replication` differ in nothing else."""
    return run.create_job(
        fit_detector,
        start=resolve_initial_detector(run),
        training_set=training_set,
        classes=list_class_names(all_photos(run)),
        hyperparameters=hyperparameters(run.settings, run.numbers),
        seed=derive_seed(run.settings.seed, replication, "detector"),
    )


def create_detection_job(
    run: Run, detector: StoredResult, images: list[AnnotatedImage], nms_options: dict[str, Any]
) -> Job:
    """Return the job that runs `detector` on `images` with `nms_options`. It does not depend on their labels."""
    image_px = hyperparameters(run.settings, run.numbers).imgsz
    return run.create_job(
        detect, detector=detector, images=strip_annotations(images), image_px=image_px, nms_options=nms_options
    )


def create_scoring_jobs(run: Run, detector: StoredResult, images: list[AnnotatedImage]) -> ScoringJobs:
    """Return the jobs that run `detector` on `images` and score it there."""
    detection_job = create_detection_job(run, detector, images, SCORING_NMS_OPTIONS)
    class_names = list_class_names(all_photos(run))
    score_job = run.create_job(score_detections, detections=detection_job, images=images, classes=class_names)
    return ScoringJobs(detection_job, score_job)


def find_leaked_images(run: Run, replication: int) -> set[str]:
    """Return the names of the test images of `replication` that are in the same group as a training image."""
    all_rows = splits(run)
    rows = all_rows[all_rows["replication"] == replication]
    training_groups = rows.loc[rows["split"] == "train", "group"]
    return set(rows.loc[(rows["split"] == "test") & rows["group"].isin(training_groups), "photo"])


def _create_evaluation_jobs(run: Run, replication: int, arm: str, detector: Job) -> dict[Key, Job]:
    """Return the jobs that score `detector`, of `arm`, on the validation and test images of `replication`.

    If the split ignores groups, one more job scores it without the leaked test images.
    """
    jobs = {}
    for split in SCORE_FILES:
        scoring_jobs = create_scoring_jobs(run, detector, photos_of(run, replication, split))
        jobs[Key(split, replication, arm)] = scoring_jobs.detections
        jobs[Key(f"{split}_scores", replication, arm)] = scoring_jobs.scores
    if not run.settings.split.keep_groups:
        jobs[Key("leaks", replication, arm)] = run.create_job(
            score_without_leaks,
            detections=jobs[Key("test", replication, arm)],
            images=photos_of(run, replication, "test"),
            leaked_names=find_leaked_images(run, replication),
        )
    return jobs


# Training sets


def _validate_training_set(arm: str, training_set: object) -> None:
    """Raise UserError unless `training_set`, which `arm` returned, is a TrainingSet with at least one image."""
    images = training_set.photos if isinstance(training_set, TrainingSet) else []
    if not images or not all(isinstance(image, AnnotatedImage) for image in images):
        raise_invalid_return(
            f"The arm {arm}", "a TrainingSet of images (from weedrepro.detector.options)", training_set
        )


def _validate_transforms(training_set: TrainingSet, class_names: list[str]) -> None:
    """Apply each transform of `training_set` once. Raise UserError unless it returns a sample of `class_names`."""
    for transform in (training_set.each_step, training_set.last_steps):
        if transform is not None:
            check_sample(transform(training_set.photos[0].read_sample(), np.random.default_rng(0)), class_names)


def _build_training_set(run: Run, arm: str, replication: int, custom_arm: CustomArm | None) -> TrainingSet:
    """Return the training set of `arm` in `replication`, from `custom_arm` if there is one.

    Raise UserError if it uses a held-out image: one that it contains or refers to, that was read to build it, or that
    is an argument of a job that it requested.
    """
    training_images = photos_of(run, replication, "train")
    first_job_index = len(run.requested_jobs)
    with record_image_reads() as read_digests, locate_user_errors():
        training_set = custom_arm(run, replication, "") if custom_arm else build_training_set(run, arm, replication)
        _validate_training_set(arm, training_set)
        if custom_arm:
            _validate_transforms(training_set, list_class_names(all_photos(run)))

    job_arguments = [job.arguments for job in run.requested_jobs[first_job_index:]]
    referenced_digests = set(re.findall(IMAGE_DIGEST_PATTERN, serialize_value([training_set, job_arguments])))
    held_out_digests = (read_digests | referenced_digests) - {image.file.digest for image in training_images}
    held_out_names = {image.name for image in training_set.photos} - {image.name for image in training_images}
    held_out_names |= {image.name for image in all_photos(run) if image.file.digest in held_out_digests}
    if held_out_names:
        raise UserError(
            f"The arm {arm} uses {min(held_out_names)}, which is not a training image of replication {replication}. "
            'Build it from photos_of(run, replication, "train") only.'
        )
    return training_set


# The stage


def _read_recorded_names(run: Run) -> dict[Key, str]:
    """Return the names of this stage's results in the run manifest, even if `run` has been extended since."""
    return get_result_names(run.read_record()["stages"].get("detection", {}))


def _select_variant(run: Run, custom_job_names: Mapping[str, str]) -> Run:
    """Return a variant of `run` if a custom arm redefines a configured or recorded arm, and otherwise the original.

    `custom_job_names` maps each custom arm to the name of its detector job in replication 1.
    """
    original_run = run.use_steps("detection", {})  # compare with the run in which no arm is redefined
    existing_job_names = dict.fromkeys(original_run.settings.arms, "")
    for key, job_name in _read_recorded_names(original_run).items():
        if key.kind == "detector" and key.replication == 1:
            existing_job_names[key.arm] = job_name
    redefined_arms = {
        arm: (arm, job_name)
        for arm, job_name in custom_job_names.items()
        if arm in existing_job_names and existing_job_names[arm] != job_name
    }
    return run.use_steps("detection", redefined_arms)


def _find_earlier_custom_results(run: Run, jobs: Mapping[Key, Job]) -> dict[Key, StoredResult]:
    """Return the valid recorded results of custom arms that `jobs` does not include, so that they stay in the run.

    Return none if `jobs` changes any recorded result, because the earlier arms would no longer be comparable.
    """
    recorded_names = _read_recorded_names(run)
    # Adding a synthetic arm changes the sites of `matched_paste`, and invalidates no other arm.
    if any(jobs[key].name != name for key, name in recorded_names.items() if key in jobs and key.arm != MATCHED_PASTE):
        return {}
    custom_results = {
        key: StoredResult(name, run.store)
        for key, name in recorded_names.items()
        if key not in jobs and not resolve_arms([key.arm])
    }
    return {key: result for key, result in custom_results.items() if result.is_intact()}


def _compute_costs(run: Run) -> pd.DataFrame:
    """Return the compute seconds of each detector of `run`: its training, plus the stages that its arm needs.

    `matched_paste` needs the stages of the synthetic arm that it follows, which select its sites.
    """
    arms = resolve_arms(run.settings.arms)
    matched_arms = dict(get_results_by_arm(run, MATCHED_SITES).keys())  # the keys are (replication, arm)
    rows = []
    for (replication, arm), detector in get_results_by_arm(run, "detector").items():
        source_arm = matched_arms.get(replication, arm) if arm == MATCHED_PASTE else arm
        upstream_stages = arms[source_arm][0].needs if source_arm in arms else ()
        upstream_results = [
            result
            for stage in upstream_stages
            for key, result in run.get_results(stage).items()
            if key.replication == replication
            and key.arm in (source_arm, "")
            and key.kind not in ("samples", "examples")  # these only illustrate a stage
        ]
        seconds = sum(result.read_manifest()["seconds"] for result in (detector, *upstream_results))
        rows.append((replication, arm, round(seconds, 1)))
    return pd.DataFrame(rows, columns=["replication", "arm", "seconds"])


def _write_tables(run: Run) -> None:
    """Write the stage's score and cost tables to the directory of `run`."""
    for split, file_name in SCORE_FILES.items():
        write_csv(tables_of(run, f"{split}_scores", "scores.csv"), run.folder / file_name)
    write_csv(_compute_costs(run), run.folder / "costs.csv")
    if not run.settings.split.keep_groups:
        write_csv(tables_of(run, "leaks", "leaks.csv"), run.folder / "near_duplicates.csv")


def train_all(run: Run, **custom_arms: CustomArm) -> pd.DataFrame:
    """Train and score a detector for each replication and arm of `run`, and return the test scores.

    `custom_arms` maps further arm names to functions `(run, replication, argument) -> TrainingSet`. A new name extends
    the run. A different function under a name that the run already has creates a variant.
    """
    arm_names = dict.fromkeys([*run.settings.arms, *custom_arms])
    detector_jobs = {}
    for replication, arm in product(run.replications, arm_names):
        training_set = _build_training_set(run, arm, replication, custom_arms.get(arm))
        detector_jobs[Key("detector", replication, arm)] = create_detector_job(run, replication, training_set)
    run = _select_variant(run, {arm: detector_jobs[Key("detector", 1, arm)].name for arm in custom_arms})

    jobs = dict(detector_jobs)
    if MATCHED_PASTE in run.settings.arms and MATCHED_PASTE not in custom_arms:
        matched_arm = get_matched_arm(run.settings)
        if matched_arm:
            for replication in run.replications:
                jobs[Key(MATCHED_SITES, replication, matched_arm)] = create_paste_job(run, replication)
    for key, detector_job in detector_jobs.items():
        jobs |= _create_evaluation_jobs(run, key.replication, key.arm, detector_job)

    detection_jobs = [job for key, job in jobs.items() if key.kind in SCORE_FILES]
    run.compute(detection_jobs, "Training and running detectors")
    run.compute(jobs.values())
    run.record_stage("detection", {**jobs, **_find_earlier_custom_results(run, jobs)})
    _write_tables(run)
    return read_csv(run.folder / SCORE_FILES["test"])


def get_results_by_arm(run: Run, kind: str) -> dict[tuple[int, str], StoredResult]:
    """Return this stage's results of `kind` (`detector`, `test`, `test_scores`, ...) by replication and arm."""
    return {
        (key.replication, key.arm): result for key, result in run.get_results("detection").items() if key.kind == kind
    }


def tables_of(run: Run, kind: str, file_name: str) -> pd.DataFrame:
    """Return the table `file_name` of every result of `kind`, concatenated, with replication and arm columns."""
    return concat_result_tables(run.get_results("detection"), kind, file_name, "replication", "arm")
