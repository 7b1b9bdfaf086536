"""What generation changes in an image, and how its output is judged: backgrounds, close-ups, rejects and the probe."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pipeline_fixtures import SHORT_TRAINING, SYNTHETIC_ARM, edit_annotations, generate_and_label

from weedrepro.analysis.probe import CropFeatures, compute_probe_accuracy, list_probe_warnings
from weedrepro.commands.export import export_run
from weedrepro.dataset.annotations import AnnotatedImage, Instance, list_instances, sample_evenly
from weedrepro.dataset.image_io import ImageFile
from weedrepro.generator import sampler
from weedrepro.generator.models import load_base
from weedrepro.generator.options import SamplerOptions
from weedrepro.stages.arms import build_training_set
from weedrepro.stages.dataset import photos_of
from weedrepro.stages.generation import load_sites
from weedrepro.stages.run import run_all_stages
from weedrepro.synthesis.matting import compute_plant_matte, erase_plants, fit_plant_color_histogram, flatten_background
from weedrepro.synthesis.sites import disc
from weedrepro.utils.io import read_csv

PLANT_RGB = (120, 40, 130)  # purple
BACKGROUND_RGB = (70, 110, 50)  # moss green
INPAINTING_MASK = np.pad(disc(28), 2)


class MockEncoder:
    """An image encoder whose embeddings are not used."""

    def encode(self, crops):
        return np.zeros((len(crops), 1))

    def encode_unconditional(self):
        return None


@pytest.fixture(scope="module")
def plant_image(tmp_path_factory):
    """An image of a purple disc on a noisy green background."""
    noise = np.random.default_rng(0).integers(-12, 12, (96, 96, 3))
    image_rgb = (np.array(BACKGROUND_RGB) + noise).astype(np.uint8)
    image_rgb[32:64, 32:64][disc(32)] = PLANT_RGB
    path = tmp_path_factory.mktemp("plant") / "a.png"
    Image.fromarray(image_rgb).save(path)
    return AnnotatedImage(path.name, ImageFile.from_path(path), (96, 96), ((32, 32, 64, 64),), ("dock",))


@pytest.fixture(scope="module")
def color_histogram(plant_image):
    return fit_plant_color_histogram([plant_image])


@pytest.fixture(scope="module")
def base_pipeline(toy):
    return load_base(toy / "base")


def test_plant_matte_uses_learned_colors(plant_image, color_histogram):
    image_rgb = plant_image.read()
    matte = compute_plant_matte(image_rgb, color_histogram)
    assert matte[(image_rgb == PLANT_RGB).all(axis=2)].min() > 0.8
    assert not matte[:28].any()


def test_flatten_background_keeps_the_plant(plant_image, color_histogram):
    flattened_rgb = flatten_background(plant_image.read(), color_histogram)
    assert (flattened_rgb[40:56, 40:56] == PLANT_RGB).all()
    assert np.abs(flattened_rgb[:28] - np.array(BACKGROUND_RGB)).max() <= 1


def test_erase_plants_keeps_the_background(plant_image, color_histogram):
    erased_rgb = erase_plants(plant_image.read(), color_histogram)
    assert (erased_rgb[:26] == plant_image.read()[:26]).all()
    assert np.abs(erased_rgb - np.array(BACKGROUND_RGB)).max() < 25


@pytest.mark.parametrize("repaints", [False, True])
def test_init_image_has_reference_on_uniform_background(
    base_pipeline, plant_image, color_histogram, monkeypatch, repaints
):
    recorded_images = []

    def record_init_images(_pipeline, _adapter, init_images, *_arguments):
        recorded_images.extend(init_images)
        return init_images

    monkeypatch.setattr(sampler, "inpaint", record_init_images)
    # A close-up contains the reference itself, and a regular site contains only background.
    background = plant_image.read()[::3, ::3] if repaints else plant_image.read()[:32, :32]
    task = sampler.InpaintingTask(background.copy(), INPAINTING_MASK, list_instances([plant_image])[0], 0, repaints)
    options = SamplerOptions(denoise=0.5)
    sampler.generate_patches(base_pipeline, None, MockEncoder(), [task], options, color_histogram=color_histogram)
    init_image = recorded_images[0]
    assert (init_image[16, 16] == PLANT_RGB).all()
    assert np.ptp(init_image[:4, :4], axis=(0, 1)).max() == 0


def test_generate_patches_composites_only_the_plant(base_pipeline, plant_image, color_histogram, monkeypatch):
    """The mock model returns a purple square on a uniform background, whereas the real background is noisy."""
    generated_rgb = np.full((32, 32, 3), BACKGROUND_RGB, np.uint8)
    generated_rgb[12:20, 12:20] = PLANT_RGB
    monkeypatch.setattr(sampler, "inpaint", lambda *_: generated_rgb[None])
    background = plant_image.read()[:32, :32]
    task = sampler.InpaintingTask(background, INPAINTING_MASK, list_instances([plant_image])[0], 0)
    arguments = (base_pipeline, None, MockEncoder(), [task], SamplerOptions())

    (composited_patch,) = sampler.generate_patches(*arguments, color_histogram=color_histogram)
    is_near_plant = np.pad(np.ones((10, 10), bool), 11)
    assert (composited_patch[12:20, 12:20] == PLANT_RGB).all()
    assert (composited_patch == background)[~is_near_plant].all()

    (raw_patch,) = sampler.generate_patches(*arguments)
    assert (raw_patch == generated_rgb).all()


def test_repainted_close_ups_are_added_to_their_originals(field_directory, open_field_run, tmp_path):
    box = "<bndbox><xmin>20</xmin><ymin>30</ymin><xmax>240</xmax><ymax>230</ymax></bndbox>"
    edit_annotations(field_directory, r"<object>.*</object>", f"<object><name>dock</name>{box}</object>")
    run = open_field_run(
        f"arms=real,matched_paste,{SYNTHETIC_ARM}", "sites.repaint=true", "labels.least_area=0", SHORT_TRAINING
    )
    run_all_stages(run)
    assert all(site.repaints for site in load_sites(run, 1))

    real_images = photos_of(run, 1, "train")
    image_count = len(real_images)
    augmented_images = build_training_set(run, SYNTHETIC_ARM).photos
    assert augmented_images[:image_count] == real_images
    for original, repainted in zip(real_images, augmented_images[image_count:], strict=True):
        assert repainted.name == original.name
        assert repainted.classes == ("dock",)
        assert (repainted.read() != original.read()).any()
    for pasted, augmented in zip(build_training_set(run, "matched_paste").photos, augmented_images, strict=True):
        assert pasted.name == augmented.name
        assert pasted.classes == augmented.classes

    for arm in (SYNTHETIC_ARM, "matched_paste"):
        export_directory = tmp_path / arm
        export_run(run, export_directory, "yolo", arm, False, 1, None)
        boxes = read_csv(export_directory / "boxes.csv").query("split == 'train'")
        assert boxes.file.is_unique
        assert boxes.groupby("photo").synthetic.agg(sorted).tolist() == [[False, True]] * image_count
        assert f"hold {image_count} inserted weeds" in (export_directory / "README.md").read_text(encoding="utf-8")


def test_dropped_instance_leaves_image_unchanged(prepare_toy_run):
    run = prepare_toy_run("labels.rejected=dropped", "labels.replace_below=1")
    assert set(generate_and_label(run).label_source) == {"dropped"}
    assert build_training_set(run, SYNTHETIC_ARM).photos == photos_of(run, 1, "train")


def test_sample_evenly_subsamples_largest_class_first():
    instances = [Instance(str(index), None, (0, 0, 1, 1), "rye" if index < 3 else "dock") for index in range(50)]
    assert Counter(instance.class_name for instance in sample_evenly(instances, 10, 0)) == {"dock": 7, "rye": 3}


def evaluate_probe(class_offset):
    """Return the probe's accuracy table for 40 groups of 5 identical crops, each group of one class.

    The features are random per group. `class_offset` is added to those of one class.
    """
    groups = np.repeat(np.arange(40), 5)
    is_dock = groups % 2 == 1
    features = np.random.default_rng(0).normal(size=(40, 64))[groups] + class_offset * is_dock[:, None]
    crops = CropFeatures(features, np.where(is_dock, "dock", "rye"), groups)
    return compute_probe_accuracy(crops, {"real": crops}).assign(metric="probe_accuracy")


def test_probe_accuracy_excludes_group_leakage():
    accuracy = evaluate_probe(class_offset=0)
    assert accuracy.value.iloc[-1] < 62
    assert "cannot tell" in list_probe_warnings(accuracy, "real")[0]


def test_probe_separates_distinct_classes_without_a_warning():
    accuracy = evaluate_probe(class_offset=3)
    assert accuracy.iloc[-1][["value", "n"]].tolist() == [100, 200]
    assert not list_probe_warnings(accuracy, "real")


def test_probe_without_results_warns_that_it_needs_two_classes():
    assert "two classes" in list_probe_warnings(pd.DataFrame(columns=["metric", "arm"]), "real")[0]
