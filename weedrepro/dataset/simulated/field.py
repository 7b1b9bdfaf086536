"""The fixed simulated data sets.

- The demo's field: ten species, written to disk in the layout of the paper's data.
- The specimens: single plants of random species with their traits, on which the starter generator is trained.
- The one plant of the notebooks' worked example.
"""

from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import cv2
import numpy as np

from weedrepro.dataset.image_io import save_jpeg
from weedrepro.dataset.simulated.flat import (
    HABITS,
    Species,
    apply_exposure,
    composite_plant,
    render_flat_plant,
    render_soil,
    sample_leaf_color,
    sample_light,
    sample_species,
)
from weedrepro.dataset.simulated.scenes import apply_camera_effects, sample_background, sample_camera_gain
from weedrepro.dataset.simulated.textured import (
    Surface,
    render_textured_plant,
    sample_textured_leaf_color,
    sample_textured_species,
)
from weedrepro.utils.progress import track_progress
from weedrepro.utils.seeds import derive_rng

FIELD_IMAGE_PX = 256
SEASONS = ("data2021", "data2022", "data2023")
POSITION_CANDIDATE_COUNT = 30

FIELD_SPECIES = {
    "Paddlerose": Species("rosette", 9, 0.58, widest_position=0.7, taper=0.6, stalk=0.15, hue=0.2),
    "Crosslance": Species("cross", 6, 0.42, widest_position=0.4, taper=1.2, midrib=0.7, hue=-0.1),
    "Beadrunner": Species("runner", 5, 0.75, widest_position=0.55, taper=0.55, bend=0.5, midrib=0.1),
    "Sawstar": Species("rosette", 7, 0.52, widest_position=0.6, lobes=0.7, midrib=0.6, hue=-0.2),
    "Coinwheel": Species("whorl", 6, 1.0, widest_position=0.5, taper=0.5, stalk=0.55, hue=0.1),
    "Heartpair": Species("cross", 4, 1.0, widest_position=0.25, taper=0.9, stalk=0.35, notch=0.3),
    "Needlewhorl": Species("whorl", 11, 0.17, stalk=0.0, bend=0.08, midrib=0.1, hue=0.2),
    "Trifan": Species("whorl", 3, 0.68, widest_position=0.65, taper=0.6, stalk=0.5, leaflet_count=3),
    "Bladetuft": Species("rosette", 8, 0.13, widest_position=0.3, stalk=0.0, bend=0.9, hue=-0.2),
    "Fingerfan": Species("whorl", 4, 0.24, widest_position=0.55, stalk=0.5, leaflet_count=5, hue=-0.1),
}
# A long-tailed distribution, clipped where a class could no longer fill three test splits.
CLASS_PROBABILITIES = np.array([0.33, 0.14, 0.10, 0.08, 0.07, 0.06, 0.055, 0.055, 0.055, 0.055])

FLAT_SPECIMEN_FRACTION = 0.4  # the other specimens use the textured renderer
SPECIMEN_SPRITE_PX = 96
MIN_REFERENCE_PX = 4  # the box of a blade of grass can be nearly empty

EXAMPLE_IMAGE_PX = 64
EXAMPLE_PLANT_PX = 54
EXAMPLE_SPECIES = "Crosslance"


class Specimen(NamedTuple):
    """An image of one plant, with its box and the parameters that it was rendered from."""

    image: np.ndarray
    box_xyxy: np.ndarray
    traits: list[float]  # shape, RGB color, surface, log shoot count, disorder, and whether the renderer is flat


class ExampleImages(NamedTuple):
    """The worked example: bare soil, the same soil with a plant, and that plant's box."""

    soil_rgb: np.ndarray
    plant_rgb: np.ndarray
    box_xyxy: np.ndarray


