"""Runs on unusual data sets, and the jobs that an edit of the user's data reruns."""

import zipfile

import numpy as np
import pytest
from PIL import Image
from pipeline_fixtures import (
    FIELD_IMAGE_COUNT,
    SHORT_TRAINING,
    SYNTHETIC_ARM,
    edit_annotations,
    generate_and_label,
    move_first_box,
)

from weedrepro.commands.preflight import describe_work
from weedrepro.dataset.image_io import ImageFile, shrink_photos
from weedrepro.errors import UserError
from weedrepro.stages.autolabel import resolve_label_options
from weedrepro.stages.dataset import photos_of, read_and_prepare, read_data
from weedrepro.stages.detection import train_all
from weedrepro.stages.generation import count_sites, load_sites
from weedrepro.stages.report import rebuild_report
from weedrepro.stages.results import Results
from weedrepro.stages.run import open_run, run_all_stages
from weedrepro.workflow.record import Key

COCO_JSON = """{
    "images": [{"id": 3, "file_name": "images/a.jpg", "width": 200, "height": 100}],
    "categories": [{"id": 7, "name": "dock"}],
    "annotations": [{"image_id": 3, "category_id": 7, "bbox": [20, 10, 40, 30]}]
}"""


def assert_up_to_date(run):
    assert {line.partition(": ")[2] for line in describe_work(run)} == {"up to date"}


def test_run_handles_a_single_class_and_mixed_image_sizes(field_directory, open_field_run):
    edit_annotations(field_directory, "<name>.*?</name>", "<name>weed</name>")
    for side_px, path in zip([64, 100, 900] * 3, sorted(field_directory.glob("*/*.jpg")), strict=False):
        Image.open(path).resize((side_px, side_px)).save(path)
    run = open_field_run()
    run_all_stages(run)
    results = Results.of(run.folder)
    rebuild_report(results)
    assert set(results.scores["class"]) == {"weed", "all"}
    assert (results.scores.ap50 > 0).all()


def test_class_with_two_boxes_is_trained_on_and_reported_as_missing(field_directory, open_field_run):
    for path in field_directory.glob("*/plot_0002?.*"):  # with 20 images, the first test fold has neither rare box
        path.unlink()
    edit_annotations(field_directory, "<name>.*?</name>", "<name>rare</name>", "plot_0000[01]", count=1)
    run = open_field_run(SHORT_TRAINING, f"table=real,copy_paste_1.0,{SYNTHETIC_ARM}")
    run_all_stages(run)
    assert sum(image.classes.count("rare") for image in photos_of(run, 1, "train")) == 2
    assert "| rare † | missing | not run | missing |" in Results.of(run.folder).table("ap50").markdown()


def test_count_sites_rejects_frame_filling_plants_before_any_training(field_directory, open_field_run, executed_jobs):
    full_frame_box = "<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>256</xmax><ymax>256</ymax></bndbox>"
    edit_annotations(field_directory, "<bndbox>.*?</bndbox>", full_frame_box)
    run = open_field_run()
    read_and_prepare(run)
    with pytest.raises(UserError, match="fill every training image"):
        count_sites(run)
    assert not any(name.startswith("fit_") for name in executed_jobs)


def test_green_hue_range_is_not_applied_to_red_weeds(field_directory, open_field_run):
    run = open_field_run("labels.hue=[30, 80]", "labels.least_saturation=40")
    read_and_prepare(run)
    assert {options.hue for options in resolve_label_options(run, 1).values()} == {(30, 80)}

    for path in field_directory.glob("*/*.jpg"):
        red, green, blue = np.array(Image.open(path)).transpose(2, 0, 1)
        Image.fromarray(np.dstack([np.maximum(red, green), np.minimum(red, green), blue])).save(path)
    read_and_prepare(run)
    assert {options.hue for options in resolve_label_options(run, 1).values()} == {(0, 180)}


