"""Notebook 02: train an IP-Adapter for each replication and image encoder.

The jobs import torch inside their functions, so that a notebook's kernel does not load it.
"""

import json
import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from weedrepro.dataset.annotations import AnnotatedImage, Instance, group_indices_by_class, sample_evenly
from weedrepro.errors import UserError
from weedrepro.generator.options import (
    SITE_MARGIN,
    AdapterOptions,
    DenoisingOptions,
    LocatedEncoderOptions,
    SamplerOptions,
    TrainingOptions,
)
from weedrepro.generator.steps import Guidance, Loss, classifier_free_guidance, squared_error
from weedrepro.stages.callbacks import check_loss, identify_custom_steps
from weedrepro.stages.dataset import photos_of, weeds_of
from weedrepro.stages.models import (
    resolve_adapter_base,
    resolve_encoder_arguments,
    resolve_initial_adapter,
    resolve_initial_base,
)
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.matting import fit_plant_color_histogram
from weedrepro.synthesis.sites import disc
from weedrepro.utils.progress import set_progress_range
from weedrepro.utils.seeds import derive_seed
from weedrepro.workflow.record import Key
from weedrepro.workflow.store import Job, StoredResult, locate_user_errors

ADAPTER_FILE = "adapter.safetensors"
INITIAL_ADAPTER_FILE = "before_adapter.safetensors"
COLOR_HISTOGRAM_FILE = "colours.npy"
TRAINING_LOG_FILE = "training.json"

MAX_COLOR_HISTOGRAM_IMAGES = 300
MIN_CROPS_PER_CLASS = 16  # `adapter.min_crop_px` leaves each class at least this many, if it has them
AUTOENCODER_PROGRESS_FRACTION = 0.3  # of the duration of `tune_base`


def learn_colours(output_directory: Path, *, images: list[AnnotatedImage]) -> None:
    """Write the histogram of the colors that belong to plants in `images`."""
    np.save(output_directory / COLOR_HISTOGRAM_FILE, fit_plant_color_histogram(images))


def load_color_histogram(directory: Path | None) -> np.ndarray | None:
    """Return the histogram that `learn_colours` wrote to `directory`, or None if `directory` is None."""
    return np.load(directory / COLOR_HISTOGRAM_FILE) if directory else None


def _load_initial_weights(
    path: Path | None, unet: Any, encoder: LocatedEncoderOptions, embedding_dim: int
) -> dict[str, Any]:
    """Return the adapter weights at `path`, an adapter file or a `tune_base` result, or random weights for None."""
    from weedrepro.generator.ip_adapter import initialize_adapter_weights, load_adapter_weights

    if path is None:
        return initialize_adapter_weights(unet, embedding_dim)
    return load_adapter_weights(path / ADAPTER_FILE if path.is_dir() else path, encoder.name, encoder.digest)


def _list_reference_indices(instances: list[Instance], reference_mode: str) -> list[list[int]]:
    """Return the indices of the possible references of each of `instances`, for a value of `adapter.reference`."""
    if reference_mode == "itself":
        return [[index] for index in range(len(instances))]
    indices_by_class = group_indices_by_class(instances)
    return [indices_by_class[instance.class_name] for instance in instances]


