"""The flat renderer: top views of plants with flat-shaded leaves, on plain soil.

Plant geometry uses complex numbers as 2D points, with the plant's center at 0 and a radius of about 1. A sprite is a
square float RGBA array with values from 0 to 255 and premultiplied alpha.
"""

import colorsys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np

Habit = Literal["rosette", "whorl", "cross", "runner"]  # growth habit: the arrangement of the leaves
HABITS: tuple[Habit, ...] = ("rosette", "whorl", "cross", "runner")

SUPERSAMPLING_FACTOR = 3
SUBPIXEL_BITS = 4  # the `shift` argument of OpenCV's drawing functions
GOLDEN_ANGLE = 2.39996
CURVE_POSITIONS = (1 - np.cos(np.linspace(0, np.pi, 33))) / 2  # from 0 to 1, denser at the base and the tip
SOIL_COLORS_RGB = np.array(
    [[134, 106, 82], [98, 80, 66], [166, 142, 112], [146, 98, 70], [128, 118, 108], [74, 62, 56]], np.float32
)


@dataclass(frozen=True)
class Species:
    """The shape and arrangement of an invented species' leaves."""

    habit: Habit
    leaf_count: int  # for a runner, the number of stems
    width: float  # blade width divided by blade length
    widest_position: float = 0.45  # from 0 at the blade's base to 1 at its tip
    taper: float = 1.0  # 0.5 is a round tip, 1.4 an elongated point
    stalk: float = 0.1  # fraction of the leaf's length
    lobes: float = 0.0  # depth of the cuts in the margin
    notch: float = 0.0  # how far the base extends backward, as in a heart shape
    leaflet_count: int = 1
    bend: float = 0.15  # maximum curvature, in radians along a leaf
    midrib: float = 0.3  # paleness of the midrib, from 0 to 1
    hue: float = 0.0  # hue offset, small compared with the variation within a species


class Blade(NamedTuple):
    """The pose of one leaf blade or leaflet."""

    stem: np.ndarray  # the points of its stem, whose last one is the blade's base
    angle: float
    length: float
    youth: float  # from 0 to 1: young leaves lie on top and are paler


class _BladeOutline(NamedTuple):
    """The points of a blade's midrib and of its two edges."""

    blade: Blade
    midrib: np.ndarray
    left_edge: np.ndarray
    right_edge: np.ndarray


@dataclass(frozen=True)
class Light:
    """The lighting of one image."""

    shadow_angle: float  # the direction in which shadows fall, in radians
    shadow_opacity: float  # 0 under an overcast sky
    gain_rgb: np.ndarray


def compute_unit_vector(angle: float) -> np.ndarray:
    """Return the xy unit vector at `angle` radians."""
    return np.array([np.cos(angle), np.sin(angle)])


def round_to_subpixels(points_xy: np.ndarray) -> np.ndarray:
    """Return `points_xy` in the fixed-point format that OpenCV expects with `shift=SUBPIXEL_BITS`."""
    return np.rint(points_xy * 2**SUBPIXEL_BITS).astype(np.int32)


def sample_smooth_noise(size_px: int, grain_px: float, rng: np.random.Generator) -> np.ndarray:
    """Return a `size_px` square of Gaussian noise, interpolated from a grid with a spacing of `grain_px`."""
    cell_count = int(size_px / grain_px) + 2
    coarse_noise = rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(coarse_noise, None, fx=grain_px, fy=grain_px, interpolation=cv2.INTER_CUBIC)[:size_px, :size_px]


def sample_species(rng: np.random.Generator) -> Species:
    """Return a random species for the starter weights, which are never trained on the demo's species."""
    habit = HABITS[rng.choice(4, p=[0.32, 0.34, 0.2, 0.14])]
    leaflet_count = 1 if habit == "runner" else int(rng.choice([1, 3, 5], p=[0.74, 0.13, 0.13]))
    is_compound = leaflet_count > 1
    width = rng.uniform(0.1, 1.05)
    if habit == "runner":
        width = max(width, 0.35)
        leaf_count = int(rng.integers(3, 7))
    elif is_compound:
        width = rng.uniform(0.18, 2.3 / leaflet_count)
        leaf_count = int(rng.integers(3, 6))
    else:
        leaf_count = int(rng.integers(4, round(13.5 - 6 * width)))
    is_simple = not is_compound and habit != "runner"
    is_lobed = is_simple and 0.3 < width < 0.8 and rng.random() < 0.4
    is_notched = is_simple and width > 0.7 and rng.random() < 0.45
    return Species(
        habit=habit,
        leaf_count=leaf_count,
        width=width,
        widest_position=rng.uniform(0.22, 0.35) if is_notched else rng.uniform(0.28, 0.72),
        taper=rng.uniform(0.5, 1.3),
        stalk=rng.uniform(0.38, 0.58) if is_compound else rng.uniform(0, 0.65) * width,
        lobes=rng.uniform(0.4, 0.8) if is_lobed else 0.0,
        notch=rng.uniform(0.15, 0.35) if is_notched else 0.0,
        leaflet_count=leaflet_count,
        bend=rng.uniform(0.05, 1.0 if width < 0.25 or habit == "runner" else 0.3),
        midrib=rng.uniform(0, 0.8),
        hue=rng.uniform(-0.2, 0.2),
    )


