"""Counting thresholds, detection errors, and `weedrepro predict` with the starter detector."""

import csv
import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from command import read_files
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from weedrepro.analysis.average_precision import score_detections
from weedrepro.analysis.detection_errors import (
    compute_confusion,
    compute_count_errors,
    count_instances,
    get_image_directory,
    score_by_directory,
    select_counting_threshold,
    summarize_weed_recall,
    tabulate_precision_recall,
)
from weedrepro.cli import main
from weedrepro.commands.predict import InferenceConfig, predict_photos, read_inference_config, write_inference_config
from weedrepro.dataset.annotations import BOX_COLUMNS, compute_iou
from weedrepro.dataset.audit import box_table
from weedrepro.dataset.reading import read_dataset
from weedrepro.dataset.simulated.field import FIELD_SPECIES, render_field_image
from weedrepro.detector.model import load_detector, save_for_ultralytics
from weedrepro.errors import UserError
from weedrepro.stages.models import STARTER_DIRECTORY
from weedrepro.utils.io import read_csv
from weedrepro.utils.progress import map_in_threads

CONFIG = InferenceConfig(imgsz=256, conf=0.05)
YOLO_COMMAND = "yolo predict model=detector.pt source=PHOTOS imgsz=256 conf=0.05 iou=0.4 agnostic_nms=True max_det=1000"
EXIF_ORIENTATION_TAG = 0x0112


def build_boxes(*rows):
    """Return a table of boxes of 10 px. Each of `rows` is (image id, class name, left edge, confidence)."""
    records = [(image_id, name, confidence, x0, 0, x0 + 10, 10) for image_id, name, x0, confidence in rows]
    return pd.DataFrame(records, columns=["photo", "class", "confidence", *BOX_COLUMNS])


def test_false_negative_and_false_positive_cancel_only_in_the_total_error():
    ground_truth = build_boxes(*[("a", "dock", 0, 1)] * 3, ("b", "rye", 0, 1))
    detections = build_boxes(*[("a", "dock", 0, 1)] * 2, ("b", "dock", 0, 1))
    assert compute_count_errors(count_instances(detections, ground_truth)) == (25, 75)


@pytest.mark.parametrize(("false_confidence", "true_confidence"), [(0.04, 0.15), (0.45, 0.7)])
def test_threshold_separates_true_from_false_positives(false_confidence, true_confidence):
    ground_truth = build_boxes(*[(image_id, "dock", 0, true_confidence) for image_id in range(30)])
    false_positives = build_boxes(*[(image_id, "dock", 50, false_confidence) for image_id in range(30)])
    detections = pd.concat([ground_truth, false_positives])
    assert false_confidence <= select_counting_threshold(detections, ground_truth) < true_confidence


@pytest.mark.parametrize(("detection_count", "instance_count"), [(1, 1), (0, 1), (0, 0)])
def test_threshold_defaults_to_0_25_without_evidence(detection_count, instance_count):
    row = ("a", "dock", 0, 0.99)
    assert (
        select_counting_threshold(build_boxes(*[row] * detection_count), build_boxes(*[row] * instance_count)) == 0.25
    )


def test_confusion_and_scores_are_split_by_directory():
    close_up_id = "train/close/images/b"
    ground_truth = build_boxes(
        ("field/a", "rice", 0, 1),
        ("field/a", "dock", 20, 1),
        ("field/a", "dock", 40, 1),
        ("field/a", "dock", 60, 1),
        (close_up_id, "dock", 0, 1),
    )
    detections = build_boxes(
        ("field/a", "rice", 0, 0.9),
        ("field/a", "rice", 21, 0.8),
        ("field/a", "dock", 41, 0.7),
        ("field/a", "dock", 42, 0.6),
        (close_up_id, "dock", 0, 0.9),
    )
    table = compute_confusion(detections, ground_truth)
    assert table.to_numpy().tolist() == [
        ["close", "dock", "dock", 1],
        ["field", "", "dock", 1],
        ["field", "dock", "", 1],
        ["field", "dock", "dock", 1],
        ["field", "dock", "rice", 1],
        ["field", "rice", "rice", 1],
    ]
    table = table.replace("", np.nan).assign(replication=1)
    assert tabulate_precision_recall(table, ["dock", "rice"]).to_numpy().tolist() == [
        [4, 3, 2, 66.7, 50, "too few boxes to judge"],
        [1, 2, 1, 50, 100, "too few boxes to judge"],
    ]
    assert summarize_weed_recall(table, ["rice"]).to_dict() == {"close": "1 of 1", "field": "1 of 3"}
    ap50 = score_by_directory(detections, ground_truth, ["dock", "rice"]).set_index(["folder", "class"]).ap50
    assert ap50["close", "all"] == 100
    assert ap50["field", "dock"] == pytest.approx(33.7, abs=0.1)
    assert get_image_directory("valid/images/a.jpg") == get_image_directory("a.jpg")


