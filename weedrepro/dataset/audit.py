"""Audit a data set before a run (classes, groups, duplicates), and compare two versions of it by content."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple, overload

import cv2
import numpy as np
import pandas as pd

from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage, list_instances
from weedrepro.dataset.groups import (
    assign_groups,
    find_links,
    find_overlapping_pairs,
    flag_duplicates,
    load_custom_groups,
)
from weedrepro.dataset.image_io import compute_perceptual_hashes, load_image
from weedrepro.dataset.reading import DataSet, collapse_similar_messages, join_truncated, normalize_class_name
from weedrepro.dataset.sources import describe_published_counts, identify_published_dataset
from weedrepro.dataset.splits import MIN_GROUP_COUNT
from weedrepro.errors import UserError
from weedrepro.utils.progress import map_in_threads

MIN_TEST_BOX_COUNT = 10  # per class and test split; with fewer, one instance changes the AP by over ten points
TEST_FRACTION = 0.2  # assumed before the data are split
OCCUPANCY_GRID_SIZE = 64
HASH_INPUT_PX = 128
MAX_LISTED_ERRORS = 20

BOX_TOLERANCE_PX = 0.01  # at the smaller image size; stored boxes are rounded to 0.001
MAX_MEAN_PIXEL_DIFFERENCE = 6  # of 255, between thumbnails of one image at two sizes
THUMBNAIL_SIZE_WH = (32, 32)


@overload
def is_too_rare(test_box_count: float) -> bool: ...
@overload
def is_too_rare(test_box_count: pd.Series) -> pd.Series: ...
def is_too_rare(test_box_count: float | pd.Series) -> bool | pd.Series:
    """Return whether a class with `test_box_count` boxes in a test split is too rare to score there.

    `check`, the mean over classes, the bootstrap, the tables' marks and the recommendation all use this rule.
    """
    return test_box_count < MIN_TEST_BOX_COUNT


def box_table(images: list[AnnotatedImage]) -> pd.DataFrame:
    """Return `photo, class, x0, y0, x1, y1`, with a row for each box of `images`."""
    rows = [(instance.photo, instance.class_name, *instance.box) for instance in list_instances(images)]
    return pd.DataFrame(rows, columns=["photo", "class", *BOX_COLUMNS])


def class_table(images: list[AnnotatedImage]) -> pd.DataFrame:
    """Return the box count, image count and median box size of each class in `images`, the most frequent first."""
    boxes = box_table(images)
    boxes["long_side_px"] = np.maximum(boxes.x1 - boxes.x0, boxes.y1 - boxes.y0)
    aggregations = {
        "boxes": ("long_side_px", "size"),
        "photos": ("photo", "nunique"),
        "median long side (px)": ("long_side_px", "median"),
    }
    table = boxes.groupby("class").agg(**aggregations).round().astype(int)
    return table.sort_values("boxes", ascending=False).rename_axis(None)


def count_boxes_by_class(images: Iterable[AnnotatedImage]) -> Counter[str]:
    """Return the number of boxes of each class in `images`."""
    return Counter(class_name for image in images for class_name in image.classes)


def compute_background_fraction(image: AnnotatedImage) -> float:
    """Return the fraction of `image` that is outside all its boxes, estimated on a coarse grid."""
    is_background = np.ones((OCCUPANCY_GRID_SIZE, OCCUPANCY_GRID_SIZE), bool)
    grid_boxes_xyxy = np.rint(image.boxes_xyxy * OCCUPANCY_GRID_SIZE / np.tile(image.size_wh, 2)).astype(int)
    for x0, y0, x1, y1 in grid_boxes_xyxy:
        is_background[y0:y1, x0:x1] = False
    return float(is_background.mean())


def find_rare_classes(images: list[AnnotatedImage], groups: Sequence[str]) -> dict[str, str]:
    """Return the reason for each class that is too rare to score in an average test split of `images`.

    `groups` has the group of each image.
    """
    class_group_pairs = {
        (class_name, group) for image, group in zip(images, groups, strict=True) for class_name in image.classes
    }
    group_counts = Counter(class_name for class_name, _ in class_group_pairs)
    reasons = {}
    for class_name, box_count in count_boxes_by_class(images).most_common():
        if is_too_rare(TEST_FRACTION * box_count):
            reasons[class_name] = f"only {box_count} boxes"
        elif group_counts[class_name] < MIN_GROUP_COUNT:
            reasons[class_name] = f"in only {group_counts[class_name]} group(s)"
    return reasons


def describe_rare(images: list[AnnotatedImage], groups: Sequence[str]) -> str:
    """Return a sentence that lists the classes that `find_rare_classes` finds in `images` and their `groups`."""
    entries = [f"{class_name} ({reason})" for class_name, reason in find_rare_classes(images, groups).items()]
    if not entries:
        return "Every class has enough boxes to be scored."
    return f"Too rare to score: {join_truncated(entries)}."


def describe(dataset: DataSet) -> str:
    """Return a summary of `dataset`: its size, label format, background fraction and the reader's messages."""
    image_count = len(dataset.photos)
    box_counts = count_boxes_by_class(dataset.photos)
    lines = [f"{image_count} images with {box_counts.total()} boxes, labeled in {dataset.format}."]
    published_name = identify_published_dataset(box_counts)
    if published_name:
        lines.append(describe_published_counts(published_name, image_count, box_counts.total()))
    background_fraction = np.median([compute_background_fraction(image) for image in dataset.photos])
    lines.append(f"In the median image, {background_fraction:.0%} of the area is outside every box.")
    lines += collapse_similar_messages(dataset.notes)
    return "\n".join(lines)


