"""Label an inserted weed with a bounding box, or reject it (paper §2.2, §2.3)."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from weedrepro.dataset.annotations import compute_box_areas, compute_intersection_areas, compute_iou
from weedrepro.synthesis.matting import compute_plant_matte
from weedrepro.synthesis.options import LabelOptions, MatteLabelOptions, scale_of
from weedrepro.synthesis.sites import SiteRegion

LARGE_SITE_PX = 200  # a site of at least this side, in a 1024 px image, is eroded by 4 px instead of 1
MAX_GAP_FRACTION = 0.04  # of a site's side: plant pixels this close are one region, as a thin leaf's fragments are
MIN_REGION_RATIO = 0.1  # a region with fewer pixels than this fraction of the largest one's is a speck
MIN_GREEN_FRACTION = 0.05  # of a class's median crop, for the paper's hue rule to apply
MATTE_MIN_PLANT_FRACTION = 0.03  # used with the matte where `labels.min_plant_fraction` is 0, as in the profile `paper`


class Label(NamedTuple):
    """The bounding box of an inserted weed, and its source. The source "replaced" rejects the weed."""

    source: Literal["detector", "colour", "replaced"]
    box_xyxy: np.ndarray
    confidence: float  # of the matching detection, or 0 if there is none


# (image_rgb, region, detected_xyxy, confidences, options) -> Label. See `label_site`.
LabelRule = Callable[[np.ndarray, SiteRegion, np.ndarray, np.ndarray, LabelOptions], Label]


def threshold_plant_pixels(image_rgb: np.ndarray, options: LabelOptions) -> np.ndarray:
    """Return a boolean mask of the pixels that have a plant's color: by `options.hue`, or by the learned matte."""
    if isinstance(options, MatteLabelOptions):
        return compute_plant_matte(image_rgb, np.array(options.plant_colors, np.float32)) > 0.5
    hue, saturation, _ = cv2.split(cv2.cvtColor(image_rgb, cv2.COLOR_RGB2HSV))
    min_hue, max_hue = options.hue
    return (hue >= min_hue) & (hue <= max_hue) & (saturation >= options.least_saturation)


def is_green(crops: Iterable[np.ndarray], options: LabelOptions) -> bool:
    """Return whether the color thresholds in `options` select enough pixels of a class's real `crops` to label it."""
    green_fractions = [threshold_plant_pixels(crop, options).mean() for crop in crops]
    return bool(np.median(green_fractions) >= MIN_GREEN_FRACTION)


def select_label_options(crops: Sequence[np.ndarray], options: LabelOptions, plant_colors: np.ndarray) -> LabelOptions:
    """Return `options` if their hue range segments a class's `crops`, else options that use the matte `plant_colors`.

    The hue range must select most of the matte's plant pixels, and mostly those. That holds for a thin green grass,
    however little of its box it fills. It fails for a red weed, and on a green background.
    """
    overrides = {
        "hue": (0, 180),  # for a user-defined rule that reads the hue range itself
        "least_saturation": 0,
        "plant_colors": plant_colors.tolist(),
        "min_plant_fraction": options.min_plant_fraction or MATTE_MIN_PLANT_FRACTION,
    }
    matte_options = MatteLabelOptions.model_validate(options.model_dump() | overrides)
    is_in_matte = np.concatenate([threshold_plant_pixels(crop, matte_options).ravel() for crop in crops])
    is_in_hue_range = np.concatenate([threshold_plant_pixels(crop, options).ravel() for crop in crops])
    agreeing_count = np.count_nonzero(is_in_matte & is_in_hue_range)
    return options if 2 * agreeing_count > max(is_in_matte.sum(), is_in_hue_range.sum()) else matte_options


def remove_specks(mask: np.ndarray, min_plant_fraction: float) -> np.ndarray:
    """Return `mask` without its small connected regions. It is empty if no region covers `min_plant_fraction` of it."""
    kernel_px = 1 + round(MAX_GAP_FRACTION * len(mask))
    dilated_mask = cv2.dilate(mask.astype(np.uint8), np.ones((kernel_px, kernel_px), np.uint8))
    region_count, region_ids = cv2.connectedComponents(dilated_mask)
    pixel_counts = np.bincount(region_ids[mask], minlength=region_count)
    if pixel_counts.max() < min_plant_fraction * mask.size:
        return np.zeros_like(mask)
    is_large_region = pixel_counts >= MIN_REGION_RATIO * pixel_counts.max()
    return mask & is_large_region[region_ids]


