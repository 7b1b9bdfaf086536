"""The images of an export: their size, their copies, and the source of their pixels."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from command import read_files
from PIL import Image
from pipeline_fixtures import SHORT_TRAINING, SYNTHETIC_ARM, generate_and_label, move_first_box

from weedrepro.commands.export import export_run
from weedrepro.commands.predict import predict_photos
from weedrepro.dataset.annotations import BOX_COLUMNS
from weedrepro.dataset.audit import box_table
from weedrepro.dataset.reading import read_dataset
from weedrepro.errors import UserError
from weedrepro.stages.dataset import read_and_prepare
from weedrepro.stages.detection import train_all
from weedrepro.stages.run import open_run, run_all_stages
from weedrepro.utils.io import read_csv, write_csv


class Export(NamedTuple):
    """The `directory` of an export, its table of `boxes`, and the text of its `model_card`."""

    directory: Path
    boxes: pd.DataFrame
    model_card: str


def create_export(run, name="export", arm=None, copies=None, long_side_px=None):
    """Export `run` in the YOLO format to its sibling directory `name`."""
    directory = run.folder.with_name(name)
    export_run(run, directory, "yolo", arm, False, copies, long_side_px)
    return Export(directory, read_csv(directory / "boxes.csv"), (directory / "README.md").read_text(encoding="utf-8"))


def train_detectors(run):
    """Run the stages that an export of `run` requires, and return `run`."""
    read_and_prepare(run)
    if run.settings.synthetic_arms:
        generate_and_label(run)
    train_all(run)
    return run


def list_image_sizes(export):
    return {Image.open(path).size for path in export.directory.glob("*/images/*")}


def read_as_int(path):
    return np.array(Image.open(path)).astype(int)


def test_copies_keep_the_source_size_and_boxes_and_differ_in_inserted_weeds(
    field_directory, open_field_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("weedrepro.commands.export.MAX_IMAGES_PER_JOB", 4)
    run_all_stages(open_field_run("arms=real"))
    monkeypatch.chdir(field_directory)  # the recorded paths must resolve from any working directory
    export = create_export(open_run(out=tmp_path / "run"), copies=3)
    assert list_image_sizes(export) == {(256, 256)}
    assert {path.name for path in export.directory.iterdir() if path.is_dir()} == {"train", "valid", "test"}

    boxes = export.boxes
    file_counts = boxes.groupby(["split", "photo"]).file.nunique()
    assert set(file_counts["train"]) == {3}
    assert set(file_counts["test"]) == {1}
    assert not boxes[boxes.split != "train"].synthetic.any()
    inserted_x_sums = boxes[boxes.synthetic].groupby(["photo", "file"]).x0.sum()
    assert inserted_x_sums.groupby("photo").nunique().max() == 3
    ground_truth = box_table(read_dataset(field_directory).photos)
    for (image_id, _), real_boxes in boxes[~boxes.synthetic].groupby(["photo", "file"]):
        expected = ground_truth[ground_truth.photo == image_id]
        assert real_boxes[BOX_COLUMNS].to_numpy() == pytest.approx(expected[BOX_COLUMNS].to_numpy())

    for phrase in ("3 copies of each", "at up to 256 px", "which this run has not scored", "% per image"):
        assert phrase in export.model_card.replace("*", "")
    summary = predict_photos(export.directory, export.directory / "test", tmp_path / "counts")
    assert summary.image_count == len(file_counts["test"])


def test_zero_copies_exports_real_images_at_the_requested_size(open_field_run):
    export = create_export(train_detectors(open_field_run("arms=fresh_paste")), copies=0, long_side_px=100)
    assert list_image_sizes(export) == {(100, 100)}
    assert not export.boxes.synthetic.any()


def test_model_card_warns_only_about_a_detector_that_failed_to_converge(open_field_run):
    run = train_detectors(open_field_run("arms=real"))
    assert "failed to converge" not in create_export(run, "converged").model_card
    scores_path = run.folder / "scores.csv"
    write_csv(read_csv(scores_path).assign(ap50=0.0, ap50_95=0.0), scores_path)
    assert "failed to converge" in create_export(run, "failed").model_card


@pytest.mark.parametrize("arm", ["matched_paste", SYNTHETIC_ARM])
def test_stored_weeds_change_only_their_region_of_the_full_size_image(field_directory, open_field_run, arm):
    export = create_export(train_detectors(open_field_run(f"arms=real,{arm}")), arm=arm)
    boxes = export.boxes
    assert boxes.synthetic.sum() > 5
    assert (~boxes.synthetic).sum() == len(box_table(read_dataset(field_directory).photos))
    for (image_id, file_name), inserted_boxes in boxes[boxes.synthetic].groupby(["photo", "file"]):
        exported_rgb = read_as_int(export.directory / "train" / "images" / file_name)
        difference = np.abs(exported_rgb - read_as_int(field_directory / image_id)).mean(axis=2)
        is_inserted = np.zeros((256, 256), bool)
        for x0, y0, x1, y1 in inserted_boxes[BOX_COLUMNS].to_numpy().astype(int):
            is_inserted[y0:y1, x0:x1] = True
        assert difference[is_inserted].mean() > 5
        assert np.median(difference[~is_inserted]) < 1.5


def test_real_instance_is_pasted_at_full_resolution(field_directory, open_field_run):
    stripes = 60 * (np.arange(256) % 2).astype(np.uint8)[:, None, None]  # downscaling to 128 px averages these out
    for path in field_directory.glob("*/*.jpg"):
        Image.fromarray(np.array(Image.open(path)).clip(max=190) + stripes).save(path, quality=98)
    export = create_export(train_detectors(open_field_run("arms=matched_paste", "sites.shrink=false", SHORT_TRAINING)))
    stripe_contrasts = []
    for box in export.boxes[export.boxes.synthetic].itertuples():
        image_rgb = read_as_int(export.directory / "train" / "images" / box.file)
        crop = image_rgb[int(box.y0) : int(box.y1), int(box.x0) : int(box.x1)]
        stripe_contrasts.append(np.abs(np.diff(crop, axis=0)).mean())
    assert np.median(stripe_contrasts) > 20


def test_export_rejects_modified_sources_and_falls_back_if_they_are_missing(
    field_directory, open_field_run, tmp_path, capsys
):
    run = train_detectors(open_field_run("arms=real"))
    path = next(field_directory.glob("*/plot_00004.jpg"))
    Image.open(path).rotate(180).save(path)
    with pytest.raises(UserError, match=r"pixels of 1 image.*plot_00004.jpg"):
        create_export(run, "modified")
    assert not (tmp_path / "modified").exists()

    shutil.rmtree(field_directory)
    assert list_image_sizes(create_export(run, "missing")) == {(128, 128)}
    assert "downscaled copies are used" in capsys.readouterr().err


def test_export_leaves_the_run_directory_unchanged(open_field_run):
    run = train_detectors(open_field_run("arms=real"))
    original_files = read_files(run.folder)
    create_export(run)
    assert read_files(run.folder) == original_files


@pytest.mark.parametrize(("copies", "has_inserted_weeds"), [(None, False), (1, True)])
def test_export_of_real_uses_another_arms_weeds_only_on_request(open_field_run, copies, has_inserted_weeds):
    export = create_export(train_detectors(open_field_run("arms=real,fresh_paste")), arm="real", copies=copies)
    assert export.boxes.synthetic.any() == has_inserted_weeds


def test_export_rejects_corrected_labels_but_accepts_removed_images(field_directory, open_field_run, capsys):
    run = train_detectors(open_field_run("arms=real"))
    for path in field_directory.glob("*/plot_00003.*"):
        path.unlink()
    create_export(run, "removed")
    assert "1 image(s) removed" in capsys.readouterr().err

    move_first_box(field_directory, "plot_00004")
    with pytest.raises(UserError, match=r"stale.*labels of 1 image.*plot_00004.jpg.*again"):
        create_export(run, "corrected")
