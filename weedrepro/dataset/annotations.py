"""Annotated images, instances and training samples, with box arithmetic and sampling by class."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from weedrepro.dataset.image_io import (
    Box,
    ImageFile,
    Overlay,
    crop_center_square,
    crop_square_around,
    read_cached_image,
)
from weedrepro.utils.seeds import derive_rng

BOX_COLUMNS = ["x0", "y0", "x1", "y1"]


class Sample(NamedTuple):
    """A decoded training sample: an RGB image, its boxes in pixels, and the class name of each box."""

    image: np.ndarray
    boxes_xyxy: np.ndarray
    classes: tuple[str, ...]


# A Sample, or a plain tuple of its fields, as a notebook or a user-defined transform may provide.
SampleLike = tuple[np.ndarray, np.ndarray, tuple[str, ...]]


@dataclass(frozen=True)
class AnnotatedImage:
    """An image file with its bounding boxes, and the class name of each box."""

    name: str  # the image's path relative to the data set
    file: ImageFile
    size_wh: tuple[int, int]
    boxes: tuple[Box, ...]
    classes: tuple[str, ...]
    overlays: tuple[Overlay, ...] = ()

    @property
    def boxes_xyxy(self) -> np.ndarray:
        """The boxes as a float array of shape (box count, 4)."""
        return np.array(self.boxes, float).reshape(-1, 4)

    def read(self) -> np.ndarray:
        """Return the RGB image with its overlays applied, as an array that the caller may modify."""
        return read_cached_image(self.file, self.overlays).copy()

    def read_sample(self) -> Sample:
        """Return the decoded image with its boxes and class names."""
        return Sample(self.read(), self.boxes_xyxy, self.classes)


@dataclass(frozen=True)
class Instance:
    """One annotated object: a bounding box in an image file, and its class name."""

    photo: str  # the `name` of the AnnotatedImage that contains it
    file: ImageFile
    box: Box
    class_name: str

    def crop(self) -> np.ndarray:
        """Return the RGB crop of the box, which is rounded outward to whole pixels."""
        x0, y0, x1, y1 = self.box
        return read_cached_image(self.file)[int(y0) : int(np.ceil(y1)), int(x0) : int(np.ceil(x1))].copy()

    def square(self, side_px: int, margin: float | None) -> np.ndarray:
        """Return a square crop of the instance, resized to `side_px`.

        The square encloses the box, with `margin` (a fraction of the box's long side) added on each side. If `margin`
        is None, it is the largest square inside the box.
        """
        if margin is None:
            return crop_center_square(self.crop(), side_px)
        return crop_square_around(read_cached_image(self.file), self.box, side_px, margin)


def list_class_names(images: Iterable[AnnotatedImage]) -> list[str]:
    """Return the distinct class names in `images`, sorted."""
    return sorted({class_name for image in images for class_name in image.classes})


def list_instances(images: Iterable[AnnotatedImage], excluded_classes: Iterable[str] = ()) -> list[Instance]:
    """Return an Instance for every box in `images` whose class is not in `excluded_classes`."""
    return [
        Instance(image.name, image.file, box, class_name)
        for image in images
        for box, class_name in zip(image.boxes, image.classes, strict=True)
        if class_name not in excluded_classes
    ]


def scale_boxes(image: AnnotatedImage, size_wh: tuple[int, int]) -> tuple[Box, ...]:
    """Return the boxes of `image` in the coordinates of a copy that is resized to `size_wh`."""
    scale_factors = np.tile(np.divide(size_wh, image.size_wh), 2)
    return tuple(map(tuple, (image.boxes_xyxy * scale_factors).round(3).tolist()))


def compute_box_areas(boxes_xyxy: np.ndarray) -> np.ndarray:
    """Return the area of each box of the (n, 4) array `boxes_xyxy`."""
    return (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).prod(axis=1)


def compute_intersection_areas(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection areas of the n boxes `first_xyxy` with the m boxes `second_xyxy`."""
    top_left_xy = np.maximum(first_xyxy[:, None, :2], second_xyxy[None, :, :2])
    bottom_right_xy = np.minimum(first_xyxy[:, None, 2:], second_xyxy[None, :, 2:])
    return (bottom_right_xy - top_left_xy).clip(min=0).prod(axis=2)


def compute_iou(first_xyxy: np.ndarray, second_xyxy: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection over union of the n boxes `first_xyxy` with the m boxes `second_xyxy`."""
    intersection_areas = compute_intersection_areas(first_xyxy, second_xyxy)
    union_areas = compute_box_areas(first_xyxy)[:, None] + compute_box_areas(second_xyxy) - intersection_areas
    return intersection_areas / np.maximum(union_areas, 1e-12)


def get_class_name(instance: Instance) -> str:
    return instance.class_name


def group_indices_by_class(items: Iterable[Any], key: Callable[[Any], str] = get_class_name) -> dict[str, list[int]]:
    """Return the indices of `items` for each class name. `key` returns an item's class name."""
    indices_by_class = defaultdict(list)
    for index, item in enumerate(items):
        indices_by_class[key(item)].append(index)
    return dict(indices_by_class)


def sample_by_class[Item](
    items: Sequence[Item], key: Callable[[Item], str], max_per_class: int, seed: int
) -> dict[str, list[Item]]:
    """Sample up to `max_per_class` of `items` per class, without replacement. `key` returns an item's class name."""
    shuffled = [items[index] for index in derive_rng(seed).permutation(len(items)).tolist()]
    indices_by_class = group_indices_by_class(shuffled, key)
    return {
        class_name: [shuffled[index] for index in indices_by_class[class_name][:max_per_class]]
        for class_name in sorted(indices_by_class)
    }


def sample_evenly(instances: Sequence[Instance], max_count: int, seed: int) -> list[Instance]:
    """Sample up to `max_count` of `instances`, round-robin over the classes."""
    if len(instances) <= max_count:
        return list(instances)
    samples_by_class = sample_by_class(instances, get_class_name, max_count, seed)
    interleaved = [instance for row in zip_longest(*samples_by_class.values()) for instance in row if instance]
    return interleaved[:max_count]