@pytest.mark.parametrize("overrides", [["sites.sized_by=reference"], ["sites.sized_by=photo", "sites.smallest_px=64"]])
def test_sites_are_scaled_down_to_small_weeds(field_directory, open_field_run, overrides):
    def format_small_box(match):
        x, y = map(int, match.groups())
        return f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + 10}</xmax><ymax>{y + 10}</ymax></bndbox>"

    edit_annotations(field_directory, r"<xmin>(\d+)</xmin><ymin>(\d+)</ymin>.*?</bndbox>", format_small_box)
    run = open_field_run("photos.long_side_px=256", SHORT_TRAINING, *overrides)
    read_and_prepare(run)
    generate_and_label(run)
    assert {site.square.side_px for site in load_sites(run, 1)} == {10}  # the paper's minimum would be 16


def test_data_edit_reruns_only_the_jobs_that_depend_on_it(field_directory, open_field_run, executed_jobs):
    run = open_field_run()
    run_all_stages(run)
    assert_up_to_date(run)
    test_path = field_directory / photos_of(run, 1, "test")[0].name
    train_path = field_directory / photos_of(run, 1, "train")[0].name
    scoring_jobs = {"index_photos", "score_detections", "resample_test_groups", "judge_counts", "score_folders"}

    move_first_box(field_directory, test_path.stem)
    assert "01 dataset: would run 1 x index_photos (changed: photos)" in describe_work(open_field_run())
    executed_jobs.clear()
    run_all_stages(open_field_run())
    assert set(executed_jobs) == scoring_jobs

    Image.open(test_path).point(lambda value: 0.8 * value).save(test_path)
    executed_jobs.clear()
    run_all_stages(open_field_run())
    assert set(executed_jobs) == {"shrink_photos", "detect", "count_plants", *scoring_jobs}

    move_first_box(field_directory, train_path.stem)
    executed_jobs.clear()
    run = open_field_run()
    read_and_prepare(run)
    generate_and_label(run)
    assert {"fit_adapter", "paint_sites", "blend_sites", "label_sites", "fit_detector"} <= set(executed_jobs)
    assert "shrink_photos" not in executed_jobs


def test_dry_run_of_a_new_run_writes_nothing(open_field_run, tmp_path):
    lines = list(describe_work(open_field_run(store=tmp_path / "store")))
    assert "01 dataset: would run 2 x shrink_photos (not computed yet)" in lines
    assert [path.name for path in tmp_path.iterdir()] == ["field"]


def test_dry_run_names_a_changed_setting_and_a_corrupt_result(open_field_run):
    run = open_field_run()
    run_all_stages(run)
    lines = list(describe_work(open_field_run("sampler.steps=3")))
    assert lines[0] == "This would replace the run in run, with sampler.steps=3."
    assert lines[2] == "02 adapters: would run 1 x sample_adapter (changed: options)"
    assert lines[-1].startswith("08 beyond: depends on")

    detector = run.get_results("detection")[Key("detector", 1, SYNTHETIC_ARM)]
    (detector.location / "detector.safetensors").write_bytes(b"")
    assert "06 detection: would run 1 x fit_detector (its stored result is corrupt)" in describe_work(open_field_run())
    assert train_all(open_field_run()).ap50.max() > 0
    assert_up_to_date(open_field_run())


@pytest.mark.usefixtures("executed_jobs")
def test_read_data_merges_a_directory_and_an_archive(pipeline_profile, field_directory, tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.jpg")
    archive_path = tmp_path / "studio.zip"
    with zipfile.ZipFile(archive_path, "w") as archive:
        archive.write(tmp_path / "a.jpg", "images/a.jpg")
        archive.writestr("result.json", COCO_JSON)
    run = open_run(pipeline_profile, [str(field_directory), str(archive_path)], tmp_path / "run", tmp_path / "store")
    images = read_data(run).photos
    assert run.settings.data_name == "field+studio"
    assert len(images) == FIELD_IMAGE_COUNT + 1
    assert images[-1].name == "studio/images/a.jpg"
    assert images[-1].boxes == ((20, 10, 60, 40),)


def test_stored_image_has_no_metadata(tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "private"  # ImageDescription
    source_path = tmp_path / "source.jpg"
    Image.new("RGB", (80, 60)).save(source_path, comment="private", exif=exif, xmp=b"private")
    shrink_photos(tmp_path, files=[ImageFile.from_path(source_path)], long_side_px=64)
    assert source_path.read_bytes().count(b"private") == 3
    assert b"private" not in (tmp_path / "0.jpg").read_bytes()
