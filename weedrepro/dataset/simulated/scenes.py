"""The textured renderer's images: random backgrounds, plant layouts and camera effects.

They range from a few seedlings on bare soil to a closed canopy, or one plant that fills the frame.
"""

import colorsys
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from weedrepro.dataset.annotations import Sample
from weedrepro.dataset.simulated.flat import (
    SUBPIXEL_BITS,
    compute_unit_vector,
    render_flat_plant,
    render_soil,
    round_to_subpixels,
    sample_leaf_color,
    sample_light,
    sample_smooth_noise,
    sample_soil_color,
)
from weedrepro.dataset.simulated.textured import (
    composite_with_shadow,
    render_textured_plant,
    sample_textured_leaf_color,
    sample_textured_species,
)
from weedrepro.utils.seeds import derive_rng

# Rendering is slower than training, so sprites and backgrounds are cached, then rotated, scaled and lit per image.
SPRITES_PER_SPECIES = 32
SPRITE_PX = 112
BACKGROUND_COUNT = 900
BACKGROUND_PX = 320

FLAT_PERIOD = 6  # one in this many species and backgrounds uses the demo's flat renderer
SPECIES_PER_SCENE = 6
MIN_PLANT_PX = 6
MIN_VISIBLE_FRACTION = 0.2  # a plant with less of its area inside the image is skipped
MAX_DEBRIS_COUNT = 2500  # of stones, and of pieces of straw
FILM_COLORS_RGB = np.array([[150, 165, 180], [70, 95, 55], [60, 55, 45]])  # reflected sky, algae, mud


class _Placement(NamedTuple):
    """The position, size and species of one plant in a scene."""

    center_xy: np.ndarray
    size_px: float
    species_index: int  # among the scene's species; 0 is the crop or the plant of a close-up


def _sample_color(rng: np.random.Generator) -> np.ndarray:
    """Return an RGB color of any hue, usually with a low saturation."""
    return 255 * np.array(colorsys.hsv_to_rgb(rng.random(), rng.random() ** 2, rng.uniform(0.1, 1)))


def _compute_axes(angle: float) -> np.ndarray:
    """Return two rows: the unit vector at `angle`, and its normal."""
    cos, sin = compute_unit_vector(angle)
    return np.array([[cos, sin], [-sin, cos]])


def _add_stones(image: np.ndarray, soil_rgb: np.ndarray, shadow_xy: np.ndarray, rng: np.random.Generator) -> None:
    """Render gravel or a few stones onto `image` in place, tinted by `soil_rgb`, with shadows along `shadow_xy`."""
    size_px = len(image)
    radius_px = np.exp(rng.uniform(0.3, 2.7))
    is_gravel = rng.random() < 0.35
    coverage = 1.6 if is_gravel else rng.uniform(0, 0.2)
    count = min(MAX_DEBRIS_COUNT, int(coverage * size_px**2 / (3 * radius_px**2)))

    # Each stone is an irregular heptagon in the complex plane, flattened and then rotated.
    heptagon = np.exp(1j * np.linspace(0, 2 * np.pi, 7, endpoint=False))
    vertices = heptagon * rng.uniform(0.7, 1.15, (count, 7)) * radius_px * rng.lognormal(-0.1, 0.3, (count, 1))
    vertices = (vertices.real + 0.75j * vertices.imag) * np.exp(1j * rng.uniform(0, 7, (count, 1)))
    contours_xy = np.stack([vertices.real, vertices.imag], -1)
    centers_xy = rng.uniform(0, size_px, (count, 1, 2))

    tints_rgb = rng.normal(0, rng.uniform(0, 0.2), (count, 1)) * [1, 0.2, -1.2]
    mean_rgb = soil_rgb + rng.uniform(0, 50)
    brightnesses = rng.lognormal(0, rng.uniform(0.1, 0.35), (count, 1))
    colors_rgb = (mean_rgb * (1 + tints_rgb) * brightnesses).clip(0, 255)
    for contour_xy, center_xy, color_rgb in zip(contours_xy, centers_xy, colors_rgb, strict=True):
        for scale, offset, shade in [(1.1, 0.25, 0.45), (1, 0, 0.9), (0.65, -0.2, 1.05)]:  # shadow, body, highlight
            polygon = round_to_subpixels(center_xy + contour_xy * scale + shadow_xy * offset * radius_px)
            cv2.fillConvexPoly(image, polygon, (color_rgb * shade).tolist(), cv2.LINE_AA, SUBPIXEL_BITS)