def describe_groups(groups: Sequence[str], max_listed: int = 8) -> str:
    """Return the number of distinct `groups`, and up to `max_listed` of the largest, as text."""
    image_counts = Counter(groups)
    sentences = [f"{len(image_counts)} groups, which no split divides."]
    if len(image_counts) < MIN_GROUP_COUNT:
        sentences.append(f"A run needs at least {MIN_GROUP_COUNT}.")
    entries = [f"{group} ({count})" for group, count in image_counts.most_common() if count > 1]
    if entries and max_listed:
        sentences.append(f"Groups of several images: {join_truncated(entries, max_listed)}.")
    return " ".join(sentences)


def _hash_images(images: list[AnnotatedImage]) -> np.ndarray:
    """Return the perceptual hashes of `images`. Raise a single UserError that lists all unreadable files."""

    def try_hash_image(image: AnnotatedImage) -> np.ndarray | str:
        """Return the hashes of `image`, or an error message."""
        try:
            return compute_perceptual_hashes(load_image(image.file.path, HASH_INPUT_PX))
        except UserError as error:
            return str(error)

    results = list(map_in_threads(try_hash_image, images))
    error_messages = [result for result in results if isinstance(result, str)]
    if error_messages:
        raise UserError(join_truncated(error_messages, MAX_LISTED_ERRORS, "\n"))
    return np.array(results)


@dataclass(frozen=True)
class Audit:
    """A data set with its groups and duplicates. Its string form is the output of `weedrepro check`."""

    data: DataSet
    links: dict[str, np.ndarray]  # see `find_links`
    groups: list[str]  # one per image
    duplicate_ids: list[str]

    def __str__(self) -> str:
        duplicates = f"{len(self.duplicate_ids)} images are duplicates of another"
        if self.duplicate_ids:
            duplicates += f": {join_truncated(self.duplicate_ids)}"
        paragraphs = [
            describe(self.data),
            f"{class_table(self.data.photos).to_string()}\n{describe_rare(self.data.photos, self.groups)}",
            f"{describe_groups(self.groups)}\n{duplicates}.",
        ]
        return "\n\n".join(paragraphs)