def tune_base(
    output_directory: Path,
    *,
    base: Path,
    initial_adapter: Path | None,
    encoder: LocatedEncoderOptions,
    encoder_files: Path,
    instances: list[Instance],
    autoencoder_options: TrainingOptions,
    unet_options: DenoisingOptions,
    seed: int,
    colors: Path | None = None,
) -> None:
    """Fine-tune the autoencoder and the UNet of `base` on `instances`, and write the model with its adapter.

    The paper has no such step, because its base was trained on real plants. An epoch has all 8 flips and rotations of
    each crop. The adapter is trained with the UNet, which would otherwise learn a mixture of all species.
    """
    import torch

    from weedrepro.generator.encoders import load_encoder
    from weedrepro.generator.ip_adapter import attach_adapter, resize_input_projection, save_adapter_weights
    from weedrepro.generator.models import get_native_resolution, load_base
    from weedrepro.generator.training import (
        iterate_target_batches,
        precompute_dihedral_images,
        precompute_image_embeds,
        precompute_latents,
        train_adapter,
        train_autoencoder,
    )
    from weedrepro.utils.device import create_autocast

    torch.manual_seed(seed)
    pipeline = load_base(base, trainable=True)
    image_encoder = load_encoder(encoder, encoder_files)
    image_embeds = precompute_image_embeds(image_encoder, instances, output_directory)
    resolution = get_native_resolution(pipeline)
    target_batches = iterate_target_batches(instances, resolution, SITE_MARGIN, load_color_histogram(colors))
    images = precompute_dihedral_images(target_batches, output_directory)

    autoencoder_fraction = AUTOENCODER_PROGRESS_FRACTION if autoencoder_options.epochs else 0
    with set_progress_range(0, autoencoder_fraction):
        train_autoencoder(pipeline.vae, images, autoencoder_options, seed, output_directory / "autoencoder.checkpoint")
    with create_autocast(pipeline.device):
        latents = precompute_latents(pipeline.vae, images, output_directory)

    embedding_dim = image_embeds.shape[-1]
    weights = _load_initial_weights(initial_adapter, pipeline.unet, encoder, embedding_dim)
    adapter = attach_adapter(pipeline.unet, resize_input_projection(weights, embedding_dim), trainable=True)
    transform_count = len(images) // len(instances)
    with set_progress_range(autoencoder_fraction, 1):
        train_adapter(
            pipeline,
            adapter,
            latents,
            image_embeds,
            uncond_image_embeds=image_encoder.encode_unconditional(),
            reference_indices=_list_reference_indices(instances, "same_class") * transform_count,
            options=unet_options,
            seed=seed,
            checkpoint_path=output_directory / "unet.checkpoint",
            parameters=[*adapter.parameters(), *pipeline.unet.parameters()],
        )

    weights = adapter.export_weights()
    pipeline.unload_ip_adapter()
    pipeline.unet.register_to_config(encoder_hid_dim_type=None)
    pipeline.save_pretrained(output_directory)
    adapter_path = output_directory / ADAPTER_FILE
    save_adapter_weights(weights, adapter_path, encoder.name, encoder.digest, base_directory=output_directory)


def _count_parameters(pipeline: Any, adapter_weights: dict[str, Any]) -> dict[str, int]:
    """Return the parameter count of each component of `pipeline` and of the attached adapter with `adapter_weights`."""
    attention_count = sum(tensor.numel() for name, tensor in adapter_weights.items() if name.startswith("ip_adapter."))
    return {
        "vae": pipeline.vae.num_parameters(),
        "text_encoder": pipeline.text_encoder.num_parameters(),
        "unet": pipeline.unet.num_parameters() - attention_count,
        "attention": attention_count,
        "resampler": sum(tensor.numel() for tensor in adapter_weights.values()) - attention_count,
    }


def fit_adapter(
    output_directory: Path,
    *,
    base: Path,
    initial_adapter: Path | None,
    encoder: LocatedEncoderOptions,
    encoder_files: Path,
    instances: list[Instance],
    options: AdapterOptions,
    loss: Loss,
    seed: int,
    colors: Path | None = None,
) -> None:
    """Train an adapter for the frozen `base` on `instances`. Write its initial and final weights, and a log."""
    import torch

    from weedrepro.generator.encoders import load_encoder
    from weedrepro.generator.ip_adapter import (
        attach_adapter,
        get_embedding_dim,
        resize_input_projection,
        save_adapter_weights,
    )
    from weedrepro.generator.models import get_native_resolution, load_base
    from weedrepro.generator.training import (
        iterate_target_batches,
        precompute_image_embeds,
        precompute_latents,
        train_adapter,
    )

    torch.manual_seed(seed)
    pipeline = load_base(base)
    image_encoder = load_encoder(encoder, encoder_files)
    encoder_parameter_count = sum(parameter.numel() for parameter in image_encoder.network.parameters())
    uncond_image_embeds = image_encoder.encode_unconditional()
    embedding_dim = uncond_image_embeds.shape[-1]

    weights = _load_initial_weights(initial_adapter, pipeline.unet, encoder, embedding_dim)
    if get_embedding_dim(weights) != embedding_dim and not options.epochs:
        raise UserError(
            f"The adapter of {encoder.label} takes embeddings of width {get_embedding_dim(weights)}, but the encoder "
            f"returns width {embedding_dim}, so it must be trained. Set adapter.epochs above 0, or remove that arm."
        )
    weights = resize_input_projection(weights, embedding_dim)
    initial_path = output_directory / INITIAL_ADAPTER_FILE
    save_adapter_weights(weights, initial_path, encoder.name, encoder.digest, base_directory=base)
    adapter = attach_adapter(pipeline.unet, weights, trainable=True)

    losses = []
    if options.epochs:
        margin = SITE_MARGIN if options.crop == "around" else None
        resolution = get_native_resolution(pipeline)
        target_batches = iterate_target_batches(instances, resolution, margin, load_color_histogram(colors))
        latents = precompute_latents(pipeline.vae, target_batches, output_directory)
        image_embeds = precompute_image_embeds(image_encoder, instances, output_directory)
        del image_encoder  # training needs its memory
        losses = train_adapter(
            pipeline,
            adapter,
            latents,
            image_embeds,
            uncond_image_embeds,
            reference_indices=_list_reference_indices(instances, options.reference),
            options=options,
            seed=seed,
            checkpoint_path=output_directory / "adapter.checkpoint",
            loss_function=loss,
        )
        weights = adapter.export_weights()

    save_adapter_weights(weights, output_directory / ADAPTER_FILE, encoder.name, encoder.digest, base_directory=base)
    parameter_counts = _count_parameters(pipeline, weights) | {"image_encoder": encoder_parameter_count}
    training_log = {"losses": losses, "parameters": parameter_counts}
    (output_directory / TRAINING_LOG_FILE).write_text(json.dumps(training_log), encoding="utf-8")


