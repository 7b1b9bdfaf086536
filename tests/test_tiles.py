"""Training tiles, the rules that select the detector's sizes, and the Muon optimizer."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_detector import CLASSES, STARTER_PATH, fine_tune, record_batches, write_annotated_image

from weedrepro.dataset.annotations import AnnotatedImage, Sample
from weedrepro.dataset.image_io import ImageFile
from weedrepro.detector.dataset import TileDataset, sample_tile
from weedrepro.detector.model import load_detector
from weedrepro.detector.options import (
    Hyperparameters,
    PlantSizes,
    TrainingSet,
    select_detector_image_size,
    select_stored_image_size,
    select_tiling,
)
from weedrepro.utils.optim import Muon, orthogonalize_matrices

TILE_HYPERPARAMETERS = Hyperparameters(
    imgsz=128, tile=64, tiles_per_epoch=8, epochs=2, batch=4, nbs=4, optimizer="Muon", close_mosaic=1, freeze=2
)


@given(st.integers(0, 10**6), st.sampled_from([64, 128, 320, 640]))
def test_tile_box_matches_its_plant(seed, imgsz):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(130, size=2)
    width, height = rng.integers(30, 70, 2)
    image_rgb = np.zeros((200, 320, 3), np.uint8)
    image_rgb[y : y + height, x : x + width, 0] = 255
    sample = Sample(image_rgb, np.array([[x, y, x + width, y + height]]), ("dock",))

    tile = sample_tile(sample, Hyperparameters(imgsz=imgsz, tile=64, flipud=0.5, turn=0.5), rng)
    assert tile.image.shape == (64, 64, 3)
    assert len(tile.boxes_xyxy) == len(tile.classes)
    is_red = (tile.image[..., 0] - tile.image[..., 1].astype(float)) / 255 > 0.5
    for box_xyxy in tile.boxes_xyxy:
        rows, columns = np.nonzero(is_red)
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(box_xyxy, abs=1.1)


def test_most_tiles_contain_a_plant_with_classes_sampled_uniformly():
    boxes_xyxy = np.array([[x, 10, x + 20, 30] for x in range(0, 300, 30)] + [[900, 900, 920, 920]])
    sample = Sample(np.zeros((1000, 1000, 3), np.uint8), boxes_xyxy, ("dock",) * 10 + ("rye",))
    rng = np.random.default_rng(0)
    hyperparameters = Hyperparameters(imgsz=992, tile=96)
    class_sets = [set(sample_tile(sample, hyperparameters, rng).classes) for _ in range(400)]
    tile_counts = [class_sets.count(class_set) for class_set in ({"dock"}, {"rye"}, set())]
    assert tile_counts == pytest.approx([160, 160, 80], abs=30)


def test_tile_of_an_image_without_plants_has_no_boxes():
    sample = Sample(np.zeros((90, 90, 3), np.uint8), np.zeros((0, 4)), ())
    tile = sample_tile(sample, TILE_HYPERPARAMETERS, np.random.default_rng(0))
    assert tile.boxes_xyxy.shape == (0, 4)
    assert tile.classes == ()


@pytest.mark.parametrize("image_count", [1, 50])
def test_tile_training_has_a_fixed_step_count_and_keeps_frozen_layers(image_count, tmp_path, monkeypatch):
    pretrained = load_detector(STARTER_PATH)
    image = write_annotated_image(tmp_path / "green.png", (0, 255, 0), "dock")
    batches = record_batches(monkeypatch)
    trained = fine_tune(pretrained, TrainingSet([image] * image_count), hyperparameters=TILE_HYPERPARAMETERS)
    assert [batch["img"].shape for batch in batches] == [(4, 3, 64, 64)] * 4
    assert trained.model[1].conv.weight.equal(pretrained.model[1].conv.weight)
    assert not trained.model[3].conv.weight.equal(pretrained.model[3].conv.weight)


@pytest.mark.parametrize(("size_wh", "expected_count"), [((640, 640), 48), ((1440, 1080), 48), ((2880, 2160), 14)])
def test_tile_dataset_keeps_at_most_256_mib_of_decoded_images(size_wh, expected_count, tmp_path):
    from ultralytics.cfg import get_cfg

    image = replace(write_annotated_image(tmp_path / "green.png", (0, 255, 0), "dock"), size_wh=size_wh)
    dataset = TileDataset(TrainingSet([image]), CLASSES, get_cfg(overrides={"imgsz": 64}), TILE_HYPERPARAMETERS)
    for index in range(60):
        dataset.get_image_and_label(index)
    assert len(dataset.sample_buffer) == expected_count


@pytest.mark.parametrize(
    ("image_px", "sides_by_class", "expected_imgsz", "expected_stored_px", "expected_tile_px"),
    [
        pytest.param(4000, {"dock": [100] * 30}, 640, 640, 192, id="seedlings"),
        pytest.param(4000, {"dock": [100] * 30, "maize": [600] * 90}, 640, 640, 192, id="with a larger crop"),
        pytest.param(4000, {"dock": [400] * 30, "mistake": [8] * 2}, 320, 320, 192, id="with a rare class"),
        pytest.param(4000, {"dock": [400] * 24 + [1600] * 6}, 320, 320, 256, id="some large plants"),
        pytest.param(4000, {"dock": [3000] * 30}, 128, 320, 128, id="close-ups"),
        pytest.param(4000, {"dock": [62.5] * 30}, 1024, 1024, 192, id="tiny plants"),
        pytest.param(8000, {"dock": [20] * 30}, 1280, 1280, 192, id="maximum size"),
        pytest.param(640, {"dock": [10] * 3}, 640, 640, 192, id="no upscaling"),
    ],
)
def test_sizes_follow_plant_sizes(image_px, sides_by_class, expected_imgsz, expected_stored_px, expected_tile_px):
    boxes = tuple((0, 0, side, side / 2) for sides in sides_by_class.values() for side in sides)
    classes = tuple(class_name for class_name, sides in sides_by_class.items() for _ in sides)
    sizes = PlantSizes.of([AnnotatedImage("a.jpg", ImageFile("", Path()), (image_px, image_px // 2), boxes, classes)])

    assert select_detector_image_size(sizes, 32) == expected_imgsz
    assert select_stored_image_size("auto", sizes, 32) == expected_stored_px
    assert select_stored_image_size(500, sizes, 32) == 500

    tiling = select_tiling(192, 1000, expected_imgsz, sizes._replace(photos=1000))
    assert tiling.tile_px == expected_tile_px
    assert tiling.tiles_per_epoch * tiling.tile_px**2 == pytest.approx(1000 * 192**2, rel=0.01)

    single_image_tiling = select_tiling(192, 1000, expected_imgsz, sizes)
    assert single_image_tiling.tiles_per_epoch == pytest.approx(3 * (expected_imgsz / expected_tile_px) ** 2, abs=1)


@pytest.mark.parametrize("shape", [(2, 8, 40), (2, 40, 8)])
def test_orthogonalize_matrices_keeps_singular_vectors_and_equalizes_singular_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, shape[2])
    left_vectors, _, right_vectors = torch.linalg.svd(matrices, full_matrices=False)
    in_singular_basis = left_vectors.mT @ orthogonalize_matrices(matrices) @ right_vectors.mT
    assert torch.allclose(in_singular_basis, torch.eye(8), atol=0.35)


def test_muon_fits_a_layer_and_skips_a_frozen_one():
    torch.manual_seed(0)
    frozen_layer, trained_layer, target_layer = (torch.nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
    frozen_layer.requires_grad_(False)
    initial_weight = frozen_layer.weight.clone()
    features = frozen_layer(torch.randn(8, 4, 6, 6))
    targets = target_layer(features).detach()
    optimizer = Muon([*frozen_layer.parameters(), *trained_layer.parameters()], 0.01, 0.01)
    losses = []
    for _ in range(150):
        optimizer.zero_grad()
        loss = (trained_layer(features) - targets).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 50
    assert frozen_layer.weight.equal(initial_weight)
