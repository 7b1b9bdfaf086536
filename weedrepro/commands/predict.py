"""`weedrepro predict`: count the plants in new images with an exported detector.

This module does not import torch at module level, so that invalid arguments are reported at once.
"""

import copy
import json
import os
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from weedrepro.commands import stage_output_directory
from weedrepro.dataset.annotations import BOX_COLUMNS
from weedrepro.dataset.image_io import UnreadableImageError, load_image, read_image_size
from weedrepro.dataset.readers.listing import UNSUPPORTED_IMAGE_SUFFIXES, Listing
from weedrepro.dataset.sources import is_archive, unpack_if_archive
from weedrepro.dataset.writing import format_yolo_labels
from weedrepro.detector.options import EXPORT_FORMAT, MIN_DECODED_IMAGE_PX
from weedrepro.errors import UserError, check_outside_data
from weedrepro.plots.overlay import draw_boxes
from weedrepro.utils.io import open_csv_writer
from weedrepro.utils.progress import map_in_threads, show_progress_bar

WEIGHTS_FILE_NAME = "detector.pt"
CONFIG_FILE_NAME = "detector.json"
FORMAT_1_COMMAND_PATTERN = re.compile(r"^yolo predict .*imgsz=([1-9]\d+) conf=(0?\.\d+)", re.MULTILINE)


class InferenceConfig(NamedTuple):
    """The arguments with which an export's detector counts. The names are Ultralytics'."""

    imgsz: int  # the long side of the detector's input, in pixels
    conf: float  # the confidence threshold


class ImagePrediction(NamedTuple):
    """The result for one image."""

    detections: Sequence[tuple]  # each is (class name, confidence, x0, y0, x1, y1)
    error: str | None = None  # why the image could not be read


class CountSummary(NamedTuple):
    """The result of `predict_photos`."""

    image_count: int  # without the unreadable images
    totals: dict[str, int]  # the number of detections by class name
    unread: list[str]  # the name of each unreadable image, with the cause


def write_inference_config(export_directory: Path, config: InferenceConfig) -> None:
    """Write `config` and the export format to the JSON file of `export_directory`."""
    text = json.dumps({"format": EXPORT_FORMAT, **config._asdict()}, indent=2)
    (export_directory / CONFIG_FILE_NAME).write_text(text + "\n", encoding="utf-8")


def _parse_inference_config(content: bytes) -> InferenceConfig:
    """Return the config in the JSON `content`. Raise `ValueError` with the cause if it is invalid."""
    values = json.loads(content)
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object")
    if values.get("format", EXPORT_FORMAT) != EXPORT_FORMAT:
        raise ValueError(f"format={values['format']!r}, and this version of weedrepro reads format {EXPORT_FORMAT}")
    expected_keys = ["format", *InferenceConfig._fields]
    if set(values) != set(expected_keys):
        raise ValueError(f"its keys are {list(values)}, and must be {expected_keys}")
    config = InferenceConfig(values["imgsz"], values["conf"])
    # `type` rather than `isinstance`, which accepts a bool as an int. 32 px is the detector's largest stride.
    if type(config.imgsz) is not int or config.imgsz <= 0 or config.imgsz % 32 != 0:
        raise ValueError(f"imgsz={config.imgsz!r} is not a positive multiple of 32")
    if type(config.conf) not in (int, float) or not 0 <= config.conf <= 1:
        raise ValueError(f"conf={config.conf!r} is not a number from 0 to 1")
    return config


def migrate_format_1_config(model_card: str) -> InferenceConfig | None:
    """Return the config in the `yolo predict` line of the text `model_card`, or None if it has no such line.

    Exports of format 1 (weedrepro 0.3.0 and 0.4.0) store it nowhere else.
    """
    match = FORMAT_1_COMMAND_PATTERN.search(model_card)
    return InferenceConfig(int(match[1]), float(match[2])) if match else None


