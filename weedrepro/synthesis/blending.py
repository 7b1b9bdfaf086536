"""Blend a generated patch into its image (paper §2.2)."""

from collections.abc import Callable

import cv2
import numpy as np

# (background, patch, mask, padding_px) -> the blended crop. See `gaussian_blend`.
BlendFunction = Callable[[np.ndarray, np.ndarray, np.ndarray, int], np.ndarray]


def edge_weights(mask: np.ndarray, padding_px: int) -> np.ndarray:
    """Return the blend weight of each pixel: 1 inside `mask`, falling smoothly to 0 at `padding_px` outside it."""
    is_outside = (mask == 0).astype(np.uint8)
    distance_px = cv2.distanceTransform(is_outside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    linear_ramp = np.clip(1 - distance_px / padding_px, 0, 1)
    sigma_px = 0.11 * padding_px  # the authors' 5x5 kernel has a sigma of 1.1, for 10 px of padding
    smooth_ramp = cv2.GaussianBlur(linear_ramp, (0, 0), sigma_px)
    # The blur spreads past the padding, where the image must not change.
    return smooth_ramp * (distance_px <= padding_px)


def gaussian_blend(background: np.ndarray, patch: np.ndarray, mask: np.ndarray, padding_px: int) -> np.ndarray:
    """Return the generated `patch` alpha-blended over `background`, with a feathered edge.

    Both are uint8 RGB crops of the padded site. `mask` marks the generated pixels, and the transition to
    `background` is `padding_px` wide.
    """
    alpha = edge_weights(mask, padding_px)[..., np.newaxis]  # one weight for all three channels
    blended = alpha * patch + (1 - alpha) * background
    return np.rint(blended).astype(np.uint8)
