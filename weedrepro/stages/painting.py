"""The job that inpaints a list of insertion sites, and the A/B validation of each adapter's fast sampler."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from weedrepro.analysis.probe import compare_samplers
from weedrepro.dataset.annotations import AnnotatedImage, Instance, get_class_name, sample_by_class
from weedrepro.errors import UserError
from weedrepro.generator.options import EncoderOptions, LocatedEncoderOptions, SamplerOptions
from weedrepro.generator.steps import Guidance
from weedrepro.stages.adapters import (
    ADAPTER_FILE,
    create_color_histogram_job,
    get_generator_arguments,
    load_color_histogram,
)
from weedrepro.stages.callbacks import call_mask_shape
from weedrepro.stages.dataset import weeds_of
from weedrepro.stages.models import resolve_encoder_arguments
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.sites import MaskShape, SiteRegion
from weedrepro.utils.io import read_csv, write_csv
from weedrepro.utils.seeds import derive_rng
from weedrepro.workflow.record import Key
from weedrepro.workflow.store import Job, StoredResult

FAILED_SITES_FILE = "failed.json"
# A job fails if its failed patches exceed both of these limits.
MAX_FAILED_COUNT = 3
MAX_FAILED_FRACTION = 0.5


@dataclass(frozen=True)
class Site:
    """An insertion site: the region `square` of the image `photo`, in which a plant like `reference` is generated."""

    name: str
    photo: AnnotatedImage
    square: SiteRegion
    reference: Instance
    seed: int
    repaints: bool = False  # the site surrounds its reference, because the image has no unoccupied region

    def background(self) -> np.ndarray:
        """Return the original content of the padded region."""
        return self.square.cut(self.photo.read())

    def create_mask(self, mask_shape: MaskShape) -> np.ndarray:
        """Return the mask of `mask_shape` over the padded region. It is square if it must cover a real plant."""
        side_px = self.square.side_px
        mask = np.ones((side_px, side_px), bool) if self.repaints else call_mask_shape(mask_shape, side_px)
        return np.pad(mask, self.square.padding_px)


class InpaintingSteps(NamedTuple):
    """The functions of inpainting that a user can replace."""

    mask_shape: MaskShape
    guidance: Guidance


def paint_sites(
    output_directory: Path,
    *,
    base: Path,
    adapter: Path,
    encoder: LocatedEncoderOptions,
    encoder_files: Path,
    sites: list[Site],
    mask_shape: MaskShape,
    guidance: Guidance,
    options: SamplerOptions,
    colors: Path | None,
) -> None:
    """Write a PNG for each of `sites`: its inpainted padded region, with the mask as the alpha channel.

    A site whose generation failed keeps its background, and is listed in `FAILED_SITES_FILE`.
    """
    from weedrepro.generator.encoders import load_encoder
    from weedrepro.generator.ip_adapter import attach_adapter, load_adapter_weights
    from weedrepro.generator.models import load_base
    from weedrepro.generator.sampler import InpaintingTask, generate_patches

    pipeline = load_base(base)
    weights = load_adapter_weights(adapter / ADAPTER_FILE, encoder.name, encoder.digest)
    ip_adapter = attach_adapter(pipeline.unet, weights)
    tasks = [
        InpaintingTask(site.background().copy(), site.create_mask(mask_shape), site.reference, site.seed, site.repaints)
        for site in sites
    ]
    image_encoder = load_encoder(encoder, encoder_files)
    color_histogram = load_color_histogram(colors)
    patches = generate_patches(pipeline, ip_adapter, image_encoder, tasks, options, guidance, color_histogram)

    failed_names = [site.name for site, patch in zip(sites, patches, strict=True) if patch is None]
    if len(failed_names) > max(MAX_FAILED_COUNT, MAX_FAILED_FRACTION * len(sites)):
        raise UserError(
            f"{len(failed_names)} of {len(sites)} generated patches are black or contain NaN in float32. "
            f"Check the base model at {base} and the adapter at {adapter}, or lower adapter.learning_rate."
        )
    if failed_names:
        (output_directory / FAILED_SITES_FILE).write_text(json.dumps(failed_names), encoding="utf-8")
    for site, task, patch in zip(sites, tasks, patches, strict=True):
        image_rgb = task.background if patch is None else patch
        image_rgba = np.dstack([image_rgb, task.mask.astype(np.uint8) * 255])
        Image.fromarray(image_rgba).save(output_directory / f"{site.name}.png")


def read_patch(directory: Path, site: Site) -> tuple[np.ndarray, np.ndarray]:
    """Return the RGB patch and the boolean mask that `paint_sites` wrote to `directory` for `site`."""
    with Image.open(directory / f"{site.name}.png") as image:
        image_rgba = np.array(image)
    return image_rgba[..., :3].copy(), image_rgba[..., 3] > 0


def read_failed_site_names(directory: Path) -> set[str]:
    """Return the names of the sites that failed in the `paint_sites` result in `directory`."""
    path = directory / FAILED_SITES_FILE
    return set(json.loads(path.read_bytes())) if path.exists() else set()


def create_inpainting_job(
    run: Run, replication: int, arm: str, sites: list[Site], steps: InpaintingSteps, options: SamplerOptions
) -> Job:
    """Return the `paint_sites` job for `sites`, with the generator of `replication` and `arm`."""
    return run.create_job(
        paint_sites,
        **get_generator_arguments(run, replication, arm, run.get_results("adapters")),
        sites=sites,
        mask_shape=steps.mask_shape,
        guidance=steps.guidance,
        options=options,
        colors=create_color_histogram_job(run, replication) if options.keep_ground else None,
    )


def judge_samplers(
    output_directory: Path,
    *,
    exact: Path,
    fast: Path,
    sites: list[Site],
    validation_instances: dict[str, list[Instance]],
    encoder: EncoderOptions,
    encoder_files: Path,
) -> None:
    """Compare the `exact` and `fast` samplers' patches of `sites` with real plants, and write `trial.csv`."""
    patches_by_sampler = [[read_patch(directory, site)[0] for site in sites] for directory in (exact, fast)]
    references = [site.reference for site in sites]
    table = compare_samplers(patches_by_sampler, references, validation_instances, encoder, encoder_files)
    write_csv(table, output_directory / "trial.csv")


