"""Ultralytics datasets over a TrainingSet: whole images for mosaics, or random tiles.

Samples are passed in memory, so Ultralytics reads and writes no data directory.
"""

import random
from collections import deque
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from ultralytics.data import YOLODataset
from ultralytics.data.augment import Albumentations, Compose, Format, RandomHSV
from ultralytics.utils.ops import xyxy2xywhn

from weedrepro.dataset.annotations import Sample
from weedrepro.detector.options import PADDING_VALUE, Hyperparameters, TrainingSet

# The decoded images that one loader process keeps to sample tiles from. 48 images of 1,440 × 1,080 px fit.
MAX_BUFFER_IMAGES = 48
MAX_BUFFER_BYTES = 2**28
TILED_AREA_PER_LOAD = 0.25  # the total area of the tiles per decoded image, as a fraction of `imgsz` squared

PLANT_TILE_PROBABILITY = 0.8  # the other tiles are positioned uniformly, and provide background examples
MIN_VISIBLE_FRACTION = 0.25  # of a box's area inside the tile, for the box to be kept
MAX_ASPECT_JITTER = 0.15
# A tile's center stays this fraction of half a tile from the image's edge. The tile may so include a little padding,
# as a whole image does at inference.
MIN_EDGE_DISTANCE = 0.85


def resize_long_side(image: np.ndarray, long_side_px: int) -> np.ndarray:
    """Return `image` resized to `long_side_px`, with its aspect ratio kept."""
    height, width = image.shape[:2]
    scale_factor = long_side_px / max(height, width)
    size_wh = (max(1, round(width * scale_factor)), max(1, round(height * scale_factor)))
    return cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA if scale_factor < 0.5 else cv2.INTER_LINEAR)


