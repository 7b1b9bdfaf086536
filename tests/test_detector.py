"""Detector training and inference."""

import multiprocessing
import sys
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from weedrepro.analysis.average_precision import score_detections
from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage, Sample, compute_iou, list_instances
from weedrepro.dataset.audit import box_table
from weedrepro.dataset.image_io import ImageFile
from weedrepro.dataset.simulated.field import FIELD_SPECIES, render_field_image
from weedrepro.detector.inference import detect_plants, predict_detections
from weedrepro.detector.model import (
    load_detector,
    prepare_for_inference,
    replace_class_head,
    save_detector,
    save_for_ultralytics,
)
from weedrepro.detector.options import Hyperparameters, TrainingSet
from weedrepro.detector.training import Trainer, train_detector
from weedrepro.stages.detection import LABELING_NMS_OPTIONS, SCORING_NMS_OPTIONS
from weedrepro.stages.models import STARTER_DIRECTORY
from weedrepro.synthesis.pasting import copy_paste

CLASSES = ["dock", "rye"]
TINY_HYPERPARAMETERS = Hyperparameters(imgsz=64, epochs=2, batch=4, nbs=4, close_mosaic=1, scale=0)
STARTER_PATH = STARTER_DIRECTORY / "detector.safetensors"


def write_annotated_image(path, color_rgb, class_name):
    """Write a gray image with one square of `color_rgb` to `path`, and return it with a box of `class_name`."""
    image_rgb = np.full((96, 128, 3), 40, np.uint8)
    image_rgb[30:70, 40:80] = color_rgb
    Image.fromarray(image_rgb).save(path)
    return AnnotatedImage(path.name, ImageFile.from_path(path), (128, 96), ((40, 30, 80, 70),), (class_name,))


def write_simulated_image(path, classes, rng):
    """Write a simulated field image with one plant per entry of `classes` to `path`, and return it with its boxes."""
    image_rgb, boxes_xyxy = render_field_image([FIELD_SPECIES[class_name] for class_name in classes], rng)
    Image.fromarray(image_rgb).save(path)
    boxes = tuple(map(tuple, boxes_xyxy.tolist()))
    return AnnotatedImage(path.name, ImageFile.from_path(path), (256, 256), boxes, tuple(classes))


def fine_tune(pretrained, training_set, seed=0, hyperparameters=TINY_HYPERPARAMETERS, class_names=CLASSES):
    """Return a copy of `pretrained` that has been trained on `training_set`."""
    build_model = partial(replace_class_head, pretrained, class_names)
    return train_detector(build_model, training_set, class_names, hyperparameters, seed).model


def flatten_weights(model):
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


def record_batches(monkeypatch):
    """Return a list that receives every batch that reaches the network."""
    batches = []
    preprocess_batch = Trainer.preprocess_batch

    def preprocess_and_record(trainer, batch):
        batches.append(preprocess_batch(trainer, batch))
        return batches[-1]

    monkeypatch.setattr(Trainer, "preprocess_batch", preprocess_and_record)
    return batches


@pytest.fixture(scope="module")
def starter():
    return load_detector(STARTER_PATH)


@pytest.fixture(scope="module")
def green_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("green")
    return [write_annotated_image(directory / f"{index}.png", (0, 255 - 15 * index, 0), "dock") for index in range(8)]


@pytest.fixture(scope="module")
def baseline_weights(starter, green_images):
    """The weights after training on `green_images` with seed 0."""
    weights = flatten_weights(fine_tune(starter, TrainingSet(green_images)))
    assert weights.isfinite().all()
    return weights


def test_training_raises_map_on_held_out_images(starter, tmp_path):
    class_names = ["Needlewhorl", "Paddlerose"]
    rng = np.random.default_rng(0)
    images = [write_simulated_image(tmp_path / f"{index}.png", class_names * 2, rng) for index in range(12)]
    training_images = images[:8]
    held_out_images = images[8:]
    hyperparameters = Hyperparameters(
        imgsz=128,
        tile=64,
        tiles_per_epoch=32,
        epochs=2,
        batch=4,
        nbs=4,
        optimizer="Muon",
        lr0=0.005,
        lrf=0.05,
        warmup_epochs=0,
        scale=0.25,
        freeze=5,
    )

    def compute_map(model):
        detections = predict_detections(model, held_out_images, hyperparameters.imgsz, **SCORING_NMS_OPTIONS)
        return score_detections(detections, box_table(held_out_images), class_names)["ap50_95"].iloc[-1]

    torch.manual_seed(0)
    untrained_map = compute_map(replace_class_head(starter, class_names))
    trained_map = compute_map(fine_tune(starter, TrainingSet(training_images), 0, hyperparameters, class_names))
    assert trained_map > untrained_map + 40


@pytest.mark.parametrize("probability", [0.0, 1.0])
def test_copy_paste_instances_reach_the_network(starter, green_images, tmp_path, monkeypatch, probability):
    """No training image has a red weed, so any in a batch was pasted."""
    red_instances = list_instances([write_annotated_image(tmp_path / "red.png", (255, 0, 0), "rye")])
    batches = record_batches(monkeypatch)
    fine_tune(starter, TrainingSet(green_images, partial(copy_paste, plants=red_instances, probability=probability)))

    assert len(batches) == 4
    for batch in batches:
        is_pasted = batch["cls"][:, 0] == CLASSES.index("rye")
        assert is_pasted.any() == bool(probability)
        boxes_xywh = batch["bboxes"][is_pasted] * TINY_HYPERPARAMETERS.imgsz
        for image_index, (x, y, width, height) in zip(batch["batch_idx"][is_pasted], boxes_xywh, strict=True):
            if min(width, height) > 4:
                red, green, _ = batch["img"][int(image_index), :, int(y), int(x)]
                assert red > green + 0.1
    assert all((image.read()[:, :, 0] < 255).all() for image in green_images)  # the image cache is unmodified


