"""Notebook 03: plan the insertion sites, and generate a patch for each."""

import math
from collections import Counter
from dataclasses import astuple, replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from weedrepro.analysis.image_quality import summarize_site_sizes
from weedrepro.dataset.annotations import AnnotatedImage, Instance, list_instances
from weedrepro.errors import UserError
from weedrepro.generator.steps import Guidance, classifier_free_guidance
from weedrepro.stages.adapters import create_samples_job, examples
from weedrepro.stages.callbacks import call_class_sampler, call_mask_shape, check_guidance, identify_custom_steps
from weedrepro.stages.dataset import get_excluded_classes, photos_of, weeds_of
from weedrepro.stages.painting import (
    InpaintingSteps,
    Site,
    create_inpainting_job,
    create_trial_jobs,
    read_failed_site_names,
    select_sampler,
)
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.balance import ClassSampler, favour_rare
from weedrepro.synthesis.options import PAPER_IMAGE_PX, SiteOptions, scale_of
from weedrepro.synthesis.sites import MaskShape, SiteRegion, compute_long_sides, disc, plan_training_set
from weedrepro.utils.io import read_csv, write_csv
from weedrepro.utils.seeds import derive_seed
from weedrepro.workflow.fingerprint import compute_fingerprint
from weedrepro.workflow.record import Key, concat_result_tables
from weedrepro.workflow.store import Job, StoredResult, locate_user_errors

SITES_PER_JOB = 384
EXAMPLE_SEED_COUNT = 4
SITE_COLUMNS = [
    "site", "photo", "x", "y", "side_px", "padding_px", "class", "reference_photo", "reference", "seed", "repaints",
]  # fmt: skip


class Shard(NamedTuple):
    """A stored result with a file per site, and those sites."""

    result: StoredResult
    sites: list[Site]


def plan_sites(
    output_directory: Path,
    *,
    images: list[AnnotatedImage],
    excluded_classes: list[str],
    options: SiteOptions,
    sample_classes: ClassSampler,
    seed: int,
) -> None:
    """Plan the sites of the training `images`, and write them to `sites.csv`.

    `sample_classes` selects each site's class among those not in `excluded_classes`. The column `reference` is an
    index into the instances of these classes. `site_sizes.csv` compares the sizes of sites and of real weeds.
    """
    weeds = list_instances(images, excluded_classes)
    if not weeds:
        raise UserError(
            f"The training images contain no class that may be generated. Check leave_out={excluded_classes}."
        )
    plan = plan_training_set(images, excluded_classes, options, partial(call_class_sampler, sample_classes), seed)
    if not plan:
        raise UserError(
            "The plants fill every training image, so no weed can be inserted. Regenerate close-ups with --set "
            "sites.repaint=true, let one site cover part of a plant with --set sites.most_cover=0.5, or run "
            "--arms real,copy_paste_0.5."
        )

    real_sides_px = compute_long_sides(weeds, images)
    size_rows = [(weed.class_name, "real", side_px) for weed, side_px in zip(weeds, real_sides_px, strict=True)]
    site_rows = []
    site_counts = Counter[str]()
    for image, region, reference_index, repaints in plan:
        index_in_image = site_counts[image.name]
        site_counts[image.name] += 1
        site_id = compute_fingerprint([image.name, index_in_image])
        site_seed = derive_seed(seed, image.name, index_in_image)
        reference = weeds[reference_index]
        reference_fields = (reference.class_name, reference.photo, reference_index)
        site_rows.append((site_id, image.name, *astuple(region), *reference_fields, site_seed, repaints))
        size_rows.append((reference.class_name, "planned", region.side_px / scale_of(image.size_wh)))
    write_csv(pd.DataFrame(site_rows, columns=SITE_COLUMNS), output_directory / "sites.csv")

    sizes = pd.DataFrame(size_rows, columns=["class", "kind", "side"])
    sizes["side"] = 100 * sizes.side / PAPER_IMAGE_PX  # in percent of the image's side
    write_csv(summarize_site_sizes(sizes), output_directory / "site_sizes.csv")


