"""The textured renderer's plants: random species with shaded leaves that overlap and cast shadows on each other.

It shares the leaf geometry and the sprite format of `flat`, and adds the surface detail of real leaves.
"""

import colorsys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np

from weedrepro.dataset.simulated.flat import (
    CURVE_POSITIONS,
    SUBPIXEL_BITS,
    Blade,
    Species,
    compute_leaf_margin,
    compute_unit_vector,
    sample_blades,
    sample_smooth_noise,
    sample_species,
)

LEAF_TEXTURE_PX = 72
LEAF_TEXTURE_SPAN = 1.3  # the texture's side, in blade lengths
LEAF_BASE_XY = np.array([0.22, 0.65]) / LEAF_TEXTURE_SPAN * LEAF_TEXTURE_PX  # the blade's base in the texture
HIGHLIGHT_RGB = np.array([215, 230, 185], np.float32)
RED_STALK_RGB = np.array([150, 70, 80])


@dataclass(frozen=True)
class Surface:
    """The strength of each surface feature, from 0 to 1."""

    veins: float
    teeth: float
    gloss: float
    mottling: float
    red_stalks: float


@dataclass(frozen=True)
class TexturedSpecies:
    """A leaf geometry with a surface, a mean color and an irregular growth form."""

    shape: Species
    surface: Surface
    color_hsv: tuple[float, float, float]
    shoot_count: int  # above 1, the plant is a bush of that many rosettes
    disorder: float  # 0 is a regular rosette; at 1, leaves are missing, tilted and rotated


def sample_textured_species(rng: np.random.Generator) -> TexturedSpecies:
    """Return a random rosette, seedling, grass or bush."""
    shape = sample_species(rng)
    shoot_count = 1
    growth_form = rng.choice(["rosette", "seedling", "grass", "bush"], p=[0.3, 0.25, 0.2, 0.25])
    if growth_form == "seedling":
        shape = replace(
            shape,
            habit="cross",
            leaf_count=int(rng.choice([2, 4])),
            width=max(shape.width, rng.uniform(0.15, 0.9)),
            stalk=0.6 * shape.stalk,
            leaflet_count=1,
        )
    elif growth_form == "grass":
        shape = Species(
            habit="rosette",
            leaf_count=int(rng.choice([2, 3, 4, 6, 9, 14])),
            width=rng.uniform(0.04, 0.17),
            widest_position=rng.uniform(0.25, 0.5),
            stalk=0,
            bend=rng.uniform(0.2, 1.2),
            midrib=rng.uniform(0, 0.5),
        )
        shoot_count = int(rng.choice([1, 1, 3]))
    elif growth_form == "bush":
        width = max(shape.width, rng.uniform(0.3, 0.7))
        shape = replace(shape, leaf_count=min(shape.leaf_count, 6), width=width, stalk=0.6 * shape.stalk)
        shoot_count = int(rng.integers(2, 8))
    is_green = rng.random() < 0.92  # the others are purple, red or yellow
    hue_degrees = rng.normal(100, 20) if is_green else rng.uniform(-50, 60)
    color_hsv = (hue_degrees / 360 % 1, rng.uniform(0.25, 0.8), rng.uniform(0.38, 0.75))
    feature_strengths = rng.random(5)
    has_feature = rng.random(5) < [0.7, 0.35, 0.6, 0.7, 0.3]
    surface = Surface(*(feature_strengths * has_feature))
    return TexturedSpecies(shape, surface, color_hsv, shoot_count, disorder=rng.uniform(0.2, 1))


def sample_textured_leaf_color(species: TexturedSpecies, rng: np.random.Generator) -> np.ndarray:
    """Return a random color near the mean color of `species`, as RGB from 0 to 255."""
    hue, saturation, value = species.color_hsv + rng.normal(0, [0.02, 0.07, 0.07])
    saturation, value = np.clip([saturation, value], 0.15, 0.9)
    return 255 * np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value), np.float32)