def sample_leaf_color(species: Species, rng: np.random.Generator) -> np.ndarray:
    """Return a random green for one plant of `species`, as RGB from 0 to 255."""
    hue = (100 + 20 * species.hue + rng.uniform(-18, 18)) / 360
    saturation = rng.uniform(0.42, 0.66)
    value = rng.uniform(0.46, 0.66)
    return 255 * np.array(colorsys.hsv_to_rgb(hue, saturation, value))


def _compute_arc(start: complex, angle: float, length: float, bend: float) -> np.ndarray:
    """Return the points of a curve of `length` that leaves `start` at `angle` and turns by `bend` radians."""
    return start + length * CURVE_POSITIONS * np.exp(1j * (angle + bend * CURVE_POSITIONS / 2))


def _sample_runner_blades(species: Species, rng: np.random.Generator) -> Iterator[Blade]:
    """Yield five blades per stem of `species`: two opposite pairs and one at the tip."""
    rotation = rng.uniform(0, 2 * np.pi)
    for index in range(species.leaf_count):
        angle = rotation + 2 * np.pi * (index + rng.normal(0, 0.12)) / species.leaf_count
        bend = rng.uniform(-1, 1) * species.bend
        stem = _compute_arc(0, angle, rng.uniform(0.6, 0.78), bend)
        for node_index, direction in [(16, -1), (16, 1), (23, -1), (23, 1), (32, 0)]:
            length = rng.uniform(0.19, 0.25)
            yield Blade(stem[: node_index + 1], angle + 1.25 * direction, length, youth=node_index / 50)


def sample_blades(species: Species, rng: np.random.Generator) -> Iterator[Blade]:
    """Yield the blades of one plant of `species`, from the lowest to the topmost.

    It consumes `rng` lazily, so collecting the blades before a loop that also uses `rng` changes the plant.
    """
    if species.habit == "runner":
        yield from _sample_runner_blades(species, rng)
        return
    leaf_count = species.leaf_count
    if leaf_count > 4:
        leaf_count += int(rng.integers(-1, 2))
    if species.habit == "cross":  # leaves come in opposite pairs
        leaf_count += leaf_count % 2
    rotation = rng.uniform(0, 2 * np.pi)
    for index in range(leaf_count):
        youth = index / leaf_count
        if species.habit == "rosette":
            angle = index * GOLDEN_ANGLE
            leaf_length = 1 - 0.5 * youth**2
        elif species.habit == "cross":
            pair_index = index // 2
            angle = np.pi * (index + pair_index / 2)
            leaf_length = 1 - 0.75 * (pair_index * 2 / leaf_count) ** 2
        else:
            angle = 2 * np.pi * (index / leaf_count)
            leaf_length = 1.0
            youth = rng.uniform(0, 0.6)
        angle += rotation + rng.normal(0, 0.5 / leaf_count)
        leaf_length *= rng.uniform(0.85, 1)
        stem = _compute_arc(0, angle, leaf_length * species.stalk, rng.normal(0, 0.2))
        for leaflet_offset in np.arange(species.leaflet_count) - species.leaflet_count // 2:
            angle_offset = leaflet_offset * 3.6 / species.leaflet_count
            blade_length = leaf_length * (1 - species.stalk) * (1 - 0.1 * abs(leaflet_offset))
            yield Blade(stem, angle + angle_offset, blade_length, youth)


def compute_leaf_margin(species: Species) -> np.ndarray:
    """Return one edge of a unit blade of `species`, as offsets from its midrib at `CURVE_POSITIONS`.

    An offset's imaginary part points across the blade, and its real part points toward the tip.
    """
    skewed_positions = CURVE_POSITIONS ** (np.log(0.5) / np.log(species.widest_position))
    half_widths = np.abs(np.sin(np.pi * skewed_positions)) ** species.taper * species.width / 2
    half_widths *= 1 - species.lobes * (0.5 + 0.5 * np.cos(7 * np.pi * CURVE_POSITIONS + np.pi))
    return half_widths * (1j - 3 * species.notch * (1 - CURVE_POSITIONS) ** 2)


