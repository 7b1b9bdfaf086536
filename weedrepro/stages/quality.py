"""Notebook 03, second half: measure the quality of the generated patches, before any is blended or replaced."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from weedrepro.analysis.comparisons import BASELINE
from weedrepro.analysis.image_quality import Crop, CropsByClass, build_quality_table, label_feature_networks
from weedrepro.analysis.probe import crop_like_sites
from weedrepro.dataset.annotations import Instance, get_class_name, sample_by_class
from weedrepro.generator.options import EncoderOptions
from weedrepro.stages.dataset import groups_of, weeds_of
from weedrepro.stages.generation import load_generated_sites
from weedrepro.stages.models import resolve_encoder_arguments, resolve_quality_clip, resolve_quality_network
from weedrepro.stages.painting import Site, read_patch
from weedrepro.stages.run_state import Run
from weedrepro.utils.io import write_csv
from weedrepro.utils.seeds import derive_seed
from weedrepro.workflow.record import Key, concat_result_tables
from weedrepro.workflow.store import StoredResult


def _crop_instances(instances_by_class: Mapping[str, list[Instance]], groups: Mapping[str, str]) -> CropsByClass:
    """Return the crops of `instances_by_class`, without empty classes. `groups` maps an image name to its group."""
    return {
        class_name: [
            Crop(image, groups[instance.photo])
            for instance, image in zip(instances, crop_like_sites(instances), strict=True)
        ]
        for class_name, instances in instances_by_class.items()
        if instances
    }


def _sample_patches(
    patches: list[tuple[StoredResult, Site]], groups: Mapping[str, str], per_class: int, seed: int
) -> CropsByClass:
    """Sample and read up to `per_class` of `patches` per class. A patch has the group of its reference's image."""
    samples_by_class = sample_by_class(patches, lambda patch: patch[1].reference.class_name, per_class, seed)
    return {
        class_name: [Crop(read_patch(shard.location, site)[0], groups[site.reference.photo]) for shard, site in samples]
        for class_name, samples in samples_by_class.items()
    }


def measure_quality(
    output_directory: Path,
    *,
    training: list[Instance],
    validation: list[Instance],
    patches: dict[str, list[tuple[StoredResult, Site]]],
    groups: dict[str, str],
    network: Path,
    clip: Path | None,
    encoder: EncoderOptions,
    encoder_files: Path,
    input_px: int,
    per_class: int,
    seed: int,
) -> None:
    """Compare each arm's `patches` with real crops, up to `per_class` per class, and write `quality.csv`.

    Half of the sampled `training` instances form the reference set. The other half is measured as the arm `real`,
    which gives the real-vs-real baseline. `validation` provides held-out real crops, and `groups` each image's group.
    `network` (at `input_px`), `clip` and `encoder` compute the features.
    """
    real_samples = sample_by_class(training, get_class_name, 2 * per_class, seed)
    reference_crops = _crop_instances({name: samples[0::2] for name, samples in real_samples.items()}, groups)
    baseline_crops = _crop_instances({name: samples[1::2] for name, samples in real_samples.items()}, groups)
    crops_by_arm = {BASELINE: baseline_crops}
    for arm, arm_patches in patches.items():
        crops_by_arm[arm] = _sample_patches(arm_patches, groups, per_class, seed)
    validation_crops = _crop_instances(sample_by_class(validation, get_class_name, per_class, seed), groups)
    table = build_quality_table(
        reference_crops, crops_by_arm, validation_crops, network, clip, encoder, encoder_files, input_px
    )
    write_csv(table, output_directory / "quality.csv")


def measure_all(run: Run) -> pd.DataFrame:
    """Measure the generated patches. Return the columns `replication, arm, class, metric, value, n, features`."""
    settings = run.settings
    jobs = {
        Key("quality", replication): run.create_job(
            measure_quality,
            training=weeds_of(run, replication),
            validation=weeds_of(run, replication, "validation"),
            patches={arm: load_generated_sites(run, replication, arm) for arm in settings.synthetic_arms},
            groups=groups_of(run),
            network=resolve_quality_network(run),
            clip=resolve_quality_clip(run),
            **resolve_encoder_arguments(run, settings.quality.probe),
            input_px=settings.quality.input_px,
            per_class=settings.quality.per_class,
            seed=derive_seed(settings.seed, replication, "quality"),
        )
        for replication in run.replications
    }
    run.compute(jobs.values(), "Measuring image quality")
    run.record_stage("quality", jobs)
    table = concat_result_tables(jobs, "quality", "quality.csv", "replication")
    table = label_feature_networks(table, settings.quality, settings.encoders[settings.quality.probe])
    write_csv(table, run.folder / "quality.csv")
    return table