def sample_adapter(
    output_directory: Path,
    *,
    base: Path,
    adapter: Path,
    encoder: LocatedEncoderOptions,
    encoder_files: Path,
    instances: list[Instance],
    options: SamplerOptions,
    guidance: Guidance,
    colors: Path | None,
) -> None:
    """Inpaint each of `instances` with itself as the reference, and write `samples.npy`.

    Its rows are the real crops, the patches before training `adapter`, and those after. A failed patch is black.
    """
    from weedrepro.generator.encoders import load_encoder
    from weedrepro.generator.ip_adapter import attach_adapter, load_adapter_weights
    from weedrepro.generator.models import get_native_resolution, load_base
    from weedrepro.generator.sampler import InpaintingTask, generate_patches

    pipeline = load_base(base)
    image_encoder = load_encoder(encoder, encoder_files)
    color_histogram = load_color_histogram(colors)
    resolution = get_native_resolution(pipeline)
    padding_px = resolution // 24
    mask = np.pad(disc(resolution - 2 * padding_px), padding_px)
    crops = [instance.square(resolution, SITE_MARGIN) for instance in instances]
    tasks = [
        InpaintingTask(crops[index], mask, instance, seed=index, repaints=True)
        for index, instance in enumerate(instances)
    ]
    rows = [crops]
    for file_name in (INITIAL_ADAPTER_FILE, ADAPTER_FILE):
        weights = load_adapter_weights(adapter / file_name, encoder.name, encoder.digest)
        ip_adapter = attach_adapter(pipeline.unet, weights)
        patches = generate_patches(pipeline, ip_adapter, image_encoder, tasks, options, guidance, color_histogram)
        rows.append([np.zeros_like(crops[0]) if patch is None else patch for patch in patches])
    np.save(output_directory / "samples.npy", rows)


def create_color_histogram_job(run: Run, replication: int) -> Job:
    """Return the `learn_colours` job for evenly spaced training images of `replication`."""
    images = photos_of(run, replication, "train")
    stride = math.ceil(len(images) / MAX_COLOR_HISTOGRAM_IMAGES)
    return run.create_job(learn_colours, images=images[::stride])


def _get_box_size(instance: Instance) -> tuple[float, float]:
    """Return the width and height of the box of `instance`."""
    x_min, y_min, x_max, y_max = instance.box
    return x_max - x_min, y_max - y_min