def _sample_outlines(species: Species, rng: np.random.Generator) -> list[_BladeOutline]:
    """Return the outline of each blade of one plant of `species`."""
    margin = compute_leaf_margin(species)
    outlines = []
    for blade in sample_blades(species, rng):
        bend = rng.uniform(-1, 1) * species.bend * 1.6
        midrib = _compute_arc(blade.stem[-1], blade.angle, blade.length, bend)
        tangents = blade.length * np.exp(1j * np.angle(np.gradient(midrib)))
        outlines.append(_BladeOutline(blade, midrib, midrib + tangents * margin, midrib + tangents * margin.conj()))
    return outlines


def _convert_to_rgba(color_rgb: np.ndarray) -> tuple[float, ...]:
    """Return `color_rgb` as an opaque OpenCV color."""
    return (*np.clip(color_rgb, 0, 255).tolist(), 255.0)


def render_flat_plant(
    species: Species, diameter_px: int, color_rgb: np.ndarray, shadow_angle: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a sprite of `diameter_px` that one plant of `species` just fits, with leaves of about `color_rgb`.

    `shadow_angle` determines which half of each blade faces the sun and is brighter.
    """
    size_px = diameter_px * SUPERSAMPLING_FACTOR
    outlines = _sample_outlines(species, rng)
    radius = max(np.abs([outline.midrib, outline.left_edge, outline.right_edge]).max() for outline in outlines)

    def convert_to_polygon(points: np.ndarray) -> list[np.ndarray]:
        """Return the complex `points` in the sprite's pixel coordinates, as OpenCV's list of polygons."""
        points_px = (points / radius * 0.98 + 1 + 1j) * size_px / 2
        return [np.rint(np.stack([points_px.real, points_px.imag], axis=1)).astype(np.int32)]

    sprite = np.zeros((size_px, size_px, 4), np.uint8)
    line_width_px = max(2, round(size_px / 60))
    stem_rgba = _convert_to_rgba(color_rgb * [1.2, 1.05, 0.9])
    for outline in outlines:
        cv2.polylines(sprite, convert_to_polygon(outline.blade.stem), False, stem_rgba, line_width_px)
    for blade, midrib, left_edge, right_edge in outlines:
        blade_rgb = color_rgb * (0.88 + blade.youth * np.array([0.45, 0.36, 0.2])) * rng.uniform(0.92, 1.08)
        contour = np.concatenate([left_edge, right_edge[::-1]])
        cv2.polylines(sprite, convert_to_polygon(contour), True, _convert_to_rgba(blade_rgb * 0.6), 2)
        contrast = 0.13 * np.sin(blade.angle - shadow_angle)
        for edge, brightness in [(left_edge, 1 + contrast), (right_edge, 1 - contrast)]:
            # Three nested bands, brighter toward the midrib.
            for inset, shade in [(0.0, 0.9), (0.25, 1.0), (0.55, 1.07)]:
                band = np.concatenate([edge + inset * (midrib - edge), midrib[::-1]])
                cv2.fillPoly(sprite, convert_to_polygon(band), _convert_to_rgba(blade_rgb * brightness * shade))
        midrib_rgb = blade_rgb + species.midrib * (np.array([205, 225, 170]) - blade_rgb)
        cv2.polylines(sprite, convert_to_polygon(midrib[:-7]), False, _convert_to_rgba(midrib_rgb), line_width_px - 1)
    return cv2.resize(sprite, (diameter_px, diameter_px), interpolation=cv2.INTER_AREA).astype(np.float32)


def sample_light(rng: np.random.Generator) -> Light:
    """Return a random exposure, white balance and shadow."""
    warmth = rng.normal(0, 0.03)
    gain_rgb = rng.uniform(0.85, 1.18) * np.array([1 + warmth, 1, 1 - warmth], np.float32)
    return Light(shadow_angle=rng.uniform(0, 2 * np.pi), shadow_opacity=rng.uniform(0.15, 0.5), gain_rgb=gain_rgb)


def sample_soil_color(rng: np.random.Generator) -> np.ndarray:
    """Return a random mixture of `SOIL_COLORS_RGB`."""
    return rng.dirichlet(np.full(len(SOIL_COLORS_RGB), 0.3)) @ SOIL_COLORS_RGB


def _add_pebbles(image: np.ndarray, soil_rgb: np.ndarray, shadow_xy: np.ndarray, rng: np.random.Generator) -> None:
    """Render pebbles onto `image` in place, tinted by `soil_rgb` and with shadows offset by `shadow_xy`."""
    size_px = len(image)
    for _ in range(rng.poisson(size_px**2 * rng.uniform(0.0001, 0.0009))):
        center_xy = rng.uniform(0, size_px, 2)
        radii = round_to_subpixels(rng.uniform(0.7, 2.4, 2)).tolist()
        angle_degrees = rng.uniform(0, 180)
        pebble_rgb = (soil_rgb + 150) / 2 * rng.uniform(0.85, 1.3)
        for position_xy, color_rgb in [(center_xy + shadow_xy, soil_rgb * 0.6), (center_xy, pebble_rgb)]:
            center = round_to_subpixels(position_xy).tolist()
            cv2.ellipse(image, center, radii, angle_degrees, 0, 360, color_rgb.tolist(), -1, cv2.LINE_AA, SUBPIXEL_BITS)


def _add_straw(image: np.ndarray, soil_rgb: np.ndarray, shadow_xy: np.ndarray, rng: np.random.Generator) -> None:
    """Render straw onto `image` in place, tinted by `soil_rgb` and with shadows offset by `shadow_xy`."""
    size_px = len(image)
    for _ in range(rng.poisson(size_px**2 * rng.uniform(0, 0.00025))):
        start_xy = rng.uniform(0, size_px, 2)
        extent_xy = rng.normal(0, 8, 2)
        straw_rgb = (soil_rgb + np.array([215, 190, 145])) / 2 * rng.uniform(0.9, 1.15)
        for position_xy, color_rgb in [(start_xy + shadow_xy, soil_rgb * 0.7), (start_xy, straw_rgb)]:
            start = round_to_subpixels(position_xy).tolist()
            end = round_to_subpixels(position_xy + extent_xy).tolist()
            cv2.line(image, start, end, color_rgb.tolist(), 1, cv2.LINE_AA, SUBPIXEL_BITS)


def render_soil(size_px: int, light: Light, rng: np.random.Generator) -> np.ndarray:
    """Return a `size_px` square of float RGB soil: clods shaded by `light`, damp patches, pebbles and straw."""
    soil_rgb = sample_soil_color(rng)
    shadow_xy = compute_unit_vector(light.shadow_angle)
    octaves = [np.abs(sample_smooth_noise(size_px, grain_px, rng)) * grain_px**0.8 for grain_px in (3, 7, 17)]
    slope_y, slope_x = np.gradient(np.sum(octaves, axis=0))
    relief = (slope_x * shadow_xy[0] + slope_y * shadow_xy[1]) * rng.uniform(0.03, 0.075)
    moisture = 0.05 * sample_smooth_noise(size_px, 90, rng) + 0.025 * sample_smooth_noise(size_px, 24, rng)
    grit = 0.02 * rng.standard_normal((size_px, size_px), np.float32)
    image = np.clip((1 + relief + moisture + grit)[..., None] * soil_rgb, 0, 255).astype(np.uint8)
    _add_pebbles(image, soil_rgb, shadow_xy, rng)
    _add_straw(image, soil_rgb, shadow_xy, rng)
    return image.astype(np.float32)


def composite_plant(image: np.ndarray, sprite: np.ndarray, top_left_xy: np.ndarray, light: Light) -> np.ndarray:
    """Composite `sprite` and its shadow under `light` onto the float `image`, in place, at `top_left_xy`.

    Return the plant's tight xyxy box.
    """
    size_wh = image.shape[1::-1]
    layer = cv2.warpAffine(sprite, np.c_[np.eye(2), top_left_xy], size_wh, flags=cv2.INTER_NEAREST)
    alpha = layer[..., 3] / 255
    shadow_xy = len(sprite) * 0.045 * compute_unit_vector(light.shadow_angle)
    shadow = cv2.warpAffine(alpha, np.c_[np.eye(2), shadow_xy], size_wh)
    shadow = cv2.GaussianBlur(shadow, (0, 0), 1.1)
    image *= ((1 - light.shadow_opacity * shadow) * (1 - alpha))[..., None]
    image += layer[..., :3]
    x, y, width, height = cv2.boundingRect((alpha > 0.25).astype(np.uint8))
    return np.array([x, y, x + width, y + height])


def apply_exposure(image: np.ndarray, light: Light) -> np.ndarray:
    """Return the float `image` as a camera records it: slightly blurred, scaled by the gain of `light`, as uint8."""
    return np.clip(cv2.GaussianBlur(image, (3, 3), 0.45) * light.gain_rgb, 0, 255).astype(np.uint8)
