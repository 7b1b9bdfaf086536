"""Notebook 08: measure the error of the automatic labels, and how the gain depends on the amount of real data."""

from itertools import product

from weedrepro.analysis.comparisons import BASELINE
from weedrepro.dataset.annotations import AnnotatedImage
from weedrepro.settings import Settings
from weedrepro.stages.arms import FRESH_PASTE, build_training_set
from weedrepro.stages.autolabel import create_label_error_jobs
from weedrepro.stages.dataset import get_excluded_classes, photos_of
from weedrepro.stages.detection import create_detector_job, create_scoring_jobs, get_results_by_arm
from weedrepro.stages.results import Results
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import write_csv
from weedrepro.utils.seeds import derive_rng
from weedrepro.workflow.record import Key, concat_result_tables
from weedrepro.workflow.store import Job

STUDIED_ARMS = (BASELINE, FRESH_PASTE)


def _subsample_images(run: Run, replication: int, fraction: float) -> list[AnnotatedImage]:
    """Sample `fraction` of the training images of `replication`, preferring those that contain weeds.

    The sample is repeated to the length of the full split, so that a detector trains for the same number of steps.
    """
    images = photos_of(run, replication, "train")
    excluded_classes = set(get_excluded_classes(run))
    permutation = derive_rng(run.settings.seed, replication, "share").permutation(len(images))
    shuffled = [images[index] for index in permutation]
    weeds_first = sorted(shuffled, key=lambda image: set(image.classes) <= excluded_classes)
    sample_count = max(1, round(fraction * len(images)))
    return [weeds_first[index % sample_count] for index in range(len(images))]


def get_data_fractions(settings: Settings) -> tuple[float, ...]:
    """Return the fractions of the training images to train STUDIED_ARMS on. Empty if `settings` lacks either arm."""
    return settings.data_shares if set(STUDIED_ARMS) <= set(settings.arms) else ()


def study_all(run: Run) -> Results:
    """Measure the label error and train on subsets of the images, as far as the arms of `run` allow."""
    fractions = get_data_fractions(run.settings)
    jobs: dict[Key, Job] = {}
    for replication, fraction, arm in product(run.replications, fractions, STUDIED_ARMS):
        training_set = build_training_set(run, arm, replication, _subsample_images(run, replication, fraction))
        detector = create_detector_job(run, replication, training_set)
        detections, scores = create_scoring_jobs(run, detector, photos_of(run, replication, "test"))
        jobs[Key("detector", replication, arm, fraction)] = detector
        jobs[Key("test", replication, arm, fraction)] = detections
        jobs[Key("scores", replication, arm, fraction)] = scores
    for (replication, arm), trained_detector in get_results_by_arm(run, "detector").items():
        if arm == BASELINE:
            jobs |= create_label_error_jobs(run, replication, trained_detector)
    run.compute(jobs.values(), "Measuring label error and training on data subsets")
    run.record_stage("beyond", jobs)

    if Key("labels", 1) in jobs:
        write_csv(
            concat_result_tables(jobs, "labels", "label_error.csv", "replication"), run.folder / "label_error.csv"
        )
    if fractions:
        table = concat_result_tables(jobs, "scores", "scores.csv", "part", "replication", "arm")
        write_csv(table.rename(columns={"part": "share"}), run.folder / "data_shares.csv")
    return Results.of(run.folder)