def test_load_converts_a_plain_tuple_to_a_sample(green_images):
    training_set = TrainingSet(green_images, lambda sample, rng: (sample[0], sample[1], ("rye",)))
    sample = training_set.load(green_images[0], 0)
    assert isinstance(sample, Sample)
    assert sample.classes == ("rye",)


@pytest.mark.parametrize("probability", [0, 1])
def test_copy_paste_accepts_a_plain_tuple(green_images, probability):
    plain_tuple = tuple(green_images[0].read_sample())
    instances = list_instances(green_images)
    sample = copy_paste(plain_tuple, np.random.default_rng(0), plants=instances, probability=probability)
    assert len(sample.boxes_xyxy) == len(sample.classes) == 1 + probability


def test_last_steps_replaces_each_step_when_mosaics_close(starter, green_images):
    calls = []

    def record_call(sample, rng, *, name):
        calls.append(name)
        return sample

    each_step = partial(record_call, name="each_step")
    last_steps = partial(record_call, name="last_steps")
    fine_tune(starter, TrainingSet(green_images, each_step, last_steps))
    assert calls == ["each_step"] * 8 * 4 + ["last_steps"] * 8  # a mosaic loads four images


def test_same_seed_reproduces_weights_even_with_albumentations(starter, green_images, baseline_weights, monkeypatch):
    """Ultralytics' albumentations transform is mocked to return black images, as if the library were installed."""
    from ultralytics.data.augment import Albumentations

    monkeypatch.setattr(Albumentations, "__call__", lambda self, labels: labels | {"img": labels["img"] * 0})
    assert flatten_weights(fine_tune(starter, TrainingSet(green_images))).equal(baseline_weights)


def test_different_seed_changes_weights(starter, green_images, baseline_weights):
    assert not flatten_weights(fine_tune(starter, TrainingSet(green_images), seed=1)).equal(baseline_weights)


def test_scoring_and_counting_locate_a_plant_in_a_wide_image(tmp_path):
    square_rgb, boxes_xyxy = render_field_image([FIELD_SPECIES["Paddlerose"]], np.random.default_rng(1))
    wide_rgb = np.pad(square_rgb, [(0, 0), (150, 0), (0, 0)], mode="edge")
    expected_xyxy = boxes_xyxy + [150, 0, 150, 0]
    Image.fromarray(wide_rgb).save(tmp_path / "wide.png")
    image = AnnotatedImage("wide.png", ImageFile.from_path(tmp_path / "wide.png"), (406, 256), (), ())
    model = prepare_for_inference(load_detector(STARTER_PATH))

    table = predict_detections(model, [image], 288, **LABELING_NMS_OPTIONS | {"confidence_threshold": 0.01})
    assert compute_iou(table[BOX_COLUMNS].to_numpy()[:1], expected_xyxy).item() > 0.85

    # `wide_rgb` stands for an image of twice its size that was decoded at a reduced size.
    best_detection = detect_plants(model, wide_rgb, (812, 512), 288, 0.01)[0]
    assert compute_iou(np.array([best_detection[2:]]), 2 * expected_xyxy).item() > 0.85


def test_ultralytics_checkpoint_survives_training_and_export(green_images, tmp_path):
    """YOLO11n for COCO's 80 classes has a wider class branch than one that is built for two."""
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    torch.save({"model": DetectionModel("yolo11n.yaml", nc=80, verbose=False).half()}, tmp_path / "yolo11n.pt")
    pretrained = load_detector(tmp_path / "yolo11n.pt")
    assert replace_class_head(pretrained, CLASSES).model[5].conv.weight.equal(pretrained.model[5].conv.weight)

    trained = fine_tune(pretrained, TrainingSet(green_images[:4]))
    save_detector(trained, tmp_path / "trained.safetensors")
    save_for_ultralytics(load_detector(tmp_path / "trained.safetensors"), tmp_path / "trained.pt", 64)
    exported = YOLO(tmp_path / "trained.pt").model
    assert list(exported.names.values()) == CLASSES
    exported_state = exported.state_dict()
    assert all(exported_state[name].half().equal(tensor.half()) for name, tensor in trained.state_dict().items())


def test_loader_workers_are_spawned_and_receive_a_local_function(starter, green_images, tmp_path, monkeypatch):
    """Ultralytics starts workers only for a GPU, so one is forced here."""
    initialize_trainer = Trainer.__init__

    def initialize_with_worker(trainer, *arguments):
        initialize_trainer(trainer, *arguments)
        trainer.args.workers = 1

    def record_start_method(sample, rng):
        (tmp_path / ("forked" if "pytest" in sys.modules else "spawned")).touch()
        return sample

    monkeypatch.setattr(Trainer, "__init__", initialize_with_worker)
    children_before = set(multiprocessing.active_children())
    fine_tune(starter, TrainingSet(green_images, record_start_method, last_steps=record_start_method))
    assert (tmp_path / "spawned").exists()
    assert not (tmp_path / "forked").exists()
    assert set(multiprocessing.active_children()) <= children_before