BOX_ROWS = st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xyz"), st.integers(0, 30), st.floats(0.1, 1)))


@given(BOX_ROWS, BOX_ROWS)
def test_confusion_counts_every_instance_and_detection_once(detection_rows, ground_truth_rows):
    detections = build_boxes(*detection_rows)
    ground_truth = build_boxes(*ground_truth_rows)
    table = compute_confusion(detections, ground_truth)
    for column, boxes in (("detected_as", detections), ("class", ground_truth)):
        box_counts = table[table[column] != ""].groupby(column).boxes.sum()
        assert box_counts.to_dict() == boxes["class"].value_counts().to_dict()


def test_mean_ap_excludes_a_rare_class_unless_it_is_the_only_one():
    common_boxes = build_boxes(*[("a", "dock", 20 * index, 1) for index in range(10)])
    rare_boxes = build_boxes(("b", "rye", 0, 1))
    ap50 = (
        score_detections(common_boxes, pd.concat([common_boxes, rare_boxes]), ["dock", "rye"]).set_index("class").ap50
    )
    assert ap50.to_dict() == {"dock": 100, "rye": 0, "all": 100}
    assert score_detections(rare_boxes, rare_boxes, ["dock", "rye"]).ap50.iloc[-1] == 100


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """An export of the starter detector, with class names that need care in a CSV file."""
    directory = tmp_path_factory.mktemp("export")
    model = load_detector(STARTER_DIRECTORY / "detector.safetensors")
    model.names |= {0: "=1+1", 1: "photo", 2: "잡초"}
    save_for_ultralytics(model, directory / "detector.pt", CONFIG.imgsz)
    write_inference_config(directory, CONFIG)
    return directory


def render_wide_image(seed):
    """Return a simulated image that is not square, and its boxes."""
    image_rgb, boxes_xyxy = render_field_image(list(FIELD_SPECIES.values())[:3], np.random.default_rng(seed))
    return Image.fromarray(np.pad(image_rgb, [(0, 0), (0, 100), (0, 0)], mode="edge")), boxes_xyxy


