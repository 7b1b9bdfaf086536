"""Write annotated images as a YOLO or COCO data set."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import yaml

from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage, list_class_names
from weedrepro.dataset.image_io import Box, save_jpeg
from weedrepro.utils.io import write_csv

Format = Literal["yolo", "coco"]
RealBoxes = Mapping[str, Sequence[Box]]  # by image name


def flag_synthetic_boxes(image: AnnotatedImage, real_boxes: RealBoxes) -> list[bool]:
    """Return, for each box of `image`, whether it is absent from that image's entry in `real_boxes`."""
    return [box not in real_boxes[image.name] for box in image.boxes]


def format_yolo_labels(
    boxes_xyxy: np.ndarray, box_classes: Sequence[str], size_wh: tuple[int, int], class_names: Sequence[str]
) -> str:
    """Return the YOLO label file for `boxes_xyxy` in an image of `size_wh`.

    `box_classes` has the class name of each box, whose index in `class_names` is its class id.
    """
    corners = boxes_xyxy.reshape(-1, 2, 2) / size_wh
    boxes_cxcywh = np.c_[corners.mean(axis=1), corners[:, 1] - corners[:, 0]]
    lines = []
    for class_name, box in zip(box_classes, boxes_cxcywh, strict=True):
        coordinates = " ".join(f"{value:.6f}" for value in box)
        lines.append(f"{class_names.index(class_name)} {coordinates}\n")
    return "".join(lines)


def _write_yolo_labels(directory: Path, images: Mapping[str, AnnotatedImage], class_names: Sequence[str]) -> None:
    """Write a label file into `directory`/labels for each of `images`, which are keyed by output file name."""
    (directory / "labels").mkdir()
    for file_name, image in images.items():
        text = format_yolo_labels(image.boxes_xyxy, image.classes, image.size_wh, class_names)
        (directory / "labels" / file_name).with_suffix(".txt").write_text(text, encoding="utf-8")


def _write_coco_labels(
    directory: Path, images: Mapping[str, AnnotatedImage], class_names: Sequence[str], real_boxes: RealBoxes
) -> None:
    """Write `_annotations.coco.json` into `directory` for `images`, which are keyed by output file name."""
    image_entries = []
    annotations: list[dict[str, Any]] = []
    for image_id, (file_name, image) in enumerate(images.items(), 1):
        width, height = image.size_wh
        image_entries.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        synthetic_flags = flag_synthetic_boxes(image, real_boxes)
        for (x0, y0, x1, y1), class_name, is_synthetic in zip(image.boxes, image.classes, synthetic_flags, strict=True):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": class_names.index(class_name) + 1,
                "iscrowd": 0,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "area": (x1 - x0) * (y1 - y0),
                "synthetic": is_synthetic,
            }
            annotations.append(annotation)
    categories = [{"id": index, "name": name, "supercategory": "plant"} for index, name in enumerate(class_names, 1)]
    document = {"info": {}, "images": image_entries, "annotations": annotations, "categories": categories}
    (directory / "_annotations.coco.json").write_text(json.dumps(document), encoding="utf-8")


def _build_file_name(split: str, index: int, image: AnnotatedImage) -> str:
    """Return a portable file name for `image`. `index` keeps images with the same stem distinct within `split`."""
    stem = re.sub(r"[^A-Za-z0-9-]+", "_", Path(image.name).stem)[:40]
    return f"{split}_{index:05d}_{stem}.jpg"


def _write_image(image: AnnotatedImage, path: Path) -> None:
    """Write `image` to `path` as a JPEG. One that is already a JPEG and has no overlays is copied, not re-encoded."""
    if image.overlays or image.file.path.suffix != ".jpg":
        save_jpeg(image.read(), path)
    else:
        shutil.copyfile(image.file.path, path)


def write_dataset(
    output_directory: Path,
    splits: Mapping[str, Sequence[AnnotatedImage]],
    source_images: Sequence[AnnotatedImage],
    label_format: Format,
) -> None:
    """Write a subdirectory in `label_format` for each of `splits`, and `boxes.csv`, into `output_directory`.

    A box is marked as synthetic if the image of the same name in `source_images` does not have it.
    """
    real_boxes = {image.name: image.boxes for image in source_images}
    class_names = list_class_names(source_images)
    rows = []
    for split, split_images in splits.items():
        images = {_build_file_name(split, index, image): image for index, image in enumerate(split_images)}
        split_directory = output_directory / split
        image_directory = split_directory / "images" if label_format == "yolo" else split_directory
        image_directory.mkdir(parents=True)
        for file_name, image in images.items():
            _write_image(image, image_directory / file_name)
            synthetic_flags = flag_synthetic_boxes(image, real_boxes)
            for class_name, box, is_synthetic in zip(image.classes, image.boxes, synthetic_flags, strict=True):
                rows.append((split, file_name, image.name, class_name, *box, is_synthetic))
        if label_format == "yolo":
            _write_yolo_labels(split_directory, images, class_names)
        else:
            _write_coco_labels(split_directory, images, class_names, real_boxes)
    box_table = pd.DataFrame(rows, columns=["split", "file", "photo", "class", *BOX_COLUMNS, "synthetic"])
    write_csv(box_table, output_directory / "boxes.csv")
    if label_format == "yolo":
        config = {"train": "train/images", "val": "valid/images", "test": "test/images", "names": class_names}
        (output_directory / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