def has_inserted_plant(blended_rgb: np.ndarray, original_rgb: np.ndarray, options: LabelOptions) -> bool:
    """Return whether `blended_rgb` has a large enough region of new plant pixels. True if `options` set no minimum.

    Moss or an unlabeled plant has a plant's color too, but is in `original_rgb` already.
    """
    if not options.min_plant_fraction or options.accepts_every_pixel:
        return True
    is_inserted = threshold_plant_pixels(blended_rgb, options) & ~threshold_plant_pixels(original_rgb, options)
    return bool(remove_specks(is_inserted, options.min_plant_fraction).any())


def green_pixels(site_rgb: np.ndarray, scale: float, options: LabelOptions) -> np.ndarray:
    """Return a uint8 mask of the plant pixels in `site_rgb`, without specks and slightly dilated.

    `scale` is `scale_of` the whole image. The paper removes specks by erosion. With `options.min_plant_fraction`, they
    are removed by area instead, which preserves thin leaves.
    """
    is_plant = threshold_plant_pixels(site_rgb, options)
    radius_px = scale * (4 if len(site_rgb) >= LARGE_SITE_PX * scale else 1)
    erosion_px = round(radius_px)
    dilation_px = round(2 * radius_px)
    kernel = np.ones((3, 3), np.uint8)
    if options.min_plant_fraction:
        cleaned_mask = remove_specks(is_plant, options.min_plant_fraction).astype(np.uint8)
        return cv2.dilate(cleaned_mask, kernel, iterations=dilation_px - erosion_px)  # the same net growth
    eroded_mask = cv2.erode(is_plant.astype(np.uint8), kernel, iterations=erosion_px)
    return cv2.dilate(eroded_mask, kernel, iterations=dilation_px)


def colour_box(image_rgb: np.ndarray, region: SiteRegion, options: LabelOptions) -> np.ndarray | None:
    """Return the xyxy bounding box of the plant pixels in `region` of `image_rgb`.

    Return None if the box is smaller than `options.least_area` or `options.least_side_px`.
    """
    scale = scale_of((image_rgb.shape[1], image_rgb.shape[0]))
    x0, y0, x1, y1 = region.inner_xyxy
    x, y, width, height = cv2.boundingRect(green_pixels(image_rgb[y0:y1, x0:x1], scale, options))
    min_area = options.least_area * compute_box_areas(region.padded_xyxy[np.newaxis])[0]
    min_side_px = max(1, options.least_side_px * scale)
    if width * height < min_area or min(width, height) < min_side_px:
        return None
    return np.array([x0 + x, y0 + y, x0 + x + width, y0 + y + height])


def label_site(
    image_rgb: np.ndarray, region: SiteRegion, detected_xyxy: np.ndarray, confidences: np.ndarray, options: LabelOptions
) -> Label:
    """Return the label of the weed that was inserted into `region` of `image_rgb` (paper §2.3).

    `detected_xyxy` and `confidences` are a detector's output for the whole image. A confident detection provides
    the box, an uncertain one falls back to the color box, and a weed that is not detected is rejected.
    """
    color_xyxy = colour_box(image_rgb, region, options)
    if color_xyxy is None:  # too few plant pixels
        return Label("replaced", region.inner_xyxy, 0.0)

    # Of the detections inside the padded site, match the one that has the highest IoU with the color box.
    areas_in_site = compute_intersection_areas(detected_xyxy, region.padded_xyxy[np.newaxis])[:, 0]
    is_in_site = areas_in_site > 0.99 * compute_box_areas(detected_xyxy)
    ious = compute_iou(detected_xyxy, color_xyxy[np.newaxis])[:, 0] * is_in_site
    confidence = float(confidences[ious.argmax()]) if ious.any() else 0.0

    if confidence < options.replace_below:
        return Label("replaced", region.inner_xyxy, confidence)
    if confidence >= options.trust_above and (ious > options.least_iou).any():
        return Label("detector", detected_xyxy[ious.argmax()], confidence)
    return Label("colour", color_xyxy, confidence)