@pytest.fixture
def image_directory(tmp_path):
    """A directory of three images of different sizes."""
    directory = tmp_path / "images"
    (directory / "plot 2").mkdir(parents=True)
    for seed, name in enumerate(["a.jpg", "plot 2/a.jpg", "-b.png"]):
        image, _ = render_wide_image(seed)
        scale_factor = seed + 1
        image.resize((image.width * scale_factor, image.height * scale_factor)).save(directory / name)
    return directory


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs `weedrepro` in this process, checks its exit status, and returns its output."""

    def call_main(*arguments, expected_status=0):
        monkeypatch.setattr(sys, "argv", ["weedrepro", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        output = "".join(capsys.readouterr())
        assert raised.value.code == expected_status, output
        return output

    return call_main


@pytest.fixture(autouse=True)
def isolated_device_variable(monkeypatch):
    """Keep `predict` from setting WEEDREPRO_DEVICE for later tests."""
    monkeypatch.setenv("WEEDREPRO_DEVICE", "cpu")


def test_predict_writes_counts_overlays_and_labels(export_directory, image_directory, tmp_path, run_command):
    output_directory = tmp_path / "out"
    contents_before = read_files(image_directory)
    output = run_command("predict", export_directory, image_directory, "--out", output_directory, "--labels")
    assert "Counting: 100%" in output
    assert read_files(image_directory) == contents_before

    detections = read_csv(output_directory / "boxes.csv")
    header, *rows = csv.reader((output_directory / "counts.csv").read_text(encoding="utf-8").splitlines())
    assert header[:4] == ["photo", "'=1+1", "photo (class)", "잡초"]
    expected_counts = detections["photo"].value_counts().rename({"-b.png": "'-b.png"}).to_dict()
    assert {row[0]: sum(map(int, row[1:])) for row in rows} == expected_counts

    overlay_directory = output_directory / "pictures"
    overlay_names = {path.relative_to(overlay_directory).as_posix() for path in overlay_directory.rglob("*.jpg")}
    assert overlay_names == {"a.jpg", "plot 2/a.jpg", "-b.png.jpg"}

    shutil.copytree(output_directory / "labels", image_directory, dirs_exist_ok=True)  # as for manual correction
    sort_columns = ["photo", "class", "x0"]
    parsed_boxes = box_table(read_dataset(image_directory).photos).sort_values(sort_columns)
    detections = detections.sort_values(sort_columns)
    assert parsed_boxes["class"].tolist() == detections["class"].tolist()
    assert parsed_boxes[BOX_COLUMNS].to_numpy() == pytest.approx(detections[BOX_COLUMNS].to_numpy(), abs=0.01)


def test_predict_matches_the_stock_yolo_command(export_directory, image_directory, tmp_path):
    predict_photos(export_directory, image_directory, tmp_path / "out", pictures=False, labels=True)
    (tmp_path / "Ultralytics").mkdir()
    arguments = YOLO_COMMAND.replace("PHOTOS", str(image_directory)).split()[1:]
    arguments += ["save=False", "save_txt", f"project={tmp_path}"]
    # In a subprocess, which shows that the weights load without importing weedrepro.
    command = [sys.executable, "-c", "from ultralytics.cfg import entrypoint; entrypoint()", *arguments]
    subprocess.run(command, cwd=export_directory, env=os.environ | {"YOLO_CONFIG_DIR": str(tmp_path)}, check=True)
    for name in ("a.txt", "-b.txt"):
        labels = np.loadtxt(tmp_path / "out" / "labels" / name)
        assert len(labels) >= 3
        assert labels == pytest.approx(np.loadtxt(tmp_path / "predict" / "labels" / name), abs=0.001)


def test_predict_reports_boxes_in_full_size_pixels_after_exif_rotation(export_directory, tmp_path):
    image, true_xyxy = render_wide_image(1)
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    large_image = image.resize((image.width * 12, image.height * 12)).rotate(90, expand=True)
    large_image.save(tmp_path / "a.jpg", exif=exif, comment="private")
    predict_photos(export_directory, tmp_path / "a.jpg", tmp_path / "out", confidence=0.01)
    ious = compute_iou(12 * true_xyxy, read_csv(tmp_path / "out" / "boxes.csv")[BOX_COLUMNS].to_numpy())
    assert (ious > 0.7).sum(axis=1).tolist() == [1] * len(true_xyxy)
    assert (ious > 0.4).sum(axis=1).tolist() == [1] * len(true_xyxy)
    overlay_path = tmp_path / "out" / "pictures" / "a.jpg"
    assert Image.open(overlay_path).size == (1068, 768)
    assert b"private" not in overlay_path.read_bytes()


def test_predict_lists_unreadable_images_and_counts_the_rest(export_directory, image_directory, tmp_path, run_command):
    (image_directory / "cut.jpg").write_bytes((image_directory / "a.jpg").read_bytes()[:3000])
    (image_directory / "empty.png").touch()
    (image_directory / "c.HEIC").write_bytes(b"ftypheic")
    output_directory = tmp_path / "out"
    options = ["--out", output_directory, "--no-pictures"]
    output = run_command("predict", export_directory, image_directory, *options, expected_status=2)
    assert "in 3 images" in output
    assert "cut.jpg: image file is truncated" in output
    assert "Save it as JPEG" in output
    assert read_csv(output_directory / "unread.csv")["photo"].tolist() == ["c.HEIC", "cut.jpg", "empty.png"]
    assert len(read_csv(output_directory / "counts.csv")) == 3
    assert not (output_directory / "pictures").exists()


def test_predict_writes_zeros_for_an_archive_without_detections(export_directory, image_directory, tmp_path):
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        archive.write(image_directory / "a.jpg", "a.jpg")
    summary = predict_photos(export_directory, tmp_path / "images.zip", tmp_path / "out", confidence=1, labels=True)
    assert summary.image_count == 1
    assert set(summary.totals.values()) == {0}
    assert (tmp_path / "out" / "labels" / "a.txt").read_bytes() == b""


def test_predict_rejects_invalid_arguments_without_writing(export_directory, image_directory, tmp_path):
    output_directory = tmp_path / "out"
    nonempty_directory = tmp_path / "nonempty"
    nonempty_directory.mkdir()
    (nonempty_directory / "counts.csv").write_text("user data", encoding="utf-8")
    corrupt_export = shutil.copytree(export_directory, tmp_path / "corrupt")
    (corrupt_export / "detector.pt").write_bytes((export_directory / "detector.pt").read_bytes()[:9000])
    shutil.copyfile(image_directory / "a.jpg", image_directory / "a.jpeg")
    contents_before = read_files(tmp_path)
    for arguments, expected_message in [
        ((image_directory, image_directory, output_directory), "has no detector.pt"),
        ((corrupt_export, image_directory / "a.jpg", output_directory), "detector.pt is damaged"),
        ((export_directory, tmp_path / "missing", output_directory), "does not exist"),
        ((export_directory, nonempty_directory, output_directory), "contains no JPEG"),
        ((export_directory, image_directory / "a.jpg", nonempty_directory), "is not empty"),
        ((export_directory, image_directory, image_directory / "out"), "inside the data directory"),
        ((export_directory, image_directory, output_directory), "would share one label file"),
    ]:
        with pytest.raises(UserError, match=expected_message):
            predict_photos(*arguments, labels=True)
    assert read_files(tmp_path) == contents_before


def test_inference_config_round_trips_and_takes_precedence_over_the_model_card(tmp_path):
    (tmp_path / "README.md").write_text(YOLO_COMMAND, encoding="utf-8")
    write_inference_config(tmp_path, InferenceConfig(640, 0.4))
    assert json.loads((tmp_path / "detector.json").read_bytes()) == {"format": 2, "imgsz": 640, "conf": 0.4}
    assert read_inference_config(tmp_path) == InferenceConfig(640, 0.4)


@pytest.mark.parametrize("command", [YOLO_COMMAND, YOLO_COMMAND.partition(" iou=")[0]])
def test_format_1_export_is_read_from_its_model_card(tmp_path, command):
    (tmp_path / "README.md").write_text(f"# Weed detector\n\n```\n{command}\n```\n", encoding="utf-8")
    assert read_inference_config(tmp_path) == CONFIG


def test_export_without_any_config_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"neither detector\.json nor a README"):
        read_inference_config(tmp_path)
    (tmp_path / "README.md").write_text("# Weed detector\n", encoding="utf-8")
    with pytest.raises(UserError, match=r"neither detector\.json nor a README"):
        read_inference_config(tmp_path)


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (b"", "line 1 column 1"),
        (b'{"format": 2, "imgsz": 256,', "line 1 column"),
        (b"\x80\x81\x82", "can't decode"),
        (b"[256, 0.25]", "not a JSON object"),
        (b'{"format": 3}', "format=3"),
        (b'{"format": 2, "imgsz": 256}', "must be .*conf"),
        (b'{"format": 2, "imgsz": 256, "conf": 0.25, "iou": 0.5}', "keys are .*iou"),
        (b'{"format": 2, "imgsz": "256", "conf": 0.25}', "imgsz='256'"),
        (b'{"format": 2, "imgsz": 250, "conf": 0.25}', "imgsz=250"),
        (b'{"format": 2, "imgsz": 0, "conf": 0.25}', "imgsz=0"),
        (b'{"format": 2, "imgsz": 256, "conf": 25}', "conf=25"),
        (b'{"format": 2, "imgsz": 256, "conf": NaN}', "conf=nan"),
        (b'{"format": 2, "imgsz": 256, "conf": true}', "conf=True"),
    ],
)
def test_invalid_inference_config_is_rejected_despite_a_valid_model_card(tmp_path, content, expected_cause):
    (tmp_path / "README.md").write_text(YOLO_COMMAND, encoding="utf-8")
    (tmp_path / "detector.json").write_bytes(content)
    with pytest.raises(UserError, match=rf"detector\.json is invalid: .*{expected_cause}.*export the run again"):
        read_inference_config(tmp_path)


def test_map_in_threads_keeps_the_order_and_bounds_its_prefetch():
    started_items = []

    def record_item(item):
        started_items.append(item)
        return item

    for index, result in enumerate(map_in_threads(record_item, range(500))):
        assert result == index
        assert len(started_items) <= index + 34