def audit_dataset(dataset: DataSet, groups_setting: str = "") -> Audit:
    """Find the groups and duplicates in `dataset`. `groups_setting` is the setting `split.groups`.

    Every image is decoded, so a corrupt file raises a UserError.
    """
    image_ids = [image.name for image in dataset.photos]
    paths = [image.file.path for image in dataset.photos]
    custom_groups = load_custom_groups(image_ids, groups_setting)
    hashes = _hash_images(dataset.photos)
    duplicate_ids = list(compress(image_ids, flag_duplicates(image_ids, hashes)))
    links = find_links(image_ids, hashes, custom_groups, find_overlapping_pairs(paths, paths))
    return Audit(dataset, links, assign_groups(links, image_ids, custom_groups), duplicate_ids)


class DataChanges(NamedTuple):
    """The IDs of the images that differ between two versions of a data set."""

    relabeled: list[str]
    modified: list[str]  # their pixels differ
    added: list[str]
    removed: list[str]

    def describe(self) -> str:
        """Return one clause per kind of change, or an empty string if there is no change."""
        templates = (
            "the labels of {} image(s) differ",
            "the pixels of {} image(s) differ",
            "{} image(s) added",
            "{} image(s) removed",
        )
        return "; ".join(
            f"{template.format(len(image_ids))} ({join_truncated(image_ids, 3)})"
            for template, image_ids in zip(templates, self, strict=True)
            if image_ids
        )


def have_same_labels(first: AnnotatedImage, second: AnnotatedImage) -> bool:
    """Return whether `first` and `second` have the same classes and relative box coordinates, in any order."""
    first_classes = [normalize_class_name(class_name) for class_name in first.classes]
    second_classes = [normalize_class_name(class_name) for class_name in second.classes]
    if sorted(first_classes) != sorted(second_classes):
        return False
    if not first.boxes:
        return True
    common_size_wh = np.minimum(first.size_wh, second.size_wh)
    first_xyxy = first.boxes_xyxy * np.tile(common_size_wh / first.size_wh, 2)
    second_xyxy = second.boxes_xyxy * np.tile(common_size_wh / second.size_wh, 2)
    is_match = np.abs(first_xyxy[:, None] - second_xyxy).max(axis=2) <= BOX_TOLERANCE_PX
    is_match &= np.equal.outer(first_classes, second_classes)
    return bool(is_match.any(axis=0).all() and is_match.any(axis=1).all())


def have_similar_pixels(first_rgb: np.ndarray, second_rgb: np.ndarray) -> bool:
    """Return whether `first_rgb` and `second_rgb` differ by no more than resizing and JPEG compression explain."""
    first_thumbnail = cv2.resize(first_rgb, THUMBNAIL_SIZE_WH, interpolation=cv2.INTER_AREA)
    second_thumbnail = cv2.resize(second_rgb, THUMBNAIL_SIZE_WH, interpolation=cv2.INTER_AREA)
    return bool(cv2.absdiff(first_thumbnail, second_thumbnail).mean() <= MAX_MEAN_PIXEL_DIFFERENCE)


def is_copy_of(image: AnnotatedImage, source_path: Path) -> bool:
    """Return whether `image` is a copy, possibly resized, of the file at `source_path`."""
    return have_similar_pixels(image.file.read(), np.asarray(load_image(source_path, max(image.size_wh))))


def compare_labels(old_images: Iterable[AnnotatedImage], new_images: Iterable[AnnotatedImage]) -> DataChanges:
    """Return the changes from `old_images` to `new_images`. No image is decoded, so `modified` is empty."""
    old_by_id = {image.name: image for image in old_images}
    new_by_id = {image.name: image for image in new_images}
    relabeled_ids = [
        image_id
        for image_id, old_image in old_by_id.items()
        if image_id in new_by_id and not have_same_labels(old_image, new_by_id[image_id])
    ]
    return DataChanges(
        relabeled=relabeled_ids,
        modified=[],
        added=sorted(new_by_id.keys() - old_by_id.keys()),
        removed=sorted(old_by_id.keys() - new_by_id.keys()),
    )