def sample_trial_sites(run: Run, replication: int, sites: list[Site]) -> list[Site]:
    """Sample the `fast.trial_sites` of `sites` on which the samplers of `replication` are compared."""
    indices = derive_rng(run.settings.seed, replication, "trial").permutation(len(sites))
    return [sites[index] for index in indices[: run.settings.fast.trial_sites]]


def create_trial_jobs(
    run: Run, replication: int, arm: str, sites: list[Site], steps: InpaintingSteps
) -> dict[Key, Job]:
    """Return the jobs that inpaint a sample of `sites` with the exact and the fast sampler, and compare the two."""
    settings = run.settings
    sampled_sites = sample_trial_sites(run, replication, sites)
    exact_job = create_inpainting_job(run, replication, arm, sampled_sites, steps, settings.sampler)
    fast_job = create_inpainting_job(run, replication, arm, sampled_sites, steps, settings.planned_sampler)
    validation_instances = sample_by_class(
        weeds_of(run, replication, "validation"), get_class_name, settings.quality.per_class, settings.seed
    )
    comparison_job = run.create_job(
        judge_samplers,
        exact=exact_job,
        fast=fast_job,
        sites=sampled_sites,
        validation_instances=validation_instances,
        **resolve_encoder_arguments(run, settings.quality.probe),
    )
    return {
        Key("exact", replication, arm): exact_job,
        Key("fast", replication, arm): fast_job,
        Key("trial", replication, arm): comparison_job,
    }


def select_sampler(run: Run, replication: int, arm: str, results: Mapping[Key, StoredResult]) -> SamplerOptions:
    """Return the fast sampler if `results` show that it is no worse for `replication` and `arm`, else the exact one."""
    comparison = results.get(Key("trial", replication, arm))
    has_passed = comparison and not read_csv(comparison.location / "trial.csv")["is_worse"].any()
    return run.settings.planned_sampler if has_passed else run.settings.sampler