def render_field_image(plant_species: Sequence[Species], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an RGB image with one plant per entry of `plant_species`, and the plants' xyxy boxes.

    Neighboring plants may touch.
    """
    light = sample_light(rng)
    image = render_soil(FIELD_IMAGE_PX, light, rng)
    typical_diameter_px = rng.uniform(44, 66)  # the plants of one plot have the same age, whatever their species
    centers_xy = np.full((1, 2), np.inf)  # the sentinel row gives the first plant an infinite clearance
    boxes_xyxy = []
    for species in plant_species:
        diameter_px = round(typical_diameter_px * rng.uniform(0.8, 1.2))
        margin_px = 0.42 * diameter_px
        candidates_xy = rng.uniform(margin_px, FIELD_IMAGE_PX - margin_px, (POSITION_CANDIDATE_COUNT, 2))
        clearances_px = np.linalg.norm(candidates_xy[:, None] - centers_xy, axis=2).min(axis=1)
        # Select the first candidate with enough clearance, or else the one with the most.
        center_xy = candidates_xy[np.minimum(clearances_px, 0.9 * typical_diameter_px).argmax()]
        centers_xy = np.vstack([centers_xy, center_xy])
        color_rgb = sample_leaf_color(species, rng)
        sprite = render_flat_plant(species, diameter_px, color_rgb, light.shadow_angle, rng)
        boxes_xyxy.append(composite_plant(image, sprite, np.rint(center_xy - diameter_px / 2), light))
    return apply_exposure(image, light), np.array(boxes_xyxy).reshape(-1, 4)


def _sample_class_names(rng: np.random.Generator) -> list[str]:
    """Return the classes of one image's 1 to 6 plants. Weeds grow in patches, so one species dominates."""
    dominant_name, *other_names = rng.choice(list(FIELD_SPECIES), 7, p=CLASS_PROBABILITIES)
    plant_count = 1 + rng.binomial(5, 0.46)
    return [dominant_name if rng.random() < 0.5 else other_name for other_name in other_names[:plant_count]]


def _add_xml_element(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
    """Append a `tag` element to `parent`, with one text element per entry of `children`, and return it."""
    element = ElementTree.SubElement(parent, tag)
    for child_tag, value in children.items():
        ElementTree.SubElement(element, child_tag).text = str(value)
    return element


def _write_voc_annotation(image_path: Path, class_names: Sequence[str], boxes_xyxy: np.ndarray) -> None:
    """Write `class_names` and `boxes_xyxy` to a Pascal VOC file next to `image_path`."""
    root = ElementTree.Element("annotation")
    ElementTree.SubElement(root, "filename").text = image_path.name
    _add_xml_element(root, "size", width=FIELD_IMAGE_PX, height=FIELD_IMAGE_PX, depth=3)
    for class_name, (x0, y0, x1, y1) in zip(class_names, boxes_xyxy, strict=True):
        object_element = _add_xml_element(root, "object", name=class_name)
        _add_xml_element(object_element, "bndbox", xmin=x0, ymin=y0, xmax=x1, ymax=y1)
    ElementTree.ElementTree(root).write(image_path.with_suffix(".xml"), encoding="utf-8")


def write_field(output_directory: Path, *, image_count: int, seed: int) -> None:
    """Write `image_count` JPEG images with Pascal VOC annotations to `output_directory`, in a directory per season.

    An image depends only on `seed` and its index, so a smaller data set is a prefix of a larger one.
    """
    for index in range(image_count):
        rng = derive_rng(seed, "field", index)
        class_names = _sample_class_names(rng)
        image, boxes_xyxy = render_field_image([FIELD_SPECIES[name] for name in class_names], rng)
        image_path = output_directory / SEASONS[index % len(SEASONS)] / f"plot_{index:05d}.jpg"
        image_path.parent.mkdir(parents=True, exist_ok=True)
        save_jpeg(image, image_path)
        _write_voc_annotation(image_path, class_names, boxes_xyxy)


def _encode_shape_traits(species: Species) -> list[float]:
    """Return the shape parameters of `species` as a feature vector, with the categorical ones one-hot encoded."""
    return [
        *(species.habit == habit for habit in HABITS),
        *(species.leaflet_count == count for count in (1, 3, 5)),
        np.log(species.leaf_count),
        np.sqrt(species.width),
        species.widest_position,
        species.taper,
        species.stalk,
        species.lobes,
        species.notch,
        species.bend,
        species.midrib,
    ]


def _render_flat_specimen(size_px: int, diameter_px: int, corner_xy: np.ndarray, rng: np.random.Generator) -> Specimen:
    """Render a flat plant of a random species and `diameter_px` at `corner_xy` of an image of `size_px`."""
    species = sample_species(rng)
    light = sample_light(rng)
    color_rgb = sample_leaf_color(species, rng)
    image = render_soil(size_px, light, rng)
    sprite = render_flat_plant(species, diameter_px, color_rgb, light.shadow_angle, rng)
    box_xyxy = composite_plant(image, sprite, corner_xy, light)
    traits = [*_encode_shape_traits(species), *color_rgb * light.gain_rgb, *astuple(Surface(0, 0, 0, 0, 0)), 0, 0, True]
    return Specimen(apply_exposure(image, light), box_xyxy, traits)


def _render_textured_specimen(
    size_px: int, diameter_px: int, corner_xy: np.ndarray, rng: np.random.Generator
) -> Specimen:
    """Render a textured plant of a random species and `diameter_px` at `corner_xy` of an image of `size_px`."""
    species = sample_textured_species(rng)
    gain_rgb = sample_camera_gain(rng)
    color_rgb = sample_textured_leaf_color(species, rng)
    background_scale = int(rng.choice([1, 2]))  # the crop of a small plant magnifies the background's texture
    sprite = render_textured_plant(species, SPECIMEN_SPRITE_PX, color_rgb, rng)
    sprite = cv2.resize(sprite, (diameter_px, diameter_px), interpolation=cv2.INTER_AREA)
    background = sample_background(size_px // background_scale, rng)
    image = cv2.resize(background, (size_px, size_px), interpolation=cv2.INTER_CUBIC)
    box_xyxy = composite_plant(image, sprite, corner_xy, sample_light(rng))
    traits = [*_encode_shape_traits(species.shape), *color_rgb * gain_rgb, *astuple(species.surface)]
    traits += [np.log(species.shoot_count), species.disorder, False]
    return Specimen(apply_camera_effects(image, gain_rgb, rng, in_focus=True), box_xyxy, traits)


def draw_specimens(output_directory: Path, *, count: int, size_px: int) -> None:
    """Render `count` specimens of `size_px`. Write `images.npy`, `boxes.npy` and the standardized `traits.npy`.

    Each plant is framed as at an insertion site, so that it fits inside the circular mask.
    """
    specimens = []
    for index in track_progress(range(count)):
        rng = derive_rng("specimen", index)
        diameter_px = round(size_px * rng.uniform(0.8, 0.92))
        corner_xy = np.rint((size_px - diameter_px) / 2 + rng.normal(0, 0.6, 2))
        render_specimen = _render_flat_specimen if rng.random() < FLAT_SPECIMEN_FRACTION else _render_textured_specimen
        specimens.append(render_specimen(size_px, diameter_px, corner_xy, rng))
    traits = np.array([specimen.traits for specimen in specimens], np.float32)
    np.save(output_directory / "traits.npy", (traits - traits.mean(0)) / (traits.std(0) + 1e-6))
    np.save(output_directory / "images.npy", [specimen.image for specimen in specimens])
    np.save(output_directory / "boxes.npy", [specimen.box_xyxy for specimen in specimens])


def load_specimen_crops(specimen_directory: Path, count: int) -> list[np.ndarray]:
    """Return tight crops of the first `count` specimens in `specimen_directory`, to serve as reference images.

    Most are downscaled at random, some to the size of a field's youngest plants.
    """
    images = np.load(specimen_directory / "images.npy", mmap_mode="r")
    boxes_xyxy = np.load(specimen_directory / "boxes.npy")
    boxes_xyxy[:, 2:] = np.maximum(boxes_xyxy[:, 2:], boxes_xyxy[:, :2] + MIN_REFERENCE_PX)
    scale_factors = derive_rng("reference zoom").uniform(0.6, 1.1, count).clip(max=1)
    return [
        cv2.resize(image[y0:y1, x0:x1], None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_AREA)
        for image, (x0, y0, x1, y1), scale_factor in zip(images, boxes_xyxy, scale_factors, strict=False)
    ]


def render_example() -> ExampleImages:
    """Render the plant of the notebooks' worked example. The starter weights include its image embeddings."""
    rng = derive_rng("example")
    species = FIELD_SPECIES[EXAMPLE_SPECIES]
    light = sample_light(rng)
    image = render_soil(EXAMPLE_IMAGE_PX, light, rng)
    soil_rgb = apply_exposure(image.copy(), light)
    color_rgb = sample_leaf_color(species, rng)
    sprite = render_flat_plant(species, EXAMPLE_PLANT_PX, color_rgb, light.shadow_angle, rng)
    corner_xy = np.full(2, (EXAMPLE_IMAGE_PX - EXAMPLE_PLANT_PX) / 2)
    box_xyxy = composite_plant(image, sprite, corner_xy, light)
    return ExampleImages(soil_rgb, apply_exposure(image, light), np.array(box_xyxy))
