"""Copy-paste augmentation with real crops, without generation or blending.

`copy_paste` is the paper's baseline, `paste_into_site` implements the arm `matched_paste`, and `paste_instances` is
the class-balanced online copy-paste of the arm `fresh_paste`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from weedrepro.dataset.annotations import AnnotatedImage, Instance, Sample, SampleLike
from weedrepro.dataset.image_io import Box, resize_image
from weedrepro.synthesis.options import OnlinePasteOptions
from weedrepro.synthesis.sites import FALLBACK_SCALE_FACTORS, SiteRegion, sample_free_position
from weedrepro.utils.seeds import derive_rng

MIN_PASTED_SIDE_PX = 4
CROP_CACHE_BYTES = 2**27
CALIBRATION_ROUND_COUNT = 3
LAYOUTS_PER_CALIBRATION_ROUND = 150
MAX_CLASS_WEIGHT = 20  # relative to a class whose instances always fit


def copy_paste(
    sample: SampleLike, rng: np.random.Generator, *, plants: Sequence[Instance], probability: float
) -> Sample:
    """Return `sample` with, at `probability`, one random crop of `plants` pasted at a random position (paper §3.3).

    The crop may cover other boxes. `sample` is not modified.
    """
    image_rgb, boxes_xyxy, classes = sample
    if rng.random() >= probability:
        return Sample(image_rgb, boxes_xyxy, classes)
    instance = plants[int(rng.integers(len(plants)))]
    image_height, image_width = image_rgb.shape[:2]
    crop = instance.crop()[:image_height, :image_width]
    height, width = crop.shape[:2]
    x, y = rng.integers([image_width - width + 1, image_height - height + 1])
    pasted_rgb = image_rgb.copy()
    pasted_rgb[y : y + height, x : x + width] = crop
    return Sample(pasted_rgb, np.vstack([boxes_xyxy, [x, y, x + width, y + height]]), (*classes, instance.class_name))


def paste_into_site(
    image_rgb: np.ndarray, region: SiteRegion, crop: np.ndarray, covered_xyxy: Box | None = None
) -> np.ndarray:
    """Paste `crop` into `region` of `image_rgb`, in place, and return its xyxy box.

    The crop is resized to fit the region and keeps its aspect ratio. It is centered on the region or, as far as the
    region allows, on the box `covered_xyxy`, which it then hides.
    """
    crop_wh = np.array([crop.shape[1], crop.shape[0]])
    size_wh = np.rint(crop_wh * region.side_px / crop_wh.max()).astype(int).clip(min=1)
    if covered_xyxy is None:
        x, y = region.inner_xyxy[:2] + (region.side_px - size_wh) // 2
    else:
        position_xy = np.rint((np.add(covered_xyxy[:2], covered_xyxy[2:]) - size_wh) / 2).astype(int)
        x, y = position_xy.clip(region.inner_xyxy[:2], region.inner_xyxy[2:] - size_wh)
    width, height = size_wh
    image_rgb[y : y + height, x : x + width] = resize_image(crop, (width, height))
    return np.array([x, y, x + width, y + height])


@dataclass(frozen=True)
class InstanceBank:
    """The instances that `paste_instances` samples from, and the images that they are pasted into."""

    instances_by_class: Mapping[str, Sequence[Instance]]
    images: Sequence[AnnotatedImage] = ()  # the training images, on which the class probabilities are calibrated
    backgrounds: Sequence[AnnotatedImage] = ()
    # Class probabilities by maximum instance count. `compare=False` excludes the cache from the fingerprint.
    probability_cache: dict[int, np.ndarray] = field(default_factory=dict, compare=False, repr=False)


class _Placement(NamedTuple):
    """An instance, and the box that it is pasted into."""

    instance: Instance
    box_xyxy: list[int]


@cached(LRUCache(CROP_CACHE_BYTES, getsizeof=lambda crop: crop.nbytes))
def _read_cached_crop(instance: Instance) -> np.ndarray:
    """Return the rectangular crop of `instance`, background included.

    Segmenting the plant would lose thin leaf tips, so that its box would no longer match the annotation.
    """
    return instance.crop()


def _get_crop_size(instance: Instance) -> tuple[int, int]:
    """Return the width and height of the crop of `instance`, without reading its image."""
    x0, y0, x1, y1 = instance.box
    return int(np.ceil(x1)) - int(x0), int(np.ceil(y1)) - int(y0)


def _sample_instances(
    bank: InstanceBank, class_probabilities: np.ndarray, max_count: int, rng: np.random.Generator
) -> list[Instance]:
    """Sample 0 to `max_count` instances from `bank`: a class by `class_probabilities`, then an instance uniformly."""
    instance_groups = list(bank.instances_by_class.values())
    class_indices = rng.choice(len(instance_groups), size=rng.integers(max_count + 1), p=class_probabilities)
    sampled_groups = [instance_groups[class_index] for class_index in class_indices]
    return [group[rng.integers(len(group))] for group in sampled_groups]


def _place_instances(
    instances: Sequence[Instance], image_wh: tuple[int, int], occupied_xyxy: np.ndarray, rng: np.random.Generator
) -> Iterator[_Placement]:
    """Yield a placement for each of `instances` that fits into `image_wh` without intersecting `occupied_xyxy`.

    The largest are placed first, while most of the image is free. One that does not fit is downscaled, then skipped.
    """
    for instance in sorted(instances, key=lambda instance: -max(_get_crop_size(instance))):
        for scale_factor in (1, *FALLBACK_SCALE_FACTORS):
            width, height = (round(side_px * scale_factor) for side_px in _get_crop_size(instance))
            if min(width, height) < MIN_PASTED_SIDE_PX:
                break
            position_xy = sample_free_position((width, height), image_wh, occupied_xyxy, rng)
            if position_xy is not None:
                x, y = position_xy
                box_xyxy = [x, y, x + width, y + height]
                occupied_xyxy = np.vstack([occupied_xyxy, box_xyxy])
                yield _Placement(instance, box_xyxy)
                break


def estimate_class_probabilities(bank: InstanceBank, max_count: int) -> np.ndarray:
    """Return a sampling probability for each class of `bank`, such that all classes are pasted equally often.

    A class of large plants fits less often. Simulated layouts of up to `max_count` instances on `bank.images` measure
    each class's placement rate, and the class is weighted by its inverse.
    """
    class_count = len(bank.instances_by_class)
    probabilities = np.full(class_count, 1 / class_count)
    if not bank.images or class_count == 1:
        return probabilities
    rng = derive_rng("class chances")
    for _ in range(CALIBRATION_ROUND_COUNT):
        sampled_counts = Counter[str]()
        placed_counts = Counter[str]()
        for image_index in rng.integers(len(bank.images), size=LAYOUTS_PER_CALIBRATION_ROUND).tolist():
            image = bank.images[image_index]
            instances = _sample_instances(bank, probabilities, max_count, rng)
            placements = _place_instances(instances, image.size_wh, image.boxes_xyxy, rng)
            sampled_counts.update(instance.class_name for instance in instances)
            placed_counts.update(placement.instance.class_name for placement in placements)
        # A higher weight cannot help a class that never fits.
        weights = [
            min(sampled_counts[name] / placed_counts[name], MAX_CLASS_WEIGHT) if placed_counts[name] else 1
            for name in bank.instances_by_class
        ]
        probabilities = np.divide(weights, sum(weights))
    return probabilities


def paste_instances(
    sample: SampleLike, rng: np.random.Generator, *, bank: InstanceBank, options: OnlinePasteOptions
) -> Sample:
    """Return `sample` with up to `options.most_plants` instances of `bank` pasted at free positions.

    All classes are pasted equally often, each instance as close to its real size as fits. With probability
    `options.background_share`, one of `bank.backgrounds` replaces `sample` first. `sample` is not modified.
    """
    if bank.backgrounds and rng.random() < options.background_share:
        sample = bank.backgrounds[int(rng.integers(len(bank.backgrounds)))].read_sample()
    image_rgb, boxes_xyxy, classes = sample
    image_rgb = image_rgb.copy()
    image_wh = (image_rgb.shape[1], image_rgb.shape[0])

    max_count = options.most_plants
    if max_count not in bank.probability_cache:
        bank.probability_cache[max_count] = estimate_class_probabilities(bank, max_count)
    instances = _sample_instances(bank, bank.probability_cache[max_count], max_count, rng)

    for instance, (x0, y0, x1, y1) in _place_instances(instances, image_wh, boxes_xyxy, rng):
        crop = _read_cached_crop(instance)
        if crop.shape[:2] != (y1 - y0, x1 - x0):
            crop = resize_image(crop, (x1 - x0, y1 - y0))
        image_rgb[y0:y1, x0:x1] = crop
        boxes_xyxy = np.vstack([boxes_xyxy, [x0, y0, x1, y1]])
        classes = (*classes, instance.class_name)
    return Sample(image_rgb, boxes_xyxy, classes)