def read_inference_config(export_directory: Path) -> InferenceConfig:
    """Return the config of `export_directory`, in either export format. Raise `UserError` if it has no valid one."""
    config_path = export_directory / CONFIG_FILE_NAME
    if config_path.is_file():
        try:
            return _parse_inference_config(config_path.read_bytes())
        except ValueError as error:
            raise UserError(f"{config_path} is invalid: {error}. Correct the file, or export the run again.") from None
    card_path = export_directory / "README.md"
    model_card = card_path.read_text(encoding="utf-8", errors="replace") if card_path.is_file() else ""
    if config := migrate_format_1_config(model_card):
        return config
    raise UserError(
        f"{export_directory} has neither {CONFIG_FILE_NAME} nor a README.md with a line like "
        "`yolo predict ... imgsz=320 conf=0.25`. Restore one of them, or export the run again."
    )


def _list_image_paths(source: Path) -> dict[str, Path]:
    """Return the images in `source` by relative name. Unsupported formats are included, so that they are reported."""
    if source.is_file():
        return {source.name: source}
    if not source.is_dir():
        raise UserError(f"{source} does not exist. Pass a directory of images, an archive, or one image.")
    listing = Listing(source)
    paths = sorted([*listing.images, *listing.find_by_suffix(*UNSUPPORTED_IMAGE_SUFFIXES)])
    if not paths:
        raise UserError(f"{source} contains no JPEG, PNG, TIFF, BMP or WebP image.")
    return {listing.name(path): path for path in paths}


def _check_label_names_unique(image_names: Iterable[str]) -> None:
    """Raise `UserError` if two of `image_names` map to the same label file, ignoring case, or one to classes.txt."""
    names_by_stem = {"classes": "the list of classes"}
    for name in image_names:
        if Path(name).suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES:
            continue
        stem = str(PurePosixPath(name).with_suffix("")).casefold()
        if stem in names_by_stem:
            raise UserError(
                f"{name} and {names_by_stem[stem]} would share one label file. Rename an image, or omit --labels."
            )
        names_by_stem[stem] = name


class ImagePredictor:
    """Detects the plants in one image file per call. It is thread-safe.

    Args:
        weights_path: The detector's weights.
        imgsz: The long side of the detector's input, in pixels.
        confidence_threshold: The minimum confidence of a detection.
        overlay_directory: Where to write each image with its boxes, or None.
        label_directory: Where to write each image's YOLO labels, or None.
    """

    def __init__(
        self,
        weights_path: Path,
        imgsz: int,
        confidence_threshold: float,
        overlay_directory: Path | None,
        label_directory: Path | None,
    ) -> None:
        os.environ.setdefault("WEEDREPRO_DEVICE", "auto")
        from weedrepro.detector.model import load_detector, prepare_for_inference

        self.imgsz = imgsz
        self.confidence_threshold = confidence_threshold
        self.overlay_directory = overlay_directory
        self.label_directory = label_directory
        detector = load_detector(weights_path)
        self.model = prepare_for_inference(detector)
        self.class_names: list[str] = list(detector.names.values())
        self._thread_state = threading.local()

    def _detect_plants(self, image_rgb: np.ndarray, size_wh: tuple[int, int]) -> Sequence[tuple]:
        """Return the detections in `image_rgb`, with their boxes scaled to the full image size `size_wh`."""
        import torch

        from weedrepro.detector.inference import detect_plants

        if not hasattr(self._thread_state, "model"):
            # A YOLO model caches the anchor grid of its last input, so each thread needs a copy.
            self._thread_state.model = copy.deepcopy(self.model)
            torch.set_num_threads(1)
        return detect_plants(self._thread_state.model, image_rgb, size_wh, self.imgsz, self.confidence_threshold)

    def predict_image(self, name: str, path: Path) -> ImagePrediction:
        """Return the detections in the image at `path`, and write its overlay and labels under the relative `name`."""
        suffix = path.suffix.lower()
        if suffix in UNSUPPORTED_IMAGE_SUFFIXES:
            return ImagePrediction([], "this format is not supported. Save it as JPEG")
        try:
            size_wh = read_image_size(path)
            image = load_image(path, max(self.imgsz, MIN_DECODED_IMAGE_PX), exact_size=False)
        except UnreadableImageError as error:
            _, cause = error.args
            return ImagePrediction([], cause)
        detections = self._detect_plants(np.asarray(image), size_wh)
        classes = [detection[0] for detection in detections]
        boxes_xyxy = [detection[2:] for detection in detections]
        if self.label_directory:
            label_path = (self.label_directory / name).with_suffix(".txt")
            label_path.parent.mkdir(parents=True, exist_ok=True)
            label_text = format_yolo_labels(np.array(boxes_xyxy), classes, size_wh, self.class_names)
            label_path.write_text(label_text, encoding="utf-8")
        if self.overlay_directory:
            overlay_path = self.overlay_directory / (name if suffix in (".jpg", ".jpeg") else f"{name}.jpg")
            overlay_path.parent.mkdir(parents=True, exist_ok=True)
            draw_boxes(image, zip(classes, boxes_xyxy, strict=True), size_wh, self.class_names)
            image.info.clear()  # Pillow would copy the source's JPEG comment
            image.save(overlay_path, "JPEG", quality=85)
        return ImagePrediction(detections)


