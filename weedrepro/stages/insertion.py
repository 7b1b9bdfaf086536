"""Notebook 04: blend each generated patch into its image, and assemble the images with their inserted weeds."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage
from weedrepro.dataset.image_io import Box, ImageFile, Overlay
from weedrepro.errors import UserError
from weedrepro.stages.callbacks import call_blend, identify_custom_steps
from weedrepro.stages.generation import Shard, create_example_sites, first_arm, load_shards, load_sites
from weedrepro.stages.painting import Site, read_patch
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.blending import BlendFunction, gaussian_blend
from weedrepro.utils.io import read_csv
from weedrepro.utils.progress import track_progress
from weedrepro.workflow.record import Key
from weedrepro.workflow.store import StoredResult, locate_user_errors


def blend_site(site: Site, patch_directory: Path, blend: BlendFunction, blend_over: str) -> np.ndarray:
    """Return the padded region of `site`, with its patch from `patch_directory` blended in by `blend`.

    If `blend_over` is "square", `blend` gets a mask of the whole inner square in place of the inpainting mask.
    """
    background = site.background()
    patch, mask = read_patch(patch_directory, site)
    region = site.square
    if blend_over == "square":
        mask = np.pad(np.ones((region.side_px, region.side_px), bool), region.padding_px)
    return call_blend(blend, background, patch, mask, region.padding_px)


def blend_sites(
    output_directory: Path, *, patches: Path, sites: list[Site], blend: BlendFunction, blend_over: str
) -> None:
    """Write the result of `blend_site` for each of `sites` as a PNG file.

    Only these regions are stored, so `blend` cannot change the rest of an image.
    """
    for site in track_progress(sites):
        Image.fromarray(blend_site(site, patches, blend, blend_over)).save(output_directory / f"{site.name}.png")


def insert_all(run: Run, *, blend: BlendFunction = gaussian_blend) -> pd.DataFrame:
    """Blend every patch into its image with `blend`. Return the weed and image counts per replication and arm."""
    patch_shards: dict[Key, Shard] = {}
    count_rows = []
    for replication, arm in product(run.replications, run.settings.synthetic_arms):
        shards = load_shards(run, "generation", "patches", replication, arm)
        patch_shards |= {Key("squares", replication, arm, index): shard for index, shard in enumerate(shards)}
        image_ids = [site.photo.name for shard in shards for site in shard.sites]
        count_rows.append((replication, arm, len(image_ids), len(set(image_ids))))

    examples_key = Key("examples", 1, first_arm(run))
    example_patches = run.get_results("generation").get(examples_key)
    if not example_patches:
        raise UserError(f"The run {run.folder.name} has no example patches. Run the notebook 03_generation again.")
    patch_shards[examples_key] = Shard(example_patches, create_example_sites(run, load_sites(run, 1)))

    # Validate `blend` on one site before any job starts.
    blend_over = run.settings.blend_over
    first_shard = next(iter(patch_shards.values()))
    with locate_user_errors():
        blend_site(first_shard.sites[0], first_shard.result.location, blend, blend_over)
    run = run.use_steps("insertion", identify_custom_steps(blend=(blend, gaussian_blend)))

    jobs = {
        key: run.create_job(blend_sites, patches=shard.result, sites=shard.sites, blend=blend, blend_over=blend_over)
        for key, shard in patch_shards.items()
    }
    run.compute(jobs.values(), "Blending patches", light=True)
    run.record_stage("insertion", jobs)
    return pd.DataFrame(count_rows, columns=["replication", "arm", "weeds", "photos"])


def create_overlay(site: Site, result: StoredResult) -> Overlay:
    """Return the overlay that places the region stored in `result` at `site`."""
    x, y = site.square.padded_xyxy[:2].tolist()
    return Overlay(ImageFile(f"{result.name}/{site.name}", result.location / f"{site.name}.png"), (x, y))


def attach_overlays(stored_regions: Iterable[tuple[Site, StoredResult]]) -> dict[str, AnnotatedImage]:
    """Return the images that contain the sites of `stored_regions`, by name, with those regions as overlays."""
    overlays_by_image = defaultdict(list)
    for site, result in stored_regions:
        overlays_by_image[site.photo].append(create_overlay(site, result))
    return {image.name: replace(image, overlays=tuple(overlays)) for image, overlays in overlays_by_image.items()}


def _remove_box(image: AnnotatedImage, box: Box) -> AnnotatedImage:
    """Return `image` without the annotations whose box equals `box`."""
    kept_indices = [index for index, other_box in enumerate(image.boxes) if other_box != box]
    boxes = tuple(image.boxes[index] for index in kept_indices)
    classes = tuple(image.classes[index] for index in kept_indices)
    return replace(image, boxes=boxes, classes=classes)


def add_inserted_weeds(
    images: list[AnnotatedImage], stored_regions: Sequence[tuple[Site, StoredResult]], labels: pd.DataFrame
) -> list[AnnotatedImage]:
    """Return `images` with `stored_regions` as overlays, and with the boxes of `labels` added.

    `labels` has the columns `photo, class, x0, y0, x1, y1`. Repainting removes a real plant, so a repainted image is
    appended as an extra one, and its original is kept.
    """
    modified = attach_overlays(stored_regions)
    repainted_sites = [site for site, _ in stored_regions if site.repaints]
    for site in repainted_sites:
        modified[site.photo.name] = _remove_box(modified[site.photo.name], site.reference.box)
    new_boxes = map(tuple, labels[BOX_COLUMNS].to_numpy(float).tolist())
    for image_id, class_name, box in zip(labels.photo, labels["class"], new_boxes, strict=True):
        image = modified[image_id]
        modified[image_id] = replace(image, boxes=(*image.boxes, box), classes=(*image.classes, class_name))

    repainted = {site.photo.name: modified.pop(site.photo.name) for site in repainted_sites}
    extra_images = [repainted[image.name] for image in images if image.name in repainted]
    return [modified.get(image.name, image) for image in images] + extra_images


def load_blended_regions(run: Run, replication: int, arm: str) -> list[tuple[Site, StoredResult]]:
    """Return each site of `replication`, with the result of `arm` that has its blended region."""
    shards = load_shards(run, "insertion", "squares", replication, arm)
    return [(site, shard.result) for shard in shards for site in shard.sites]


def blended_photos(run: Run, replication: int, arm: str) -> dict[str, AnnotatedImage]:
    """Return the images of `replication` into which `arm` inserted weeds, by name. These weeds have no boxes yet."""
    return attach_overlays(load_blended_regions(run, replication, arm))


def read_kept_instances(run: Run, replication: int, arm: str) -> pd.DataFrame:
    """Return the rows of `instances.csv` that the synthetic `arm` trains on in `replication`: all but the dropped."""
    instances = read_csv(run.get_results("autolabel")[Key("labels", replication, arm)].location / "instances.csv")
    return instances[instances.label_source != "dropped"]


def add_generated_weeds(run: Run, replication: int, arm: str, images: list[AnnotatedImage]) -> list[AnnotatedImage]:
    """Return `images` with the weeds of the synthetic `arm`, as notebook 05 labeled, replaced or dropped them."""
    label_result = run.get_results("autolabel")[Key("labels", replication, arm)]
    instances = read_kept_instances(run, replication, arm)
    label_sources = dict(zip(instances.site, instances.label_source, strict=True))
    stored_regions = [
        (site, label_result if label_sources[site.name] == "replaced" else blend_result)
        for site, blend_result in load_blended_regions(run, replication, arm)
        if site.name in label_sources
    ]
    return add_inserted_weeds(images, stored_regions, instances)
