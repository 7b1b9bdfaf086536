"""The detector's training set and hyperparameters, and the rules that select its image and tile sizes.

This module does not import torch, so that loading the settings is fast. docs/method.md describes the
size rules.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple

import cloudpickle
import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from weedrepro.dataset.annotations import AnnotatedImage, Sample, SampleLike
from weedrepro.utils.options import Options

STRIDE = 32  # the network's largest stride, which must divide the input's sides
PADDING_VALUE = 114  # the gray that Ultralytics pads with
MAX_DETECTIONS = 1000  # per image
COUNTING_NMS_IOU = 0.4  # two boxes with a higher IoU are counted as one plant
EXPORT_FORMAT = 2  # the version of the directory that `weedrepro export` writes
MIN_DECODED_IMAGE_PX = 1000  # for counting, an image is decoded with at least this long side, and at least `imgsz`
TILING_FIELDS = {"tile", "tiles_per_epoch", "turn"}  # the hyperparameters that Ultralytics does not know

# Limits of the size rules, as multiples of the setting `photos.plant_px`:
MIN_PLANT_SIZE_FACTOR = 0.5  # a typical plant in the detector's input
MAX_IMAGE_SIZE_FACTOR = 40  # the detector's input
MIN_STORED_IMAGE_SIZE_FACTOR = 10  # a run's stored images, so that close-ups keep detail for the generator

MIN_CLASS_BOX_COUNT = 25  # a class with fewer boxes cannot be scored reliably, and does not set the image size
LARGE_PLANT_QUANTILE = 0.9  # of the plant sizes that must fit into a tile
MAX_PASSES_PER_EPOCH = 3  # over the data set's pixels, so that a small data set trains quickly

SampleTransform = Callable[[Sample, np.random.Generator], SampleLike]


@dataclass(frozen=True)
class TrainingSet:
    """The data that an arm trains on.

    Attributes:
        photos: The training images.
        each_step: A transform `(sample, rng) -> sample` that is applied each time an image is loaded. It may return a
            plain tuple `(image_rgb, boxes_xyxy, classes)`.
        last_steps: A transform that replaces `each_step` in the last `close_mosaic` epochs.
    """

    photos: list[AnnotatedImage]
    each_step: SampleTransform | None = None
    last_steps: SampleTransform | None = None

    def load(self, image: AnnotatedImage, seed: int) -> Sample:
        """Read `image`, and apply `each_step` to it with a random generator seeded by `seed`."""
        sample = image.read_sample()
        if self.each_step is None:
            return sample
        return Sample(*self.each_step(sample, np.random.default_rng(seed)))

    def __reduce__(self) -> tuple[Callable[[bytes], "TrainingSet"], tuple[bytes]]:
        """Serialize with cloudpickle. Data loader workers use plain pickle, which fails on a notebook's function."""
        return _unpickle_training_set, (cloudpickle.dumps(vars(self)),)


def _unpickle_training_set(pickled_fields: bytes) -> TrainingSet:
    return TrainingSet(**cloudpickle.loads(pickled_fields))


class Hyperparameters(Options):
    """Ultralytics' training arguments, plus `TILING_FIELDS` and the Muon optimizer. The defaults are the paper's."""

    imgsz: int = Field(default=1024, ge=64, multiple_of=32)
    epochs: PositiveInt = 48
    batch: PositiveInt = 4
    nbs: PositiveInt = 64
    optimizer: Literal["SGD", "AdamW", "Muon"] = "SGD"
    lr0: PositiveFloat = 0.01
    lrf: PositiveFloat = 0.01
    warmup_epochs: NonNegativeFloat = 3
    warmup_bias_lr: NonNegativeFloat = 0.1
    close_mosaic: NonNegativeInt = 9
    mosaic: float = Field(default=1.0, ge=0, le=1)
    scale: float = Field(default=0.5, ge=0, lt=1)
    flipud: float = Field(default=0.0, ge=0, le=1)
    freeze: int = Field(default=0, ge=0, le=22)  # the number of leading layers that are not trained
    tile: int = Field(default=0, ge=0, multiple_of=32)  # if above 0, train on square crops of this side, not mosaics
    tiles_per_epoch: PositiveInt = 1024
    turn: float = Field(default=0.0, ge=0, le=1)  # the probability that a tile's axes are swapped (a 90° rotation)


