"""Notebook 07: compare the arms."""

from pathlib import Path

import pandas as pd

from weedrepro.analysis.average_precision import bootstrap_scores, score_as_published
from weedrepro.analysis.comparisons import BASELINE
from weedrepro.dataset.annotations import AnnotatedImage, list_class_names
from weedrepro.dataset.audit import box_table
from weedrepro.stages.dataset import all_photos, photos_of, splits
from weedrepro.stages.detection import get_results_by_arm
from weedrepro.stages.results import Results
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import concat_tables, read_csv, write_csv
from weedrepro.utils.seeds import derive_seed
from weedrepro.workflow.record import Key, write_record
from weedrepro.workflow.store import StoredResult

BOOTSTRAP_SAMPLE_COUNT = 500


def resample_test_groups(
    output_directory: Path,
    *,
    detections: dict[tuple[int, str], StoredResult],
    test_images: dict[int, list[AnnotatedImage]],
    groups: dict[str, str],
    sample_count: int,
    seed: int,
) -> None:
    """Score `sample_count` bootstrap samples of the test groups, and write `bootstrap.csv`.

    `detections` is keyed by replication and arm, `test_images` by replication, and `groups` by image ID.
    """
    detection_tables = {key: read_csv(result.location / "detections.csv") for key, result in detections.items()}
    all_detections = concat_tables(detection_tables, "replication", "arm")
    box_tables = {replication: box_table(images) for replication, images in test_images.items()}
    ground_truth = concat_tables(box_tables, "replication")
    scores = bootstrap_scores(all_detections, ground_truth, pd.Series(groups), sample_count, seed)
    write_csv(scores.round(3), output_directory / "bootstrap.csv")


def _score_with_paper_ap(run: Run) -> pd.DataFrame:
    """Return the test scores of `run` by the paper's definition of AP."""
    classes = list_class_names(all_photos(run))
    tables = {}
    for (replication, arm), result in get_results_by_arm(run, "test").items():
        ground_truth = box_table(photos_of(run, replication, "test"))
        detections = read_csv(result.location / "detections.csv")
        tables[replication, arm] = score_as_published(detections, ground_truth, classes)
    return concat_tables(tables, "replication", "arm").round(3)


def _record_interim_analysis(run: Run) -> None:
    """Record that `run` had verdicts at its current number of replications.

    Each such analysis ("look") is another chance of a false verdict, for which the tests correct.
    """
    replication_count = run.settings.replications
    arms = {arm for _, arm in get_results_by_arm(run, "detector")}
    if replication_count > 1 and BASELINE in arms and len(arms) > 1:
        record = run.read_record()
        looks = sorted({*record.get("looks", []), replication_count})
        write_record(run.folder, record | {"looks": looks})


def compare_all(run: Run) -> Results:
    """Compare the arms of `run`, write `comparisons.csv` and `bootstrap.csv`, and return the run's results."""
    test_rows = splits(run).query("split == 'test'")
    bootstrap_job = run.create_job(
        resample_test_groups,
        detections=get_results_by_arm(run, "test"),
        test_images={replication: photos_of(run, replication, "test") for replication in run.replications},
        groups=dict(zip(test_rows.photo, test_rows.group, strict=True)),
        sample_count=BOOTSTRAP_SAMPLE_COUNT,
        seed=derive_seed(run.settings.seed, "bootstrap"),
    )
    run.compute([bootstrap_job])
    run.record_stage("statistics", {Key("bootstrap"): bootstrap_job})
    _record_interim_analysis(run)
    write_csv(read_csv(bootstrap_job.location / "bootstrap.csv"), run.folder / "bootstrap.csv")
    results = Results.of(run.folder)
    if results.is_papers_experiment:
        write_csv(_score_with_paper_ap(run), run.folder / "as_published.csv")
    write_csv(results.comparisons, run.folder / "comparisons.csv")
    return results
