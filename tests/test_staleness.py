"""Comparisons and dry runs after a correction of the data. The scores are fixed, so nothing is trained."""

import shutil

import pandas as pd
import pytest
from command import read_files
from PIL import Image
from pipeline_fixtures import move_first_box

from weedrepro.cli import describe_runs
from weedrepro.commands.preflight import describe_work
from weedrepro.stages.dataset import read_and_prepare
from weedrepro.stages.findings import against_parent, beside_parent
from weedrepro.stages.results import Results
from weedrepro.stages.run import open_run
from weedrepro.utils.io import read_csv, write_csv

COMMON_OVERRIDES = ["arms=real", "replications=2", "split.min_boxes=1", "photos.long_side_px=128"]
UNUSED_SETTING = "labels.trust_above=0.9"  # the arm `real` does not read it
EDITED_STEM = "plot_00004"


@pytest.fixture
def create_scored_run(field_directory, tmp_path, executed_jobs, monkeypatch):
    """A function that prepares a run on `field_directory`, and writes test scores close to `mean_score` into it."""
    monkeypatch.chdir(tmp_path)

    def create_run(mean_score, *overrides):
        run = open_run("demo", str(field_directory), overrides=[*COMMON_OVERRIDES, *overrides])
        read_and_prepare(run)
        class_names = [*read_csv(run.folder / "classes.csv")["class"].unique(), "all"]
        rows = [
            (replication, "real", class_name, 90, mean_score * (1 + replication / 100))
            for replication in (1, 2)
            for class_name in class_names
        ]
        scores = pd.DataFrame(rows, columns=["replication", "arm", "class", "ap50", "ap50_95"])
        write_csv(scores, run.folder / "scores.csv")
        return run

    return create_run


def darken_image(directory, stem):
    path = next(directory.glob(f"*/{stem}.jpg"))
    Image.open(path).point(lambda value: 0.8 * value).save(path)


@pytest.mark.parametrize(
    ("edit_data", "expected"), [(move_first_box, "labels differ"), (darken_image, "images differ")]
)
def test_comparison_does_not_credit_a_setting_when_the_data_differ(
    field_directory, create_scored_run, tmp_path, edit_data, expected
):
    parent = Results.of(create_scored_run(50).folder)
    edit_data(field_directory, EDITED_STEM)
    variant = Results.of(create_scored_run(46, UNUSED_SETTING).folder)
    runs_directory = tmp_path / "runs"
    original_files = read_files(runs_directory)

    assert variant.against(parent).verdict.tolist() == [f"not comparable: {expected}"]
    description = against_parent(variant)
    assert f"{EDITED_STEM}.jpg" in description
    assert "points" not in description
    assert "not comparable" in "".join(describe_runs(runs_directory))
    assert read_files(runs_directory) == original_files
    assert expected in beside_parent(variant).figure.get_suptitle()


@pytest.mark.parametrize("override", ["replications=3", "photos.long_side_px=96", "classes.Trifan=trefoil"])
def test_comparison_credits_a_setting_that_changes_only_the_stored_index(create_scored_run, override):
    parent = Results.of(create_scored_run(50).folder)
    variant = Results.of(create_scored_run(46, UNUSED_SETTING, override).folder)
    assert parent.record["stages"]["dataset"] != variant.record["stages"]["dataset"]
    assert variant.find_data_mismatch(parent) is None


def test_comparison_without_the_store_reports_unverified_data(field_directory, create_scored_run):
    parent_run = create_scored_run(50)
    move_first_box(field_directory, EDITED_STEM)
    variant = Results.of(create_scored_run(46, UNUSED_SETTING).folder)
    shutil.rmtree(parent_run.store)
    assert "data not verified" in variant.against(Results.of(parent_run.folder)).verdict[0]
    assert "could not be compared" in against_parent(variant)


def test_dry_run_reports_a_stale_parent_although_the_store_has_the_new_results(field_directory, create_scored_run):
    parent_directory = create_scored_run(50).folder
    assert next(describe_work(open_run(out=parent_directory))) == "01 dataset: up to date"
    move_first_box(field_directory, EDITED_STEM)
    create_scored_run(46, UNUSED_SETTING)
    lines = describe_work(open_run(out=parent_directory))
    assert f"{parent_directory.name} are stale" in next(lines)
    assert next(lines).endswith("from the store: 1 x index_photos (changed: photos)")