def _add_mulch(image: np.ndarray, shadow_xy: np.ndarray, rng: np.random.Generator) -> None:
    """Render dense or sparse straw onto `image` in place, with shadows offset by `shadow_xy`."""
    size_px = len(image)
    length_px = rng.uniform(8, 50)
    mean_angle = rng.uniform(0, np.pi)
    angle_std = rng.uniform(0.2, 2)
    is_dense = rng.random() < 0.45
    coverage = rng.uniform(0.1, 0.45) if is_dense else rng.uniform(0, 0.02)
    count = min(MAX_DEBRIS_COUNT, int(size_px**2 / length_px * coverage))
    mean_rgb = np.array([205, 180, 140]) + rng.normal(0, 8, 3) + rng.uniform(0, 1) * np.array([-25, -5, 25])
    for _ in range(count):
        direction_xy = compute_unit_vector(rng.normal(mean_angle, angle_std))
        extent_xy = direction_xy * length_px * rng.uniform(0.3, 1.5)
        start_xy = rng.uniform(-10, size_px, 2)
        segment_xy = np.array([start_xy, start_xy + extent_xy])
        width_px = 2 if rng.random() < 0.12 else 1
        straw_rgb = mean_rgb * rng.uniform(0.55, 1.2)
        for points_xy, color_rgb in [(segment_xy + shadow_xy, mean_rgb * 0.25), (segment_xy, straw_rgb)]:
            polyline = round_to_subpixels(points_xy)
            cv2.polylines(image, [polyline], False, color_rgb.tolist(), width_px, cv2.LINE_AA, SUBPIXEL_BITS)


def _add_litter(image: np.ndarray, shadow_xy: np.ndarray, rng: np.random.Generator) -> None:
    """Render a tray's rim, a string, a stake or a printed card onto `image` in place, shadowed along `shadow_xy`."""
    size_px = len(image)
    color_rgb = _sample_color(rng) if rng.random() < 0.7 else np.full(3, 235.0)
    angle = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]) + rng.normal(0, 0.04)
    direction_xy, normal_xy = _compute_axes(angle)
    if rng.random() < 0.6:  # a strip across the whole image
        half_length_px: float = size_px
        half_width_px = rng.lognormal(1.2, 1)
    else:
        half_length_px, half_width_px = rng.uniform(5, 45, 2)
    center_xy = rng.uniform(0, size_px, 2)
    square_corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    for offset_px, width_scale, shade in [(3, 1, 0.2), (0, 1, 0.85), (0, 0.6, 1)]:  # shadow, body, highlight
        half_axes_xy = np.array([direction_xy * half_length_px, normal_xy * half_width_px * width_scale])
        polygon = round_to_subpixels(center_xy + shadow_xy * offset_px + square_corners @ half_axes_xy)
        cv2.fillConvexPoly(image, polygon, (color_rgb * shade).tolist(), cv2.LINE_AA, SUBPIXEL_BITS)
    if half_width_px > 10 and rng.random() < 0.5:
        text = str(rng.integers(999))
        origin_xy = (center_xy - [half_width_px * 0.8, -half_width_px / 3]).astype(int).tolist()
        cv2.putText(image, text, origin_xy, cv2.FONT_HERSHEY_SIMPLEX, half_width_px / 35, (30, 30, 30), 2)


