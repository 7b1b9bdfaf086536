"""The starter weights, their recipe, and the simulated field."""

from collections import Counter

import numpy as np

from weedrepro.dataset.reading import read_dataset
from weedrepro.dataset.simulated.field import FIELD_SPECIES, write_field
from weedrepro.detector.model import load_detector
from weedrepro.generator.ip_adapter import attach_adapter, load_adapter_weights
from weedrepro.generator.models import get_native_resolution, load_base
from weedrepro.generator.options import EncoderOptions
from weedrepro.generator.sampler import inpaint
from weedrepro.settings import load_settings
from weedrepro.stages.models import STARTER_DIRECTORY
from weedrepro.starter import recipe
from weedrepro.synthesis.labelling import green_pixels
from weedrepro.synthesis.sites import disc
from weedrepro.workflow.store import find_missing_jobs

SOIL_RGB = (130, 100, 80)


def run_jobs_in_process(jobs, title):
    for pending_job in find_missing_jobs(jobs).values():
        pending_job.run()


def test_recipe_builds_loadable_weights_at_toy_size(toy, tmp_path, monkeypatch):
    option_updates = {
        "AUTOENCODER_OPTIONS": {"epochs": 1},
        "BASE_OPTIONS": {"epochs": 1},
        "ADAPTER_OPTIONS": {"epochs": 1},
        "DETECTOR_OPTIONS": {"epochs": 1, "tiles_per_epoch": 2, "imgsz": 64, "tile": 64},
    }
    for name, update in option_updates.items():
        monkeypatch.setattr(recipe, name, getattr(recipe, name).model_copy(update=update))
    monkeypatch.setattr(recipe, "SPECIMEN_COUNT", 4)
    monkeypatch.setattr(recipe, "REFERENCE_COUNT", 4)
    monkeypatch.setattr(recipe, "DETECTOR_CLASS_COUNT", 5)
    monkeypatch.setattr(recipe, "PERCEPTUAL_LOSS_MODEL", str(toy / "cnn"))
    monkeypatch.setattr(recipe, "run_jobs", run_jobs_in_process)
    encoder = EncoderOptions(label="ViT", library="transformers", model=str(toy / "vit"), input_px=28)
    weights_directory = tmp_path / "weights"

    recipe.build_starter_weights(weights_directory, tmp_path / "store", {"vit": encoder})

    pipeline = load_base(weights_directory / "base")
    adapter = attach_adapter(
        pipeline.unet, load_adapter_weights(weights_directory / "adapter_vit.safetensors", encoder.model)
    )
    assert get_native_resolution(pipeline) == 64
    assert adapter.image_proj_model.proj_in.in_features == 16
    assert len(load_detector(weights_directory / "detector.safetensors").names) == 5
    for config_path in weights_directory.rglob("*.json"):
        assert tmp_path.name not in config_path.read_text(encoding="utf-8")


def test_starter_weights_are_smaller_than_25_mb():
    assert sum(path.stat().st_size for path in STARTER_DIRECTORY.rglob("*")) < 25e6


def test_starter_weights_generate_green_pixels_on_bare_soil():
    # A zero embedding describes no plant, and can give scattered green that `min_plant_fraction` would remove.
    settings = load_settings(overrides=["sampler.denoise=1", "labels.min_plant_fraction=0"])
    pipeline = load_base(STARTER_DIRECTORY / "base")
    init_images = np.full((1, 64, 64, 3), SOIL_RGB, np.uint8)
    masks = np.pad(disc(58), 3)[None].astype(np.float32)
    for encoder_name, encoder in settings.encoders.items():
        adapter_weights = load_adapter_weights(STARTER_DIRECTORY / f"adapter_{encoder_name}.safetensors", encoder.model)
        adapter = attach_adapter(pipeline.unet, adapter_weights)
        image_embeds = np.zeros((1, 4, adapter.image_proj_model.proj_in.in_features), np.float32)

        patches = inpaint(pipeline, adapter, init_images, masks, image_embeds, image_embeds[0], [0], settings.sampler)

        is_green = green_pixels(patches[0], 0.25, settings.labels)
        assert 0.05 < is_green.mean() < 0.7
        assert not is_green[:6, :6].any()  # this corner is outside the mask


def test_write_field_is_deterministic_and_long_tailed(tmp_path):
    write_field(tmp_path / "large", image_count=90, seed=0)
    write_field(tmp_path / "small", image_count=2, seed=0)
    images = read_dataset(tmp_path / "large").photos
    box_counts = Counter(class_name for image in images for class_name in image.classes)

    assert set(read_dataset(tmp_path / "small").photos) < set(images)
    assert set(box_counts) == set(FIELD_SPECIES)
    assert max(box_counts.values()) > 5 * min(box_counts.values())