def _predict_and_write_tables(
    output_directory: Path, image_paths: dict[str, Path], predictor: ImagePredictor
) -> CountSummary:
    """Run `predictor` on `image_paths`, and stream the results to the CSV files in `output_directory`."""
    class_names = predictor.class_names
    class_columns = [f"{name} (class)" if name == "photo" else name for name in class_names]
    totals = Counter[str]()
    errors_by_name = {}
    with (
        open_csv_writer(output_directory / "counts.csv", ["photo", *class_columns]) as write_count_row,
        open_csv_writer(
            output_directory / "boxes.csv", ["photo", "class", "confidence", *BOX_COLUMNS]
        ) as write_box_row,
    ):
        predictions = map_in_threads(lambda name: predictor.predict_image(name, image_paths[name]), image_paths)
        predictions_with_progress = show_progress_bar(predictions, "Counting", len(image_paths), "images")
        for prediction, name in zip(predictions_with_progress, image_paths, strict=True):
            if prediction.error is not None:
                errors_by_name[name] = prediction.error
                continue
            counts = Counter(detection[0] for detection in prediction.detections)
            totals.update(counts)
            write_count_row([name, *(counts[class_name] for class_name in class_names)])
            for detection in prediction.detections:
                write_box_row([name, *detection])
    if errors_by_name:
        with open_csv_writer(output_directory / "unread.csv", ["photo", "cause"]) as write_error_row:
            for name, error in errors_by_name.items():
                write_error_row([name, error])
    return CountSummary(
        image_count=len(image_paths) - len(errors_by_name),
        totals={class_name: totals[class_name] for class_name in class_names},
        unread=[f"{name}: {error}" for name, error in errors_by_name.items()],
    )


def predict_photos(
    export: Path,
    source: Path,
    out: Path,
    *,
    confidence: float | None = None,
    pictures: bool = True,
    labels: bool = False,
) -> CountSummary:
    """Count the plants of each class in new images, and write `counts.csv` and `boxes.csv`.

    Args:
        export: A directory that `weedrepro export` wrote.
        source: A directory of images, an archive, or one image.
        out: The output directory. It must be new or empty, and outside `source`.
        confidence: The confidence threshold, or None for the export's.
        pictures: Whether to write each image with its boxes to `pictures/`.
        labels: Whether to write YOLO labels to `labels/`.
    """
    check_outside_data(out, [source], "--out")
    weights_path = export / WEIGHTS_FILE_NAME
    if not weights_path.is_file():
        raise UserError(
            f"{export} has no {WEIGHTS_FILE_NAME}, so it is not an export. Create one with: weedrepro export RUN OUT"
        )
    config = read_inference_config(export)
    confidence_threshold = config.conf if confidence is None else confidence
    with tempfile.TemporaryDirectory() as directory_name:
        if is_archive(source):
            source = unpack_if_archive(source, Path(directory_name, "images"))
        image_paths = _list_image_paths(source)
        if labels:
            _check_label_names_unique(image_paths)
        with stage_output_directory(out, "counts") as staging_directory:
            overlay_directory = staging_directory / "pictures" if pictures else None
            label_directory = staging_directory / "labels" if labels else None
            predictor = ImagePredictor(
                weights_path, config.imgsz, confidence_threshold, overlay_directory, label_directory
            )
            if label_directory:
                label_directory.mkdir()
                class_lines = "".join(f"{name}\n" for name in predictor.class_names)
                (label_directory / "classes.txt").write_text(class_lines, encoding="utf-8")
            return _predict_and_write_tables(staging_directory, image_paths, predictor)