def _apply_film(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `image` with translucent patches of water or algae."""
    noise = sample_smooth_noise(len(image), rng.uniform(40, 140), rng)
    alpha = (3 * noise).clip(0, rng.uniform(0.3, 0.9))[..., None]
    film_rgb = FILM_COLORS_RGB[rng.integers(len(FILM_COLORS_RGB))] * rng.uniform(0.7, 1.3)
    return (image + alpha * (film_rgb - image)).astype(np.uint8)


def _sample_relief(size_px: int, shadow_xy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a `size_px` square of brightness factors for clods, grit and cracks, with shadows along `shadow_xy`."""
    grain_px = rng.uniform(1.5, 4)
    roughness = rng.uniform(0.4, 1.1)
    octaves = [
        np.abs(sample_smooth_noise(size_px, grain_px * scale, rng)) * scale**roughness for scale in (1, 2.3, 5, 12)
    ]
    height_map = np.sum(octaves, axis=0)
    slope_y, slope_x = np.gradient(height_map)
    brightness = 1 + (slope_x * shadow_xy[0] + slope_y * shadow_xy[1]) * rng.uniform(0.02, 0.25)
    brightness += rng.uniform(0, 0.12) * (height_map - height_map.mean()) / height_map.std()
    brightness += rng.uniform(0, 0.08) * rng.standard_normal((size_px, size_px))
    if rng.random() < 0.25:  # cracks follow the zero crossings of a noise field
        noise = sample_smooth_noise(size_px, rng.uniform(25, 70), rng) + 0.12 * sample_smooth_noise(size_px, 6, rng)
        crack_depth = sample_smooth_noise(size_px, 60, rng).clip(0, 1)
        brightness *= 1 - 0.7 * np.exp(-((noise / 0.04) ** 2)) * crack_depth
    return brightness


def _render_textured_background(size_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return a `size_px` square of uint8 RGB soil of any color, with random stones, straw, water and litter."""
    soil_rgb = sample_soil_color(rng) * rng.uniform(0.55, 1.3)
    desaturation = rng.choice([0, 0.5, 0.9])
    soil_rgb += desaturation * (soil_rgb.mean() - soil_rgb)
    tint_strength = rng.choice([0, 0.1, 0.6], p=[0.45, 0.4, 0.15])
    soil_rgb += tint_strength * (_sample_color(rng) - soil_rgb)

    shadow_xy = compute_unit_vector(rng.uniform(0, 2 * np.pi))
    brightness = _sample_relief(size_px, shadow_xy, rng)
    channel_noises = [sample_smooth_noise(size_px, rng.uniform(30, 120), rng) for _ in range(3)]
    stains_rgb = np.dstack(channel_noises) * rng.uniform(0, 0.04)
    image = ((brightness[..., None] + stains_rgb) * soil_rgb).clip(0, 255).astype(np.uint8)

    if rng.random() < 0.6:
        _add_stones(image, soil_rgb, shadow_xy, rng)
    if rng.random() < 0.55:
        _add_mulch(image, shadow_xy, rng)
    if rng.random() < 0.2:
        image = _apply_film(image, rng)
    if rng.random() < 0.6:
        for _ in range(rng.poisson(1)):
            _add_litter(image, shadow_xy, rng)
    return image


@lru_cache(maxsize=BACKGROUND_COUNT)
def _get_background(background_index: int) -> np.ndarray:
    """Return the uint8 RGB background with `background_index`."""
    rng = derive_rng("world ground", background_index)
    if background_index % FLAT_PERIOD == 0:
        return render_soil(BACKGROUND_PX, sample_light(rng), rng).astype(np.uint8)
    return _render_textured_background(BACKGROUND_PX, rng)


def sample_background(size_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return a float RGB crop of `size_px` from a random background, randomly rotated and scaled."""
    center_xy = rng.uniform(0.35, 0.65, 2) * BACKGROUND_PX
    angle_degrees = rng.uniform(0, 360) if rng.random() < 0.5 else 90 * rng.integers(4)
    transform = cv2.getRotationMatrix2D(center_xy.tolist(), float(angle_degrees), rng.lognormal(0.05, 0.3))
    transform[:, 2] += size_px / 2 - center_xy
    background = _get_background(int(rng.integers(BACKGROUND_COUNT)))
    return cv2.warpAffine(background, transform, (size_px, size_px), borderMode=cv2.BORDER_REFLECT).astype(np.float32)


@lru_cache(maxsize=2**13)
def _get_sprite(species_id: int, sprite_index: int) -> np.ndarray:
    """Return the uint8 sprite with `sprite_index` of the species with `species_id`."""
    species = sample_textured_species(derive_rng("world species", species_id))
    rng = derive_rng("world plant", species_id, sprite_index)
    if species_id % FLAT_PERIOD == 0:
        color_rgb = sample_leaf_color(species.shape, rng)
        sprite = render_flat_plant(species.shape, SPRITE_PX, color_rgb, rng.uniform(0, 7), rng)
    else:
        sprite = render_textured_plant(species, SPRITE_PX, sample_textured_leaf_color(species, rng), rng)
    return sprite.astype(np.uint8)


def _transform_sprite(sprite: np.ndarray, plant_size_px: int, rng: np.random.Generator) -> np.ndarray:
    """Return `sprite` scaled to `plant_size_px`, randomly rotated, mirrored and squeezed, and padded for its shadow."""
    while len(sprite) > 1.6 * plant_size_px:  # warpAffine has no antialiasing
        sprite = cv2.resize(sprite, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    padded_size_px = plant_size_px + plant_size_px // 5 + 2
    center_xy = (len(sprite) / 2, len(sprite) / 2)
    transform = cv2.getRotationMatrix2D(center_xy, rng.uniform(0, 360), plant_size_px / len(sprite))
    squeezed_axis = rng.integers(2)
    transform[squeezed_axis, :2] *= rng.choice([-1, 1]) * rng.uniform(0.75, 1)
    transform[:, 2] = padded_size_px / 2 - transform[:, :2] @ center_xy
    return cv2.warpAffine(sprite, transform, (padded_size_px, padded_size_px))


def _sample_crop_rows(size_px: int, row_count: int, rng: np.random.Generator) -> list[_Placement]:
    """Return the crop plants of `row_count` parallel rows in an image of `size_px`."""
    direction_xy, normal_xy = _compute_axes(rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]))
    crop_size_px = rng.uniform(42, 90)
    first_offset_px = rng.uniform(-0.5, 0) * size_px
    row_spacing_px = rng.uniform(70, 130)
    placements = []
    for row_offset_px in first_offset_px + np.arange(row_count) * row_spacing_px:
        plant_spacing_px = crop_size_px * rng.uniform(0.5, 0.95)
        for position_px in np.arange(-size_px / 2, size_px / 2, plant_spacing_px):
            jitter_xy = rng.normal(0, crop_size_px / 8, 2)
            center_xy = size_px / 2 + direction_xy * position_px + normal_xy * row_offset_px + jitter_xy
            placements.append(_Placement(center_xy, crop_size_px * rng.lognormal(0, 0.2), species_index=0))
    return placements


def _sample_layout(size_px: int, rng: np.random.Generator) -> list[_Placement]:
    """Return the plants of an image of `size_px`, from the lowest to the topmost."""
    layout = rng.choice(["seedlings", "scattered", "rows", "close-up"], p=[0.2, 0.35, 0.3, 0.15])
    if layout == "close-up":
        return [_Placement(size_px * rng.normal(0.5, 0.13, 2), size_px * rng.uniform(0.45, 1.1), species_index=0)]
    typical_size_px = rng.uniform(12, 32) if layout == "seedlings" else rng.uniform(28, 76)
    weed_count = rng.integers(1, 6) if layout == "rows" else rng.integers(2, 5 + int(330 // typical_size_px))
    weeds = [
        _Placement(
            center_xy=rng.uniform(0, size_px, 2),
            size_px=typical_size_px * rng.lognormal(0, 0.35),
            species_index=int(rng.integers(1, SPECIES_PER_SCENE)),
        )
        for _ in range(weed_count)
    ]
    row_count = 2 if layout == "rows" else 0
    return weeds + _sample_crop_rows(size_px, row_count, rng)


def sample_camera_gain(rng: np.random.Generator) -> np.ndarray:
    """Return a gain per RGB channel: a random exposure times a random white balance."""
    exposure = rng.lognormal(0, 0.17)
    white_balance_std = rng.choice([0.03, 0.12], p=[0.8, 0.2])
    return (exposure * rng.lognormal(0, white_balance_std, 3)).astype(np.float32)


def apply_camera_effects(
    image: np.ndarray, gain_rgb: np.ndarray, rng: np.random.Generator, *, in_focus: bool = False
) -> np.ndarray:
    """Return the square float `image` as uint8, with `gain_rgb` and uneven illumination applied.

    Unless `in_focus` is set, it is also randomly blurred or sharpened, and JPEG-compressed.
    """
    noise = sample_smooth_noise(len(image), rng.uniform(40, 200), rng)
    has_hard_shadows = rng.random() < 0.15
    illumination = 1 - 0.45 * (8 * noise - 4).clip(0, 1) if has_hard_shadows else 1 + 0.07 * noise
    image = image * cv2.merge([illumination * gain for gain in gain_rgb])
    # A negative weight sharpens, as an unsharp mask.
    blur_weight = 0 if in_focus else rng.choice([-0.7, 0, 0.5, 1], p=[0.2, 0.3, 0.3, 0.2])
    blurred_image = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.6, 1.3))
    image = cv2.addWeighted(image, 1 - blur_weight, blurred_image, blur_weight, 0, dtype=cv2.CV_8U)
    if rng.random() < 0.6 and not in_focus:
        _, jpeg_bytes = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(45, 96))])
        return cv2.imdecode(jpeg_bytes, cv2.IMREAD_COLOR)
    return image


