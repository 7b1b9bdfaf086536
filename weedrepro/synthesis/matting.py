"""Separate plants from the background by color.

The colors are learned from annotated images, so a purple weed is segmented as well as a green one.
"""

from collections.abc import Iterable

import cv2
import numpy as np

from weedrepro.dataset.annotations import AnnotatedImage

BINS_PER_CHANNEL = 32
HISTOGRAM_SHAPE = (BINS_PER_CHANNEL,) * 3
BIN_COUNT = BINS_PER_CHANNEL**3
HISTOGRAM_SIGMA_BINS = 0.6
BACKGROUND_MARGIN = 0.5  # the width of the background sample around a box, as a fraction of the box's sides
# A color that is this many times as frequent inside the boxes as around them is plant. Below the square root of this
# ratio, it is background.
PLANT_LIKELIHOOD_RATIO = 2
SHADOW_SIGMA_FRACTION = 0.03  # of a patch's side
MAX_SHADOW_DARKENING = 0.6


def _quantize_colors(image_rgb: np.ndarray) -> np.ndarray:
    """Return the flat histogram bin index of each pixel of `image_rgb`."""
    channel_bins = np.moveaxis(image_rgb // (256 // BINS_PER_CHANNEL), -1, 0)
    return np.ravel_multi_index(tuple(channel_bins), HISTOGRAM_SHAPE)


def _rasterize_boxes(boxes_xyxy: np.ndarray, shape_hw: tuple[int, ...]) -> np.ndarray:
    """Return a boolean mask of `shape_hw` that is true inside any of `boxes_xyxy`."""
    mask = np.zeros(shape_hw, bool)
    for x0, y0, x1, y1 in boxes_xyxy.clip(min=0).round().astype(int):
        mask[y0:y1, x0:x1] = True
    return mask


def _compute_bin_frequencies(bin_indices: np.ndarray) -> np.ndarray:
    """Return the relative frequency of each histogram bin in `bin_indices`, or zeros if that is empty."""
    return np.bincount(bin_indices, minlength=BIN_COUNT) / max(len(bin_indices), 1)


def _smooth_histogram(histogram: np.ndarray) -> np.ndarray:
    """Return the flat `histogram` normalized, reshaped to the RGB cube and blurred."""
    from scipy.ndimage import gaussian_filter  # slow to import

    normalized = histogram / max(histogram.sum(), 1)
    return gaussian_filter(normalized.reshape(HISTOGRAM_SHAPE), HISTOGRAM_SIGMA_BINS)


def fit_plant_color_histogram(images: Iterable[AnnotatedImage]) -> np.ndarray:
    """Return a score for each RGB histogram bin, from 0 for background to 1 for plant.

    The score compares a color's frequency inside the boxes of `images` with its frequency around them.
    """
    box_histogram = np.zeros(BIN_COUNT)
    background_histogram = np.zeros(BIN_COUNT)
    for image in images:
        if not image.boxes:
            continue
        bin_indices = _quantize_colors(image.read())
        boxes_xyxy = image.boxes_xyxy
        margins_wh = BACKGROUND_MARGIN * (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2])
        is_in_box = _rasterize_boxes(boxes_xyxy, bin_indices.shape)
        is_near_box = _rasterize_boxes(boxes_xyxy + np.hstack([-margins_wh, margins_wh]), bin_indices.shape)
        box_histogram += _compute_bin_frequencies(bin_indices[is_in_box])
        background_histogram += _compute_bin_frequencies(bin_indices[is_near_box & ~is_in_box])
    # The epsilons make an unseen color count as plant, because the background around the sites has been seen.
    box_likelihood = _smooth_histogram(box_histogram) + PLANT_LIKELIHOOD_RATIO * 1e-8
    background_likelihood = _smooth_histogram(background_histogram) + 1e-8
    scores = np.log(box_likelihood / background_likelihood) / np.log(PLANT_LIKELIHOOD_RATIO) * 2 - 1
    return scores.clip(0, 1).astype(np.float32).ravel()


def compute_plant_matte(image_rgb: np.ndarray, plant_colors: np.ndarray) -> np.ndarray:
    """Return the alpha matte of the plants in `image_rgb`, from 0 to 1.

    `plant_colors` is the result of `fit_plant_color_histogram`. A blur followed by a contrast stretch removes isolated
    pixels and keeps the leaf edges.
    """
    scores = plant_colors[_quantize_colors(image_rgb)]
    sigma_px = max(0.5, len(image_rgb) / 128)
    return (2.5 * cv2.GaussianBlur(scores, (0, 0), sigma_px) - 0.5).clip(0, 1)


def compute_background_color(image_rgb: np.ndarray, matte: np.ndarray) -> np.ndarray:
    """Return the mean RGB color of `image_rgb` outside the plant `matte`."""
    return np.average(image_rgb.reshape(-1, 3), axis=0, weights=(1 - matte).ravel() + 1e-6)


def alpha_composite(background: np.ndarray, foreground: np.ndarray, matte: np.ndarray) -> np.ndarray:
    """Return `foreground` composited over `background` (an image or one color) with the alpha `matte`, as uint8."""
    alpha = matte[..., np.newaxis]
    return np.rint(alpha * foreground + (1 - alpha) * background).astype(np.uint8)


def flatten_background(image_rgb: np.ndarray, plant_colors: np.ndarray) -> np.ndarray:
    """Return `image_rgb` with the background set to its mean color. `plant_colors` selects the pixels to keep.

    A small model that trains on the result spends no capacity on stones and straw.
    """
    matte = compute_plant_matte(image_rgb, plant_colors)
    return alpha_composite(compute_background_color(image_rgb, matte), image_rgb, matte)


def erase_plants(image_rgb: np.ndarray, plant_colors: np.ndarray) -> np.ndarray:
    """Return `image_rgb` with the pixels that match `plant_colors` inpainted from the surrounding background."""
    kernel_px = 3 + len(image_rgb) // 64
    dilated_matte = cv2.dilate(compute_plant_matte(image_rgb, plant_colors), np.ones((kernel_px, kernel_px), np.uint8))
    inpaint_mask = (dilated_matte > 0.3).astype(np.uint8)
    return cv2.inpaint(np.ascontiguousarray(image_rgb), inpaint_mask, 2, cv2.INPAINT_TELEA)


def estimate_shadow(image_rgb: np.ndarray, matte: np.ndarray) -> np.ndarray:
    """Return a brightness factor of at most 1 for each pixel: the shadow of the plant `matte` in `image_rgb`.

    It is the brightness next to the plant relative to that of the remaining background, and 1 far from the plant.
    """
    brightness = image_rgb.mean(axis=2)
    sigma_px = SHADOW_SIGMA_FRACTION * len(image_rgb)
    proximity = (3 * cv2.GaussianBlur(matte, (0, 0), sigma_px)).clip(0, 1)
    background_brightness = np.average(brightness, weights=(1 - proximity) + 1e-6) + 1
    darkening = 1 - cv2.GaussianBlur(brightness, (0, 0), 0.7) / background_brightness
    return 1 - proximity * darkening.clip(0, MAX_SHADOW_DARKENING)