@lru_cache(maxsize=4)  # every figure loads the sites again
def _parse_sites(directory: Path, images: tuple[AnnotatedImage, ...], excluded_classes: tuple[str, ...]) -> list[Site]:
    """Read `sites.csv` in `directory`. `images` and `excluded_classes` must be those that `plan_sites` was given."""
    images_by_id = {image.name: image for image in images}
    weeds = list_instances(images, excluded_classes)
    return [
        Site(
            row["site"],
            images_by_id[row["photo"]],
            SiteRegion(row["x"], row["y"], row["side_px"], row["padding_px"]),
            weeds[row["reference"]],
            row["seed"],
            row.get("repaints", False),
        )
        for row in read_csv(directory / "sites.csv").to_dict("records")
    ]


def _read_sites(run: Run, replication: int, plan: StoredResult) -> list[Site]:
    """Return the sites in `plan`, the `plan_sites` result of `replication`."""
    images = tuple(photos_of(run, replication, "train"))
    return list(_parse_sites(plan.location, images, tuple(get_excluded_classes(run))))


def _split_into_shards(sites: list[Site]) -> list[list[Site]]:
    """Split `sites` evenly into the fewest consecutive lists of at most SITES_PER_JOB."""
    shard_count = math.ceil(len(sites) / SITES_PER_JOB)
    return [
        sites[len(sites) * index // shard_count : len(sites) * (index + 1) // shard_count]
        for index in range(shard_count)
    ]


def _compute_plan(run: Run, replication: int, sample_classes: ClassSampler = favour_rare) -> Job:
    """Run `plan_sites` for `replication` in this process, unless the store has its result, and return the job."""
    plan_job = run.create_job(
        plan_sites,
        images=photos_of(run, replication, "train"),
        excluded_classes=get_excluded_classes(run),
        options=run.settings.sites,
        sample_classes=sample_classes,
        seed=derive_seed(run.settings.seed, replication, "sites"),
    )
    run.compute([plan_job])
    return plan_job


def count_sites(run: Run) -> list[int]:
    """Return the number of sites in each replication of `run`.

    If no training image has room for a site, this raises `UserError` before any model is trained.
    """
    return [len(read_csv(_compute_plan(run, replication).location / "sites.csv")) for replication in run.replications]


def select_showcase_sites(sites: list[Site], count: int = 1) -> list[list[Site]]:
    """Group `sites` by image, and return the `count` groups with the most classes, and then the largest sites."""
    sites_by_image: dict[str, list[Site]] = {}
    for site in sites:
        sites_by_image.setdefault(site.photo.name, []).append(site)

    def compute_sort_key(image_sites: list[Site]) -> tuple[int, int]:
        class_count = len({site.reference.class_name for site in image_sites})
        total_side_px = sum(site.square.side_px for site in image_sites)
        return class_count, total_side_px

    return sorted(sites_by_image.values(), key=compute_sort_key, reverse=True)[:count]


def first_arm(run: Run) -> str:
    """Return the first synthetic arm of `run`, which is the one that the figures show."""
    return next(iter(run.settings.synthetic_arms))


def create_example_sites(run: Run, sites: list[Site]) -> list[Site]:
    """Return copies of one of `sites` for the figures: a grid with a row per seed and a column per example class."""
    template = select_showcase_sites(sites)[0][0]
    references = examples(weeds_of(run, 1), run.settings.quality.examples)

    def select_site(reference: Instance) -> Site:
        """Return the site that shows the class of `reference`. A repainted close-up can only show its own class."""
        if not template.repaints:
            return replace(template, reference=reference)
        close_ups = (site for site in sites if site.repaints and site.reference.class_name == reference.class_name)
        return next(close_ups, template)

    return [
        replace(select_site(reference), name=f"{row}_{column}", seed=derive_seed(template.seed, row, column))
        for row in range(EXAMPLE_SEED_COUNT)
        for column, reference in enumerate(references)
    ]


def generate_all(
    run: Run,
    *,
    draw_classes: ClassSampler = favour_rare,
    mask_shape: MaskShape = disc,
    guidance: Guidance = classifier_free_guidance,
) -> pd.DataFrame:
    """Plan the sites, and generate a patch per site and synthetic arm. Return a table with a row per site.

    All arms use the same reference and seed for a site. `draw_classes` samples the sites' classes, `mask_shape`
    returns the inpainting mask, and `guidance` combines the unconditional and conditional noise predictions.
    """
    settings = run.settings
    adapter_results = run.get_results("adapters")
    custom_steps = identify_custom_steps(
        draw_classes=(draw_classes, favour_rare),
        mask_shape=(mask_shape, disc),
        guidance=(guidance, classifier_free_guidance),
    )
    jobs = {Key("plan", replication): _compute_plan(run, replication, draw_classes) for replication in run.replications}
    sites_by_replication = {key.replication: _read_sites(run, key.replication, plan) for key, plan in jobs.items()}
    with locate_user_errors():
        call_mask_shape(mask_shape, sites_by_replication[1][0].square.side_px)
        if "guidance" in custom_steps:
            check_guidance(guidance)
    run = run.use_steps("generation", custom_steps)
    steps = InpaintingSteps(mask_shape, guidance)

    if settings.fast.use:
        for replication, arm in product(run.replications, settings.synthetic_arms):
            jobs |= create_trial_jobs(run, replication, arm, sites_by_replication[replication], steps)
    run.compute(jobs.values(), "Validating the fast sampler against the exact one")

    for replication, arm in product(run.replications, settings.synthetic_arms):
        sites = sites_by_replication[replication]
        sampler = select_sampler(run, replication, arm, jobs)
        for index, shard_sites in enumerate(_split_into_shards(sites)):
            jobs[Key("patches", replication, arm, index)] = create_inpainting_job(
                run, replication, arm, shard_sites, steps, sampler
            )
        if replication == 1 and arm == first_arm(run):
            jobs[Key("examples", 1, arm, 0)] = create_inpainting_job(
                run, 1, arm, create_example_sites(run, sites), steps, sampler
            )
    # The same jobs as notebook 02's, unless the sampler was changed only for this stage.
    jobs |= {
        Key("samples", 1, arm): create_samples_job(run, arm, adapter_results, guidance)
        for arm in settings.synthetic_arms
    }
    run.compute(jobs.values(), "Generating weeds")
    run.record_stage("generation", jobs)

    if settings.fast.use:
        write_csv(
            concat_result_tables(jobs, "trial", "trial.csv", "replication", "arm"), run.folder / "sampler_trial.csv"
        )
    write_csv(concat_result_tables(jobs, "plan", "site_sizes.csv", "replication"), run.folder / "site_sizes.csv")
    site_table = concat_result_tables(jobs, "plan", "sites.csv", "replication").drop(columns="reference")
    write_csv(site_table, run.folder / "sites.csv")
    return site_table


def load_sites(run: Run, replication: int) -> list[Site]:
    """Return the sites of `replication` that the generation stage recorded."""
    return _read_sites(run, replication, run.get_results("generation")[Key("plan", replication)])


def load_or_plan_sites(run: Run, replication: int) -> list[Site]:
    """Return the recorded sites of `replication` or, if `run` has no synthetic arm, plan them with the defaults."""
    if run.settings.synthetic_arms:
        return load_sites(run, replication)
    return _read_sites(run, replication, _compute_plan(run, replication))


def load_shards(run: Run, stage: str, kind: str, replication: int, arm: str) -> list[Shard]:
    """Return the results of `kind` that `stage` recorded for `replication` and `arm`, each with its sites."""
    results = run.get_results(stage)
    return [
        Shard(results[Key(kind, replication, arm, index)], sites)
        for index, sites in enumerate(_split_into_shards(load_sites(run, replication)))
    ]


def load_generated_sites(run: Run, replication: int, arm: str) -> list[tuple[StoredResult, Site]]:
    """Return each site whose generation succeeded in `replication` and `arm`, after the result that has its patch."""
    generated_sites = []
    for result, sites in load_shards(run, "generation", "patches", replication, arm):
        failed_site_ids = read_failed_site_names(result.location)
        generated_sites += [(result, site) for site in sites if site.name not in failed_site_ids]
    return generated_sites


def patch_folders(run: Run, replication: int, arm: str) -> dict[str, Path]:
    """Return the directory to pass to `read_patch` for each site of `replication` and `arm`, by site name."""
    return {
        site.name: result.location
        for result, sites in load_shards(run, "generation", "patches", replication, arm)
        for site in sites
    }