class PlantSizes(NamedTuple):
    """The size statistics of a data set. The field names are the columns of plant_sizes.csv."""

    typical: float  # a typical plant's long side, as a fraction of its image's long side
    large: float  # the same for a large plant
    photo_px: int  # the median long side of the original images
    photos: int  # the image count

    @classmethod
    def of(cls, images: Sequence[AnnotatedImage]) -> "PlantSizes":
        """Measure the boxes of `images`.

        `typical` is the smallest median of any class with `MIN_CLASS_BOX_COUNT` boxes, or else of the most frequent
        class. `large` is the median over the classes of their `LARGE_PLANT_QUANTILE`.
        """
        import pandas as pd  # slow to import, and not needed to load the settings

        rows = [
            (class_name, max(x1 - x0, y1 - y0) / max(image.size_wh))
            for image in images
            for class_name, (x0, y0, x1, y1) in zip(image.classes, image.boxes, strict=True)
        ]
        sides_by_class = pd.DataFrame(rows, columns=["class", "side"]).groupby("class")["side"]
        box_counts = sides_by_class.size()
        has_enough_boxes = box_counts >= min(MIN_CLASS_BOX_COUNT, box_counts.max())
        typical_side = float(sides_by_class.median()[has_enough_boxes].min())
        large_side = float(sides_by_class.quantile(LARGE_PLANT_QUANTILE).median())
        return cls(
            typical=max(round(typical_side, 4), 1e-4),
            large=round(large_side, 4),
            photo_px=int(np.median([max(image.size_wh) for image in images])),
            photos=len(images),
        )


class Tiling(NamedTuple):
    """The values of the hyperparameters `tile` and `tiles_per_epoch`."""

    tile_px: int
    tiles_per_epoch: int


def _round_to_stride(length_px: float) -> int:
    """Round `length_px` to a multiple of `STRIDE`, and to at least two strides."""
    return max(2, round(length_px / STRIDE)) * STRIDE


def select_detector_image_size(sizes: PlantSizes, plant_px: int) -> int:
    """Return the long side of the detector's input for the plant `sizes`. It does not upscale the images.

    A plant that spans a tenth of its image measures `plant_px` in the input. One a quarter as large measures half of
    that, because a larger input costs time and leaves less context around the plant in a tile.
    """
    target_plant_px = plant_px * max((10 * sizes.typical) ** 0.5, MIN_PLANT_SIZE_FACTOR)
    return _round_to_stride(min(target_plant_px / sizes.typical, MAX_IMAGE_SIZE_FACTOR * plant_px, sizes.photo_px))


def select_stored_image_size(requested_px: int | Literal["auto"], sizes: PlantSizes, plant_px: int) -> int:
    """Return the long side that a run downscales its images to: `requested_px`, or for "auto" one that fits `sizes`."""
    if requested_px != "auto":
        return requested_px
    return max(select_detector_image_size(sizes, plant_px), MIN_STORED_IMAGE_SIZE_FACTOR * plant_px)


def select_tiling(tile_px: int, tiles_per_epoch: int, imgsz: int, sizes: PlantSizes) -> Tiling:
    """Return the requested `tile_px` and `tiles_per_epoch`, adjusted to the plant `sizes`.

    The tile grows to twice a large plant's side, up to the whole image of `imgsz`. The tile count keeps the requested
    pixels per epoch, up to `MAX_PASSES_PER_EPOCH` passes over the data set.
    """
    side_px = min(imgsz, max(tile_px, _round_to_stride(2 * sizes.large * imgsz)))
    pixels_per_epoch = min(tiles_per_epoch * tile_px**2, MAX_PASSES_PER_EPOCH * sizes.photos * imgsz**2)
    return Tiling(side_px, ceil(pixels_per_epoch / side_px**2))
