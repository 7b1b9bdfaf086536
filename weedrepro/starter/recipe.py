"""The recipe for the starter weights: the training options, the graph of jobs, and the detector's pretraining.

The generator's pretraining jobs are in `generator_jobs`.
"""

import re
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weedrepro.dataset.annotations import AnnotatedImage
from weedrepro.dataset.image_io import ImageFile, save_jpeg
from weedrepro.dataset.simulated.field import draw_specimens, render_example
from weedrepro.dataset.simulated.scenes import render_scene
from weedrepro.detector.options import Hyperparameters, TrainingSet
from weedrepro.generator.options import DenoisingOptions, EncoderOptions, TrainingOptions
from weedrepro.starter import EXAMPLE_FILE, archive_released_base
from weedrepro.starter.generator_jobs import encode_specimens, pretrain_adapter, pretrain_autoencoder, pretrain_base
from weedrepro.workflow.executors import run_jobs
from weedrepro.workflow.store import Job, create_job

SPECIMEN_COUNT = 24000  # single-plant images, for the autoencoder and the base
SPECIMEN_PX = 64
REFERENCE_COUNT = 10000  # of those, for the adapters
DETECTOR_CLASS_COUNT = 128
PERCEPTUAL_LOSS_MODEL = "timm/resnet18.a1_in1k"
AUTOENCODER_OPTIONS = TrainingOptions(epochs=4, batch_size=16, learning_rate=3e-3, optimiser="muon", schedule="linear")
BASE_OPTIONS = DenoisingOptions(
    epochs=10, batch_size=40, learning_rate=4e-3, optimiser="muon", schedule="linear", noise_bias=1.4, tint_noise=0.3
)
ADAPTER_OPTIONS = TrainingOptions(epochs=6, batch_size=64, learning_rate=3e-3, optimiser="muon", schedule="linear")
DETECTOR_OPTIONS = Hyperparameters(
    imgsz=160,
    tile=160,
    tiles_per_epoch=4096,
    epochs=64,
    batch=32,
    nbs=32,
    optimizer="Muon",
    lr0=0.005,
    lrf=0.01,
    warmup_epochs=1,
    close_mosaic=0,
    scale=0,
)


class StarterArtifact(NamedTuple):
    """A file or directory of the starter weights: the job that creates it, and its name in that job's result."""

    producer: Job
    name_in_result: str


def pretrain_detector(output_directory: Path, *, class_count: int, hyperparameters: Hyperparameters) -> None:
    """Train the compact detector on `class_count` simulated species. Write `detector.safetensors` and `losses.csv`.

    Every training image is rendered on demand, so none is seen twice.
    """
    from weedrepro.detector.model import create_compact_detector, replace_class_head, save_detector
    from weedrepro.detector.training import train_detector

    class_names = [f"nursery {index}" for index in range(class_count)]  # stored in the released weights
    # A training set needs at least one image. The transform replaces this placeholder each time that it is loaded.
    placeholder_path = output_directory / "blank.jpg"
    save_jpeg(np.zeros((8, 8, 3), np.uint8), placeholder_path)
    placeholder = AnnotatedImage(
        placeholder_path.name, ImageFile.from_path(placeholder_path), (8, 8), ((0, 0, 8, 8),), (class_names[0],)
    )
    transform = partial(render_scene, size_px=hyperparameters.tile, classes=class_names)
    model, losses = train_detector(
        # Start from one class: a model that is built for many classes gets a wider classification branch.
        lambda: replace_class_head(create_compact_detector(class_names[:1]), class_names),
        TrainingSet([placeholder], transform),
        class_names,
        hyperparameters,
        0,
        output_directory / "training.checkpoint",
    )
    save_detector(model, output_directory / "detector.safetensors")
    losses.to_csv(output_directory / "losses.csv", index=False)


def encode_example(output_directory: Path, *, encoder: EncoderOptions) -> None:
    """Write the image embeddings that `encoder` gives for the worked example's plant, and for no image."""
    from safetensors.numpy import save_file

    from weedrepro.generator.encoders import load_encoder

    example = render_example()
    x0, y0, x1, y1 = example.box_xyxy
    image_encoder = load_encoder(encoder)
    image_embeds = image_encoder.encode([example.plant_rgb[y0:y1, x0:x1]])
    save_file({"tokens": image_embeds, "blank": image_encoder.encode_unconditional()}, output_directory / EXAMPLE_FILE)


def create_starter_jobs(store: Path, encoders: dict[str, EncoderOptions]) -> dict[str, StarterArtifact]:
    """Return the jobs in `store` for the starter weights, by name in the weights directory.

    Each of `encoders` gets an adapter. The first one also encodes the worked example.
    """
    specimens = create_job(store, draw_specimens, count=SPECIMEN_COUNT, size_px=SPECIMEN_PX)
    autoencoder = create_job(
        store, pretrain_autoencoder, specimens=specimens, classifier=PERCEPTUAL_LOSS_MODEL, options=AUTOENCODER_OPTIONS
    )
    base = create_job(store, pretrain_base, specimens=specimens, autoencoder=autoencoder, options=BASE_OPTIONS)
    detector = create_job(store, pretrain_detector, class_count=DETECTOR_CLASS_COUNT, hyperparameters=DETECTOR_OPTIONS)
    artifacts = {
        "base": StarterArtifact(base, "base"),
        "detector.safetensors": StarterArtifact(detector, "detector.safetensors"),
    }
    for encoder_name, encoder in encoders.items():
        encoded = create_job(store, encode_specimens, specimens=specimens, encoder=encoder, count=REFERENCE_COUNT)
        adapter = create_job(
            store, pretrain_adapter, pretrained=base, encoded=encoded, encoder=encoder.model, options=ADAPTER_OPTIONS
        )
        artifacts[f"adapter_{encoder_name}.safetensors"] = StarterArtifact(adapter, "adapter.safetensors")
    first_encoder = next(iter(encoders.values()))
    artifacts[EXAMPLE_FILE] = StarterArtifact(create_job(store, encode_example, encoder=first_encoder), EXAMPLE_FILE)
    return artifacts


def _remove_local_paths(weights_directory: Path) -> None:
    """Remove `_name_or_path`, the directory that diffusers loaded from, from the configs in `weights_directory`."""
    for config_path in weights_directory.rglob("*.json"):
        text = re.sub(r' *"_name_or_path": .*,\n', "", config_path.read_text(encoding="utf-8"))
        config_path.write_text(text, encoding="utf-8")


def build_starter_weights(output_directory: Path, store: Path, encoders: dict[str, EncoderOptions]) -> None:
    """Train the starter weights in `store`, with an adapter for each of `encoders`. Copy them to `output_directory`."""
    artifacts = create_starter_jobs(store, encoders)
    run_jobs([artifact.producer for artifact in artifacts.values()], "Training the starter weights")
    output_directory.mkdir(parents=True, exist_ok=True)
    archive_released_base(output_directory)
    for name, artifact in artifacts.items():
        source_path = artifact.producer.location / artifact.name_in_result
        if source_path.is_dir():
            shutil.copytree(source_path, output_directory / name, dirs_exist_ok=True)
        else:
            shutil.copyfile(source_path, output_directory / name)
    _remove_local_paths(output_directory)