def _sample_tile_center(sample: Sample, half_tile_wh: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample the center of a tile that extends `half_tile_wh` each way, in pixels of the image of `sample`.

    With `PLANT_TILE_PROBABILITY` the tile contains a plant, whose class is uniform over the image's classes.
    """
    image_wh = np.array([sample.image.shape[1], sample.image.shape[0]])
    mode_uniform, class_uniform, box_uniform = rng.random(3)
    offset_fractions_xy = rng.random(2)
    if sample.classes and mode_uniform < PLANT_TILE_PROBABILITY:
        class_names = sorted(set(sample.classes))
        class_name = class_names[int(class_uniform * len(class_names))]
        class_boxes_xyxy = sample.boxes_xyxy[np.array(sample.classes) == class_name]
        top_left_xy, bottom_right_xy = class_boxes_xyxy[int(box_uniform * len(class_boxes_xyxy))].reshape(2, 2)
        slack_wh = top_left_xy - bottom_right_xy + 2 * half_tile_wh  # the tile's size minus the box's
        center_xy = bottom_right_xy - half_tile_wh + offset_fractions_xy * slack_wh
    else:
        center_xy = offset_fractions_xy * image_wh
    margin_wh = MIN_EDGE_DISTANCE * half_tile_wh
    min_xy, max_xy = np.sort([margin_wh, image_wh - margin_wh], axis=0)  # reversed if the tile exceeds the image
    return center_xy.clip(min_xy, max_xy)


def _warp_image(
    image_rgb: np.ndarray, matrix: np.ndarray, translation_xy: np.ndarray, scale_factor: float, tile_px: int
) -> np.ndarray:
    """Return the tile of side `tile_px` that `matrix @ xy + translation_xy` maps `image_rgb` to.

    `scale_factor` is the mean scale of `matrix`. A strong reduction is antialiased, or bilinear sampling would skip
    pixels.
    """
    reduction = int(1 / scale_factor)
    if reduction > 1:
        image_rgb = cv2.resize(image_rgb, None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA)
        matrix = matrix * reduction
    # OpenCV's origin is the first pixel's center, and the boxes' origin is its corner.
    affine_matrix = np.column_stack([matrix, translation_xy + matrix.sum(axis=1) / 2 - 0.5])
    return cv2.warpAffine(image_rgb, affine_matrix, (tile_px, tile_px), borderValue=(PADDING_VALUE,) * 3)


def sample_tile(sample: Sample, hyperparameters: Hyperparameters, rng: np.random.Generator) -> Sample:
    """Return a randomly scaled, flipped and transposed square crop of `sample`, of side `hyperparameters.tile`.

    The scale is that of the whole image at the long side `imgsz`, jittered by a factor of up to 1 + `scale`.
    """
    tile_px = hyperparameters.tile
    base_scale_factor = hyperparameters.imgsz / max(sample.image.shape[:2])
    scale_factor = base_scale_factor * (1 + hyperparameters.scale) ** rng.uniform(-1, 1)
    max_aspect_ratio = 1 + min(hyperparameters.scale, MAX_ASPECT_JITTER)
    scale_factors_xy = scale_factor * max_aspect_ratio ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    flip_x, flip_y, transpose = rng.random(3) < (0.5, hyperparameters.flipud, hyperparameters.turn)
    matrix = np.diag(scale_factors_xy * (-1 if flip_x else 1, -1 if flip_y else 1))
    if transpose:
        matrix = matrix[::-1]
    center_xy = _sample_tile_center(sample, tile_px / 2 / scale_factors_xy, rng)
    translation_xy = tile_px / 2 - matrix @ center_xy

    # Corners have the shape (box, 2, xy). A flip exchanges a box's corners, and sorting restores their order.
    corners = np.sort(sample.boxes_xyxy.reshape(-1, 2, 2) @ matrix.T + translation_xy, axis=1)
    visible_corners = corners.clip(0, tile_px)
    full_wh = np.ptp(corners, axis=1)
    visible_wh = np.ptp(visible_corners, axis=1)
    is_kept = (visible_wh.prod(axis=1) >= MIN_VISIBLE_FRACTION * full_wh.prod(axis=1)) & (visible_wh.min(axis=1) >= 1)
    return Sample(
        _warp_image(sample.image, matrix, translation_xy, scale_factor, tile_px),
        visible_corners[is_kept].reshape(-1, 4),
        tuple(np.array(sample.classes)[is_kept].tolist()),
    )


class ImageDataset(YOLODataset):
    """The whole images of `training_set`, with Ultralytics' augmentation as its trainer's `args` configure it."""

    def __init__(self, training_set: TrainingSet, class_names: Sequence[str], args: Any) -> None:
        self.training_set = training_set
        self.class_ids = {class_name: index for index, class_name in enumerate(class_names)}
        data = {"names": dict(enumerate(class_names)), "channels": 3}
        super().__init__(img_path="", imgsz=args.imgsz, hyp=args, data=data)
        self.buffer = list(range(len(self)))  # the indices that a mosaic samples its other images from

    def get_img_files(self, img_path: object) -> list[str]:
        return [image.name for image in self.training_set.photos]

    def get_labels(self) -> list[dict[str, Any]]:
        return [
            self._create_label(image.name, image.size_wh, image.boxes_xyxy, image.classes)
            for image in self.training_set.photos
        ]

    def build_transforms(self, hyp: Any = None) -> Any:
        """Return Ultralytics' transforms, without the blur, grayscale and CLAHE that albumentations would add.

        Otherwise the results would depend on whether that library is installed.
        """
        pipeline = super().build_transforms(hyp)
        pipeline.transforms = [step for step in pipeline.transforms if not isinstance(step, Albumentations)]
        return pipeline

    def close_mosaic(self, hyp: Any) -> None:
        """Disable mosaics for the final epochs, and switch to the training set's `last_steps` if it has any."""
        super().close_mosaic(hyp)
        if self.training_set.last_steps:
            self.training_set = TrainingSet(self.training_set.photos, self.training_set.last_steps)

    def get_image_and_label(self, index: int) -> dict[str, Any]:
        """Load and transform the image `index`. A mosaic calls this once for each of its four images."""
        image = self.training_set.photos[index]
        # An arm without a transform consumes a seed too, so that all arms get the same mosaics, flips and colors.
        seed = random.getrandbits(32)
        return self._convert_sample(image.name, self.training_set.load(image, seed))

    def _create_label(
        self, image_name: str, size_wh: tuple[int, int], boxes_xyxy: np.ndarray, classes: Sequence[str]
    ) -> dict[str, Any]:
        """Return Ultralytics' label dictionary for `boxes_xyxy`, which are in pixels of an image of `size_wh`."""
        return {
            "im_file": image_name,
            "cls": np.array([self.class_ids[class_name] for class_name in classes], np.float32).reshape(-1, 1),
            "bboxes": xyxy2xywhn(boxes_xyxy.astype(np.float32), *size_wh),
            "segments": [],
            "keypoints": None,
            "normalized": True,
            "bbox_format": "xywh",
        }

    def _convert_sample(self, image_name: str, sample: Sample) -> dict[str, Any]:
        """Return `sample` as the input of Ultralytics' transforms: a label dictionary with a BGR image at `imgsz`."""
        height, width = sample.image.shape[:2]
        label = self._create_label(image_name, (width, height), sample.boxes_xyxy, sample.classes)
        label["img"] = cv2.cvtColor(resize_long_side(sample.image, self.imgsz), cv2.COLOR_RGB2BGR)
        label["ori_shape"] = (height, width)
        label["resized_shape"] = label["img"].shape[:2]
        return self.update_labels_info(label)


class TileDataset(ImageDataset):
    """Random tiles of `training_set`. An epoch has `hyperparameters.tiles_per_epoch`, whatever the image count."""

    def __init__(
        self, training_set: TrainingSet, class_names: Sequence[str], args: Any, hyperparameters: Hyperparameters
    ) -> None:
        self.hyperparameters = hyperparameters
        max_image_bytes = max(3 * image.size_wh[0] * image.size_wh[1] for image in training_set.photos)
        self.buffer_length = min(MAX_BUFFER_IMAGES, max(1, MAX_BUFFER_BYTES // max_image_bytes))
        self.sample_buffer = deque[Sample](maxlen=self.buffer_length)
        self.pending_indices: list[int] = []  # the images that the current pass has not loaded yet
        # Decoding a large image costs as much as training on a tile, so each load provides several tiles.
        self.tiles_per_load = max(1, TILED_AREA_PER_LOAD * (hyperparameters.imgsz / hyperparameters.tile) ** 2)
        super().__init__(training_set, class_names, args)

    def __len__(self) -> int:
        return self.hyperparameters.tiles_per_epoch

    def build_transforms(self, hyp: Any = None) -> Any:
        """Return color jitter and formatting only. `sample_tile` does the geometric augmentation."""
        return Compose([RandomHSV(hyp.hsv_h, hyp.hsv_s, hyp.hsv_v), Format(bgr=0)])

    def get_image_and_label(self, index: int) -> dict[str, Any]:
        """Return a random tile of a newly loaded image or of a buffered one. `index` is ignored."""
        rng = np.random.default_rng(random.getrandbits(32))
        if len(self.sample_buffer) < self.buffer_length or rng.random() * self.tiles_per_load < 1:
            sample = self._load_next_sample(rng)
            self.sample_buffer.append(sample)
        else:
            sample = self.sample_buffer[rng.integers(self.buffer_length)]
        return self._convert_sample("tile", sample_tile(sample, self.hyperparameters, rng))

    def _load_next_sample(self, rng: np.random.Generator) -> Sample:
        """Load the next image of a random permutation, which is resampled from `rng` after each pass."""
        images = self.training_set.photos
        if not self.pending_indices:
            self.pending_indices = rng.permutation(len(images)).tolist()
        return self.training_set.load(images[self.pending_indices.pop()], int(rng.integers(2**32)))