def examples(instances: list[Instance], max_count: int = 10) -> list[Instance]:
    """Return one of `instances` for each of up to `max_count` classes, at the upper quartile of size to be legible."""
    ranked = sorted(instances, key=lambda instance: (instance.class_name, min(_get_box_size(instance))))
    return [ranked[indices[len(indices) * 3 // 4]] for indices in group_indices_by_class(ranked).values()][:max_count]


def create_samples_job(run: Run, arm: str, results: Mapping[Key, StoredResult], guidance: Guidance) -> Job:
    """Return the `sample_adapter` job for an example of each class, with the adapter of `arm` in replication 1."""
    options = run.settings.planned_sampler
    return run.create_job(
        sample_adapter,
        **get_generator_arguments(run, 1, arm, results),
        instances=examples(weeds_of(run, 1), run.settings.quality.examples),
        options=options,
        guidance=guidance,
        colors=create_color_histogram_job(run, 1) if options.keep_ground else None,
    )


def select_training_crops(instances: list[Instance], options: AdapterOptions, seed: int) -> list[Instance]:
    """Apply `options.min_crop_px` and `options.most_crops` to `instances`. Every class keeps some of its crops."""

    def compute_crop_side(instance: Instance) -> float:
        box_size = _get_box_size(instance)
        return min(box_size) if options.crop == "inside" else max(box_size) * (1 + 2 * SITE_MARGIN)

    crop_sides = [compute_crop_side(instance) for instance in instances]
    indices_by_class = group_indices_by_class(instances)
    selected_indices = {index for index, side in enumerate(crop_sides) if side >= options.min_crop_px}
    for indices in indices_by_class.values():
        largest_first = sorted(indices, key=lambda index: crop_sides[index], reverse=True)
        selected_indices.update(largest_first[:MIN_CROPS_PER_CLASS])
    max_count = max(options.most_crops or len(instances), len(indices_by_class))
    return sample_evenly([instances[index] for index in sorted(selected_indices)], max_count, seed)


def _create_training_jobs(run: Run, replication: int, loss: Loss) -> dict[Key, Job]:
    """Return the jobs of `replication` for each synthetic arm: base tuning if enabled, the adapter, and its samples."""
    settings = run.settings
    seed = derive_seed(settings.seed, replication, "generator")
    instances = select_training_crops(weeds_of(run, replication), settings.adapter, seed)
    # These two settings reach a job through `instances`, so a limit that removes no crop retrains nothing.
    options = settings.adapter.model_copy(update={"most_crops": 0, "min_crop_px": 0})
    jobs: dict[Key, Job] = {}
    for arm, encoder_name in settings.synthetic_arms.items():
        arguments: dict[str, object] = {
            "base": resolve_initial_base(run, encoder_name),
            "initial_adapter": resolve_initial_adapter(run, encoder_name),
            "colors": create_color_histogram_job(run, replication) if settings.adapter.plain_ground else None,
            **resolve_encoder_arguments(run, encoder_name),
            "instances": instances,
            "seed": seed,
        }
        if settings.base.autoencoder.epochs or settings.base.unet.epochs:
            tuning_job = run.create_job(
                tune_base, **arguments, autoencoder_options=settings.base.autoencoder, unet_options=settings.base.unet
            )
            jobs[Key("base", replication, arm)] = tuning_job
            arguments |= {"base": tuning_job, "initial_adapter": tuning_job}
        jobs[Key("adapter", replication, arm)] = run.create_job(fit_adapter, **arguments, options=options, loss=loss)
        if replication == 1:
            jobs[Key("samples", 1, arm)] = create_samples_job(run, arm, jobs, classifier_free_guidance)
    return jobs


def train_adapters(run: Run, *, loss: Loss = squared_error) -> pd.DataFrame:
    """Train an adapter with `loss` for each replication and encoder of `run`.

    Return the loss of every step, in the columns `replication`, `arm`, `step` and `loss`.
    """
    custom_steps = identify_custom_steps(loss=(loss, squared_error))
    if custom_steps:
        with locate_user_errors():
            check_loss(loss)
    run = run.use_steps("adapters", custom_steps)
    jobs: dict[Key, Job] = {}
    for replication in run.replications:
        jobs |= _create_training_jobs(run, replication, loss)
    run.compute(jobs.values(), "Training adapters")
    run.record_stage("adapters", jobs)
    return read_adapter_losses(run)


def read_adapter_losses(run: Run) -> pd.DataFrame:
    """Return the loss of every training step of every adapter of `run`."""
    rows = [
        (replication, arm, step, loss)
        for replication, arm in product(run.replications, run.settings.synthetic_arms)
        for step, loss in enumerate(read_training_log(run, replication, arm)["losses"], 1)
    ]
    return pd.DataFrame(rows, columns=["replication", "arm", "step", "loss"])


def read_training_log(run: Run, replication: int, arm: str) -> dict:
    """Return the `losses` of the adapter of `replication` and `arm`, and the count of `parameters` per component."""
    adapter = run.get_results("adapters")[Key("adapter", replication, arm)]
    return json.loads((adapter.location / TRAINING_LOG_FILE).read_bytes())


def get_generator_arguments(
    run: Run, replication: int, arm: str, results: Mapping[Key, StoredResult]
) -> dict[str, object]:
    """Return the job arguments that identify the base, adapter and encoder of `replication` and `arm` in `results`."""
    adapter = results[Key("adapter", replication, arm)]
    if isinstance(adapter, Job):  # it may not have run yet
        base = adapter.arguments["base"]
    else:
        # In runs of 0.3.0, all arms of a replication share one tuned base.
        tuned_base = results.get(Key("base", replication, arm)) or results.get(Key("base", replication))
        base = tuned_base or resolve_adapter_base(run, adapter.location / ADAPTER_FILE)
    return {"base": base, "adapter": adapter, **resolve_encoder_arguments(run, run.settings.synthetic_arms[arm])}