def _render_leaf_texture(species: TexturedSpecies, color_rgb: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a sprite of one blade of `species` in `color_rgb`, which points to the right from `LEAF_BASE_XY`."""
    shape = species.shape
    surface = species.surface
    blade_length_px = LEAF_TEXTURE_PX / LEAF_TEXTURE_SPAN

    is_tooth_gap = np.arange(len(CURVE_POSITIONS)) % 2
    margin = compute_leaf_margin(shape) * (1 - 0.3 * surface.teeth * is_tooth_gap)
    bend = rng.uniform(-0.45, 0.45) * (shape.bend + 0.1)
    left_edge = CURVE_POSITIONS + margin
    right_edge = CURVE_POSITIONS + margin.conj() * rng.uniform(0.75, 1.1)
    contour = np.concatenate([left_edge, right_edge[::-1]])
    contour_xy = np.c_[contour.real, contour.imag + bend * contour.real**2] * blade_length_px + LEAF_BASE_XY
    polygon = (contour_xy * 2**SUBPIXEL_BITS).astype(np.int32)
    mask = np.zeros((LEAF_TEXTURE_PX, LEAF_TEXTURE_PX), np.uint8)
    alpha = cv2.fillPoly(mask, [polygon], (255,), cv2.LINE_AA, SUBPIXEL_BITS) / 255

    # Each pixel's coordinates in blade lengths: `u` along the midrib and `v` across it.
    pixel_grid_xy = np.mgrid[:LEAF_TEXTURE_PX, :LEAF_TEXTURE_PX][::-1]
    u, v = (pixel_grid_xy - LEAF_BASE_XY[:, None, None]) / blade_length_px
    v = v - bend * u**2
    vein_pattern = np.cos((u - 0.9 * np.abs(v)) * (26 + 16 * surface.veins))

    brightness = 1 + rng.normal(0, 0.1) * np.tanh(v * 30) + rng.normal(0, 0.25) * (u - 0.5)
    brightness += rng.normal(0, 0.2) * v / shape.width + 0.07 * surface.veins * vein_pattern
    coarse_mottling = 0.08 * sample_smooth_noise(LEAF_TEXTURE_PX, 9, rng)
    fine_mottling = 0.05 * sample_smooth_noise(LEAF_TEXTURE_PX, 2, rng)
    brightness += surface.mottling * (coarse_mottling + fine_mottling)

    highlight = shape.midrib * np.exp(-((v / 0.014) ** 2)) + 0.3 * surface.veins * (vein_pattern > 0.9)
    highlight += surface.gloss * (0.3 * sample_smooth_noise(LEAF_TEXTURE_PX, 22, rng)).clip(0, 0.7)

    texture_rgb = brightness[..., None] * color_rgb
    texture_rgb += highlight.clip(0, 0.9)[..., None] * (HIGHLIGHT_RGB - texture_rgb)
    texture_rgba = np.dstack([texture_rgb.clip(0, 255), np.full_like(alpha, 255)])
    return (texture_rgba * alpha[..., None]).astype(np.float32)


def _sample_irregular_blades(species: TexturedSpecies, rng: np.random.Generator) -> Iterator[Blade]:
    """Yield the blades of every shoot of one plant, dropped, rotated and shortened by `species.disorder`."""
    shoot_axis = rng.uniform(0.5, 1) * np.exp(1j * rng.uniform(0, np.pi))
    angle_std = 0.25 if species.shape.width > 0.2 else 0.7
    for shoot_index in range(species.shoot_count):
        origin = (rng.normal(0, 0.75) + 1j * rng.normal(0, 0.45)) * shoot_axis if species.shoot_count > 1 else 0
        scale = rng.uniform(0.7, 1.1)
        for index, blade in enumerate(sample_blades(species.shape, rng)):
            if index >= 2 and rng.random() <= 0.15 * species.disorder:
                continue
            angle = blade.angle + rng.normal(0, angle_std) * species.disorder
            length = blade.length * scale * (1 - 0.4 * species.disorder * rng.random())
            youth = (blade.youth + shoot_index / species.shoot_count) / 2
            yield Blade(origin + blade.stem * scale, angle, length, youth)


def composite_with_shadow(
    background: np.ndarray, foreground: np.ndarray, shadow_xy: np.ndarray, shadow_opacity: float
) -> None:
    """Composite `foreground` onto `background` in place, with a shadow of `shadow_opacity` offset by `shadow_xy`.

    `foreground` is premultiplied RGBA. `background` has the same size, and is RGB or premultiplied RGBA.
    """
    alpha = foreground[..., 3] / 255
    size_wh = foreground.shape[1::-1]
    shadow = cv2.blur(cv2.warpAffine(alpha, np.c_[np.eye(2), shadow_xy], size_wh), (3, 3))
    transparency = 1 - alpha
    color_weight = transparency * (1 - shadow_opacity * shadow)
    channel_count = background.shape[2]
    background *= cv2.merge([color_weight, color_weight, color_weight, transparency][:channel_count])
    background += foreground[..., :channel_count]


def _compute_bounding_circle(blades: list[Blade], blade_width: float) -> tuple[complex, float]:
    """Return the center and radius of a circle around `blades`, each approximated by a rhombus of `blade_width`."""
    bases = np.array([blade.stem[-1] for blade in blades])
    axes = np.array([blade.length * np.exp(1j * blade.angle) for blade in blades])
    side_vertex = 0.5 + 0.55j * blade_width
    vertices = np.concatenate([bases, bases + axes, bases + axes * side_vertex, bases + axes * side_vertex.conjugate()])
    center = complex(vertices.real.min() + vertices.real.max(), vertices.imag.min() + vertices.imag.max()) / 2
    return center, np.abs(vertices - center).max()


def render_textured_plant(
    species: TexturedSpecies, size_px: int, color_rgb: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a sprite of `size_px` that one plant of `species` just fits, with leaves of about `color_rgb`."""
    textures = [_render_leaf_texture(species, color_rgb, rng) for _ in range(2)]
    blades = list(_sample_irregular_blades(species, rng))
    center, radius = _compute_bounding_circle(blades, species.shape.width)
    scale = 0.49 * size_px / radius

    def convert_to_pixels(points: np.ndarray) -> np.ndarray:
        """Return the complex `points` as xy pixel coordinates in the sprite."""
        offsets = points - center
        return np.stack([offsets.real, offsets.imag], -1) * scale + size_px / 2

    stems_xy = [convert_to_pixels(blade.stem) for blade in blades]
    stem_polylines = [(stem_xy * 2**SUBPIXEL_BITS).astype(np.int32) for stem_xy in stems_xy]
    stem_rgb = color_rgb * 1.1 + species.surface.red_stalks * (RED_STALK_RGB - color_rgb)
    stem_rgba = (*stem_rgb.clip(0, 255).tolist(), 255)
    stem_layer = np.zeros((size_px, size_px, 4), np.uint8)
    cv2.polylines(stem_layer, stem_polylines, False, stem_rgba, 1 + size_px // 110, cv2.LINE_AA, SUBPIXEL_BITS)

    sprite = stem_layer.astype(np.float32)
    shadow_xy = rng.normal(0, size_px / 50, 2)
    shadow_opacity = rng.uniform(0.2, 0.6)
    for blade, stem_xy in zip(blades, stems_xy, strict=True):
        base_xy = stem_xy[-1]
        length_px = blade.length * scale
        direction_xy = compute_unit_vector(blade.angle)
        cos, sin = direction_xy
        # A tilted blade looks narrower from above. A negative factor mirrors it.
        width_factor = rng.choice([-1, 1]) * (1 - 0.5 * species.disorder * rng.random() ** 2)
        linear_map = np.array([[cos, -sin * width_factor], [sin, cos * width_factor]])
        linear_map = linear_map * length_px * LEAF_TEXTURE_SPAN / LEAF_TEXTURE_PX

        # Warp the texture into a window around the blade only.
        blade_center_xy = base_xy + length_px / 2 * direction_xy
        window_radius_px = 0.75 * length_px + 3
        x0, y0 = (blade_center_xy - window_radius_px).astype(int).clip(0, size_px)
        x1, y1 = (blade_center_xy + window_radius_px).astype(int).clip(0, size_px)
        texture = textures[rng.integers(2)]
        if length_px < 25:  # prevent aliasing when it is downscaled
            texture = cv2.blur(texture, (2, 2))
        translation_xy = base_xy - (x0, y0) - linear_map @ LEAF_BASE_XY
        leaf = cv2.warpAffine(texture, np.c_[linear_map, translation_xy], (x1 - x0, y1 - y0))

        gain_rgb = (0.82 + blade.youth * np.array([0.5, 0.42, 0.25])) * rng.uniform(0.85, 1.15)
        leaf = leaf * np.append(gain_rgb, 1).astype(np.float32)
        composite_with_shadow(sprite[y0:y1, x0:x1], leaf, shadow_xy, shadow_opacity)
    return np.minimum(sprite, sprite[..., 3:])  # a premultiplied color cannot exceed its alpha
