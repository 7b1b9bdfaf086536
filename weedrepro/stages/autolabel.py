"""Notebook 05: label each inserted weed with a box, or reject it. Also defines the jobs that measure label error."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from weedrepro.analysis.detection_errors import measure_labels
from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage, get_class_name, sample_by_class
from weedrepro.dataset.image_io import resize_image
from weedrepro.detector.options import TrainingSet
from weedrepro.stages.adapters import COLOR_HISTOGRAM_FILE, create_color_histogram_job
from weedrepro.stages.callbacks import call_label_rule, identify_custom_steps
from weedrepro.stages.dataset import get_excluded_classes, photos_of, weeds_of
from weedrepro.stages.detection import LABELING_NMS_OPTIONS, create_detection_job, create_detector_job
from weedrepro.stages.generation import first_arm, load_generated_sites, load_sites
from weedrepro.stages.insertion import blended_photos
from weedrepro.stages.painting import Site
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.labelling import (
    Label,
    LabelRule,
    has_inserted_plant,
    is_green,
    label_site,
    select_label_options,
)
from weedrepro.synthesis.options import PAPER_MIN_SITE_PX, LabelOptions
from weedrepro.synthesis.sites import compute_weed_scale
from weedrepro.utils.io import read_csv, write_csv
from weedrepro.utils.progress import track_progress
from weedrepro.workflow.record import Key, concat_result_tables
from weedrepro.workflow.store import Job, StoredResult, locate_user_errors

INSTANCE_COLUMNS = [
    "photo", "class", "reference_photo", "label_source", "confidence", *BOX_COLUMNS,
    "seed", "site", "detected_as", "failed",
]  # fmt: skip
COLOR_SAMPLES_PER_CLASS = 20  # the number of real crops that decide how a class is segmented


def _has_plant(site: Site, blended_rgb: np.ndarray, options: LabelOptions) -> bool:
    """Return whether the image `blended_rgb` shows an inserted plant at `site`."""
    if site.repaints:  # the new plant may coincide with the original, so it need not add plant pixels
        return True
    x0, y0, x1, y1 = site.square.inner_xyxy
    return has_inserted_plant(blended_rgb[y0:y1, x0:x1], site.photo.read()[y0:y1, x0:x1], options)


def _render_replacement(site: Site) -> np.ndarray:
    """Return the padded region of `site`, with its reference crop resized to fill the inner square."""
    region = site.square
    x0, y0, x1, y1 = region.inner_xyxy
    image_rgb = site.photo.read()
    image_rgb[y0:y1, x0:x1] = resize_image(site.reference.crop(), (region.side_px, region.side_px))
    return region.cut(image_rgb)


def label_sites(
    output_directory: Path,
    *,
    images: dict[str, AnnotatedImage],
    sites: list[Site],
    failed_site_ids: set[str],
    detections: Path,
    rule: LabelRule,
    options: dict[str, LabelOptions],
) -> None:
    """Label `sites` with `rule`. Write `instances.csv`, and a PNG file for each site that its reference replaces.

    Args:
        images: The blended images, by name.
        failed_site_ids: The sites whose generation failed. They are rejected without a call to `rule`.
        detections: The directory with the `detections.csv` of the real-only detector on `images`.
        options: The thresholds for each class.
    """
    detection_table = read_csv(detections / "detections.csv")
    boxes_xyxy = detection_table[BOX_COLUMNS].to_numpy(float)
    confidences = detection_table.confidence.to_numpy(float)
    indices_by_image = detection_table.groupby("photo").indices
    rows = []
    for site in track_progress(sites):
        class_options = options[site.reference.class_name]
        indices = indices_by_image.get(site.photo.name, [])
        blended_rgb = images[site.photo.name].read()
        has_failed = site.name in failed_site_ids
        if not has_failed and _has_plant(site, blended_rgb, class_options):
            label = call_label_rule(
                rule, blended_rgb, site.square, boxes_xyxy[indices], confidences[indices], class_options
            )
        else:
            label = Label("replaced", site.square.inner_xyxy, 0.0)
        label_source = class_options.rejected if label.source == "replaced" else label.source
        if label_source == "replaced":
            Image.fromarray(_render_replacement(site)).save(output_directory / f"{site.name}.png")
        # A label keeps the confidence of its detection, which identifies the predicted class.
        detected_classes = [detection_table["class"][i] for i in indices if confidences[i] == label.confidence]
        rows.append(
            (
                site.photo.name,
                site.reference.class_name,
                site.reference.photo,
                label_source,
                label.confidence,
                *label.box_xyxy,
                site.seed,
                site.name,
                detected_classes[0] if detected_classes else "",
                has_failed,
            )
        )
    write_csv(pd.DataFrame(rows, columns=INSTANCE_COLUMNS), output_directory / "instances.csv")


def resolve_label_options(run: Run, replication: int) -> dict[str, LabelOptions]:
    """Return the labeling thresholds for each class of `replication`, scaled to the size of its weeds.

    A class that the hue range cannot segment uses the learned matte.
    """
    settings = run.settings
    scale_factor = compute_weed_scale(
        photos_of(run, replication, "train"), get_excluded_classes(run), PAPER_MIN_SITE_PX
    )
    defaults = settings.labels.model_copy(update={"least_side_px": round(settings.labels.least_side_px * scale_factor)})
    weeds = weeds_of(run, replication)
    samples_by_class = sample_by_class(weeds, get_class_name, COLOR_SAMPLES_PER_CLASS, settings.seed)
    options = dict.fromkeys(samples_by_class, defaults)
    for class_name, instances in samples_by_class.items():
        crops = [instance.crop() for instance in instances]
        if defaults.accepts_every_pixel or (not defaults.min_plant_fraction and is_green(crops, defaults)):
            continue  # the paper's rule applies to a green class whatever its background
        histogram_job = create_color_histogram_job(run, replication)
        run.compute([histogram_job])
        options[class_name] = select_label_options(
            crops, defaults, np.load(histogram_job.location / COLOR_HISTOGRAM_FILE)
        )
    return options


def _check_label_rule(run: Run, rule: LabelRule) -> None:
    """Call `rule` on one site, with one confident detection and with none. Raise `UserError` if it fails."""
    site = load_sites(run, 1)[0]
    image_rgb = blended_photos(run, 1, first_arm(run))[site.photo.name].read()
    boxes_xyxy = site.square.inner_xyxy[None].astype(float)
    options = resolve_label_options(run, 1)[site.reference.class_name]
    with locate_user_errors():
        for detection_count in (1, 0):
            confidences = np.full(detection_count, 0.9)
            call_label_rule(rule, image_rgb, site.square, boxes_xyxy[:detection_count], confidences, options)


def label_all(run: Run, *, rule: LabelRule = label_site) -> pd.DataFrame:
    """Train the real-only detectors, and label every site from their detections with `rule`.

    Return a table with a row per inserted weed.
    """
    custom_steps = identify_custom_steps(rule=(rule, label_site))
    if custom_steps:
        _check_label_rule(run, rule)
    run = run.use_steps("autolabel", custom_steps)

    jobs: dict[Key, Job] = {}
    for replication in run.replications:
        detector = create_detector_job(run, replication, TrainingSet(photos_of(run, replication, "train")))
        jobs[Key("detector", replication)] = detector
        options = resolve_label_options(run, replication)
        sites = load_sites(run, replication)
        for arm in run.settings.synthetic_arms:
            images = blended_photos(run, replication, arm)
            generated_site_ids = {site.name for _, site in load_generated_sites(run, replication, arm)}
            detections = create_detection_job(run, detector, list(images.values()), LABELING_NMS_OPTIONS)
            jobs[Key("detections", replication, arm)] = detections
            jobs[Key("labels", replication, arm)] = run.create_job(
                label_sites,
                images=images,
                sites=sites,
                failed_site_ids={site.name for site in sites} - generated_site_ids,
                detections=detections,
                rule=rule,
                options=options,
            )
    run.compute(jobs.values(), "Training the real-only detectors and labeling")
    run.record_stage("autolabel", jobs)
    table = concat_result_tables(jobs, "labels", "instances.csv", "replication", "arm")
    write_csv(table, run.folder / "instances.csv")
    return table


def create_label_error_jobs(run: Run, replication: int, detector: StoredResult) -> dict[Key, Job]:
    """Return the jobs that label the validation weeds of `replication` with `detector`, and measure the error."""
    images = photos_of(run, replication, "validation")
    detections = create_detection_job(run, detector, images, LABELING_NMS_OPTIONS)
    label_errors = run.create_job(
        measure_labels,
        images=images,
        detections_directory=detections,
        options=resolve_label_options(run, replication),
        padding_px=run.settings.sites.padding_px,
    )
    return {Key("found", replication): detections, Key("labels", replication): label_errors}