def render_scene(_sample: Sample, rng: np.random.Generator, *, size_px: int, classes: list[str]) -> Sample:
    """Return a new image of `size_px` with its boxes, in which each of `classes` is one random species.

    It has the signature of a training transform, and ignores the `_sample` that the data set loaded.
    """
    image = sample_background(size_px, rng)
    species_ids = rng.integers(len(classes), size=SPECIES_PER_SCENE)
    relative_shadow_xy = rng.normal(0, 0.04, 2)
    shadow_opacity = rng.uniform(0.1, 0.7)
    boxes_xyxy = []
    class_names = []
    for placement in _sample_layout(size_px, rng):
        species_id = int(species_ids[placement.species_index])
        plant_size_px = int(np.clip(placement.size_px, MIN_PLANT_PX, 1.1 * size_px))
        sprite = _get_sprite(species_id, int(rng.integers(SPRITES_PER_SPECIES)))
        sprite = _transform_sprite(sprite, plant_size_px, rng)

        top_left_xy = (placement.center_xy - len(sprite) / 2).astype(int)
        x0, y0 = top_left_xy.clip(0, size_px)
        x1, y1 = (top_left_xy + len(sprite)).clip(0, size_px)
        visible_sprite = sprite[y0 - top_left_xy[1] :, x0 - top_left_xy[0] :][: y1 - y0, : x1 - x0]
        visible_alpha = visible_sprite[..., 3]
        if not visible_alpha.size or visible_alpha.sum() < MIN_VISIBLE_FRACTION * sprite[..., 3].sum():
            continue
        x, y, width, height = cv2.boundingRect((visible_alpha > 60).astype(np.uint8))
        if min(width, height) < 2:
            continue

        shadow_xy = relative_shadow_xy * plant_size_px
        composite_with_shadow(image[y0:y1, x0:x1], visible_sprite.astype(np.float32), shadow_xy, shadow_opacity)
        boxes_xyxy.append([x0 + x, y0 + y, x0 + x + width, y0 + y + height])
        class_names.append(classes[species_id])
    image = apply_camera_effects(image, sample_camera_gain(rng), rng)
    return Sample(image, np.array(boxes_xyxy, float).reshape(-1, 4), tuple(class_names))
