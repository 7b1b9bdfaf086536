"""The figures that need the store: mostly grids of images, selected by fixed rules from the first replication.

No function here starts a job. Notebooks pass the returned plots to `Results.save`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Concatenate, cast

import numpy as np
import pandas as pd

from weedrepro.analysis.comparisons import BASELINE
from weedrepro.dataset.annotations import BOX_COLUMNS, Sample
from weedrepro.generator.options import SITE_MARGIN
from weedrepro.plots.charts import plot_loss_curves
from weedrepro.plots.diagrams import plot_architecture
from weedrepro.plots.pictures import (
    DETECTION_LEGEND,
    NEW,
    Mark,
    Panel,
    count_errors_per_image,
    create_detection_panel,
    marks,
    pictures,
)
from weedrepro.plots.pictures import photo_panel as photo_panel  # notebook 01 calls it from this module
from weedrepro.plots.style import Plot
from weedrepro.stages.adapters import examples, read_adapter_losses, read_training_log
from weedrepro.stages.arms import FRESH_PASTE, build_training_set, disable_extra_backgrounds, get_arm_label
from weedrepro.stages.dataset import photos_of, weeds_of
from weedrepro.stages.detection import tables_of
from weedrepro.stages.generation import (
    EXAMPLE_SEED_COUNT,
    create_example_sites,
    first_arm,
    load_sites,
    patch_folders,
    select_showcase_sites,
)
from weedrepro.stages.insertion import blended_photos, create_overlay
from weedrepro.stages.painting import Site, read_patch, sample_trial_sites
from weedrepro.stages.results import Results
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.options import REJECTED_LABEL_SOURCES
from weedrepro.synthesis.pasting import copy_paste
from weedrepro.utils.seeds import derive_rng
from weedrepro.workflow.record import Key

MIN_DISPLAY_CONFIDENCE = 0.25
TRIAL_COLUMN_COUNT = 12
MAX_SAMPLE_CLASSES = 10


def _set_run_directory[**P, T: Plot | None](
    plot_run: Callable[Concatenate[Run, P], T],
) -> Callable[Concatenate[Run, P], T]:
    """Make `plot_run` set `Plot.run_directory`, so that its figure cannot be saved into another run."""

    @wraps(plot_run)
    def plot_with_run_directory(run: Run, *args: P.args, **kwargs: P.kwargs) -> T:
        plot: Plot | None = plot_run(run, *args, **kwargs)
        return cast(T, plot and replace(plot, run_directory=run.folder))

    return plot_with_run_directory


def _create_site_marks(sites: list[Site]) -> list[Mark]:
    """Return a box for each of `sites`, labeled with the class to insert."""
    return [Mark(site.square.inner_xyxy, site.reference.class_name, NEW) for site in sites]


def _create_reference_row(sites: list[Site]) -> list[Panel]:
    """Return a panel with the reference image of each of `sites`."""
    references = [site.reference for site in sites]
    return [
        Panel(reference.square(128, SITE_MARGIN), reference.class_name, source=reference.photo)
        for reference in references
    ]


def busiest_photos(run: Run, count: int = 1) -> list[list[Site]]:
    """Return the sites of the `count` images of `run` with the most classes to insert. Ties go to the larger area."""
    return select_showcase_sites(load_sites(run, 1), count)


@_set_run_directory
def architecture(run: Run) -> Plot:
    """Plot the generator of `run`, with its parameter counts (Figure 1)."""
    arm = first_arm(run)
    encoder = run.settings.encoders[run.settings.synthetic_arms[arm]]
    return plot_architecture(read_training_log(run, 1, arm)["parameters"], encoder.label)


@_set_run_directory
def adapter_loss(run: Run) -> Plot:
    """Plot the training loss of each adapter of `run`."""
    title = "Adapter training loss, one line per replication"
    return plot_loss_curves(read_adapter_losses(run), Results.of(run.folder).labels, title, smoothing=30)


@_set_run_directory
def detector_loss(run: Run) -> Plot:
    """Plot the classification loss of each detector of `run`."""
    losses = tables_of(run, "detector", "losses.csv")[["replication", "arm", "epoch", "cls_loss"]]
    return plot_loss_curves(losses, Results.of(run.folder).labels, "Classification loss, one line per replication")


@_set_run_directory
def adapter_samples(run: Run) -> Plot:
    """Plot reference images of `run`, and each adapter's samples for them before and after training."""
    instances = examples(weeds_of(run, 1), run.settings.quality.examples)
    stored_results = run.get_results("adapters") | (
        run.get_results("generation") if run.has_stage("generation") else {}
    )
    sample_rows = []
    row_titles = ["reference"]
    for arm, encoder in run.settings.synthetic_arms.items():
        references, *samples = np.load(stored_results[Key("samples", 1, arm)].location / "samples.npy")
        sample_rows += [[Panel(image) for image in row] for row in samples]
        row_titles += [f"{run.settings.encoders[encoder].label}\n{phase}" for phase in ("before", "after")]
    reference_row = [
        Panel(image, instance.class_name, source=instance.photo)
        for image, instance in zip(references, instances, strict=True)
    ]
    title = "The same seed, before and after adapter training"
    return pictures(reference_row, *sample_rows, title=title, row_titles=row_titles)


@_set_run_directory
def seeds(run: Run) -> Plot:
    """Plot the patches that `run` generated from the same references with different seeds."""
    arm = first_arm(run)
    sites = create_example_sites(run, load_sites(run, 1))
    patch_directory = run.get_results("generation")[Key("examples", 1, arm)].location
    column_count = len(sites) // EXAMPLE_SEED_COUNT
    panels = [Panel(read_patch(patch_directory, site)[0], source=f"seed {site.seed}") for site in sites]
    return pictures(
        _create_reference_row(sites[:column_count]),
        *(panels[start : start + column_count] for start in range(0, len(sites), column_count)),
        title=f"Four seeds for each reference, before blending: {get_arm_label(arm, run.settings)}",
        row_titles=["reference", *(f"seed {row + 1}" for row in range(EXAMPLE_SEED_COUNT))],
    )


@_set_run_directory
def sampler_trial(run: Run) -> Plot | None:
    """Plot the same sites of `run` from the exact and the fast sampler, or return None if `fast.use` is off."""
    if not run.settings.fast.use:
        return None
    arm = first_arm(run)
    sites = sample_trial_sites(run, 1, load_sites(run, 1))[: 2 * TRIAL_COLUMN_COUNT]
    rows = []
    row_titles = []
    for start in range(0, len(sites), TRIAL_COLUMN_COUNT):
        row_sites = sites[start : start + TRIAL_COLUMN_COUNT]
        for sampler in ("exact", "fast"):
            patch_directory = run.get_results("generation")[Key(sampler, 1, arm)].location
            rows.append([Panel(read_patch(patch_directory, site)[0], source=site.name) for site in row_sites])
            row_titles.append(sampler)
    title = f"The same sites from both samplers: {get_arm_label(arm, run.settings)}"
    return pictures(*rows, title=title, row_titles=row_titles)


@_set_run_directory
def samples_per_encoder(run: Run) -> Plot:
    """Plot the first site of each class in `run`, as generated with each image encoder (Figure 8)."""
    first_site_by_class = {site.reference.class_name: site for site in reversed(load_sites(run, 1))}
    sites = [first_site_by_class[name] for name in sorted(first_site_by_class)][:MAX_SAMPLE_CLASSES]
    rows = [_create_reference_row(sites)]
    row_titles = ["reference"]
    for arm, encoder in run.settings.synthetic_arms.items():
        patch_directories = patch_folders(run, 1, arm)
        row = []
        for site in sites:
            patch, _ = read_patch(patch_directories[site.name], site)
            row.append(Panel(patch, source=f"{site.photo.name}, seed {site.seed}"))
        rows.append(row)
        row_titles.append(run.settings.encoders[encoder].label)
    title = "Figure 8. The first site of each class, generated with each encoder"
    return pictures(*rows, title=title, row_titles=row_titles)


@_set_run_directory
def pipeline(run: Run) -> Plot:
    """Plot each step of inserting weeds into one image of `run` (Figure 2)."""
    arm = first_arm(run)
    sites = busiest_photos(run)[0]
    site = sites[0]
    image = site.photo
    patch, mask = read_patch(patch_folders(run, 1, arm)[site.name], site)
    blended_rgb = blended_photos(run, 1, arm)[image.name].read()
    box_marks = marks(image.boxes) + _create_site_marks(sites)
    return pictures(
        [
            Panel(image.read(), "1. Sites (yellow), clear of real plants", box_marks, image.name),
            Panel(site.reference.crop(), f"2. A reference: {site.reference.class_name}", source=site.reference.photo),
            Panel(site.background() * ~mask[..., None], "3. The site's region, masked"),
        ],
        [
            Panel(patch, "4. Inpainted", source=f"seed {site.seed}"),
            Panel(site.square.cut(blended_rgb), "5. Blended"),
            Panel(blended_rgb, "6. Every site filled", source=image.name),
        ],
        title="Figure 2. The pipeline on one image",
    )


@_set_run_directory
def strategies(run: Run) -> Plot:
    """Plot how `run` can vary the species, number and position of inserted weeds (Figure 3)."""
    arm = first_arm(run)
    sites = load_sites(run, 1)
    blended_examples = run.get_results("insertion")[Key("examples", 1, arm)]
    top_row = []
    for site in create_example_sites(run, sites)[:3]:
        image_rgb = replace(site.photo, overlays=(create_overlay(site, blended_examples),)).read()
        top_row.append(Panel(image_rgb, "One site, another species", _create_site_marks([site]), site.photo.name))

    same_class_site = max(sites, key=lambda site: site.photo.classes.count(site.reference.class_name))
    cases = [("Several weeds in one image", image_sites) for image_sites in busiest_photos(run, 3)[1:]]
    cases.append(("Among its own species", [same_class_site]))
    blended_images = blended_photos(run, 1, arm)
    bottom_row = []
    for title, image_sites in cases:
        image_id = image_sites[0].photo.name
        bottom_row.append(Panel(blended_images[image_id].read(), title, _create_site_marks(image_sites), image_id))
    return pictures(top_row, bottom_row, title="Figure 3. Insertion strategies")


@_set_run_directory
def inserted(run: Run) -> Plot:
    """Plot four images of `run` before and after insertion."""
    blended_images = blended_photos(run, 1, first_arm(run))
    before_row = []
    after_row = []
    for sites in busiest_photos(run, 4):
        image = sites[0].photo
        before_row.append(Panel(image.read(), source=image.name))
        after_row.append(Panel(blended_images[image.name].read(), marks=_create_site_marks(sites)))
    return pictures(before_row, after_row, title="Generated weeds, in yellow boxes", row_titles=["before", "after"])


@_set_run_directory
def before_after(run: Run) -> Plot:
    """Plot one image of `run` before and after insertion, for the top of the report."""
    (sites,) = busiest_photos(run)
    image = sites[0].photo
    blended_image = blended_photos(run, 1, first_arm(run))[image.name]
    site_marks = marks([site.square.inner_xyxy for site in sites], colour=NEW)
    panels = [Panel(image.read(), "Before", source=image.name), Panel(blended_image.read(), "After", site_marks)]
    return pictures(panels, width=4.8)


@_set_run_directory
def label_examples(run: Run, instances: pd.DataFrame | None = None, per_source: int = 8) -> Plot:
    """Plot up to `per_source` generated weeds of `run` per label source. A rejected weed is shown as generated.

    `instances` only selects the sites. It may be another run's table, so the labels are read from `run`.
    """
    arm = first_arm(run)
    labels = Results.of(run.folder).read("instances")
    if instances is not None:
        key_columns = ["replication", "arm", "site"]
        labels = labels.merge(instances[key_columns].drop_duplicates(), on=key_columns)
    labels = labels[(labels.replication == 1) & (labels.arm == arm)].sort_values("site")
    labels = labels.groupby("label_source").head(per_source).sort_values("confidence", ascending=False)
    blended_images = blended_photos(run, 1, arm)
    sites_by_name = {site.name: site for site in load_sites(run, 1)}
    panels_by_source: dict[str, list[Panel]] = {}
    for label in labels.to_dict("records"):
        region = sites_by_name[label["site"]].square
        patch = region.cut(blended_images[label["photo"]].read())
        box_xyxy = np.array([label[column] for column in BOX_COLUMNS]) - np.tile(region.padded_xyxy[:2], 2)
        box_marks = [] if label["label_source"] in REJECTED_LABEL_SOURCES else [Mark(box_xyxy, color=NEW)]
        panel = Panel(patch, f"{label['class']}\n{label['confidence']:.2f}", box_marks, label["photo"])
        panels_by_source.setdefault(label["label_source"], []).append(panel)
    title = "A random sample from each label source, with the detector's confidence"
    return pictures(*panels_by_source.values(), title=title, row_titles=list(panels_by_source))


@_set_run_directory
def pasted_and_generated(run: Run) -> Plot | None:
    """Plot three images of `run` with pasted and with generated weeds (Figure 9), or return None if it has none."""
    if not run.settings.synthetic_arms:
        return None
    arm = first_arm(run)
    weeds = weeds_of(run, 1)
    augmented_images = {image.name: image for image in build_training_set(run, arm).photos}
    pasted_row = []
    generated_row = []
    for sites in busiest_photos(run, 7)[-3:]:
        image = sites[0].photo
        rng = derive_rng(image.name)
        sample = Sample(image.read(), image.boxes_xyxy, image.classes)
        for _ in range(2):
            sample = copy_paste(sample, rng, plants=weeds, probability=1)
        pasted_rgb, boxes_xyxy, classes = sample
        pasted_row.append(Panel(pasted_rgb, marks=marks(boxes_xyxy[-2:], classes[-2:], NEW), source=image.name))

        augmented = augmented_images[image.name]
        real_count = len(set(augmented.boxes) & set(image.boxes))
        generated_marks = marks(augmented.boxes[real_count:], augmented.classes[real_count:], NEW)
        generated_row.append(Panel(augmented.read(), marks=generated_marks, source=image.name))
    row_titles = ["copy-paste, twice", get_arm_label(arm, run.settings)]
    return pictures(pasted_row, generated_row, title="Figure 9. Pasted and generated weeds", row_titles=row_titles)


@_set_run_directory
def composed(run: Run) -> Plot | None:
    """Plot three loads of one image by the arm Fresh paste, or return None if `run` lacks that arm."""
    if FRESH_PASTE not in run.settings.arms:
        return None
    training_set = build_training_set(disable_extra_backgrounds(run), FRESH_PASTE)
    image = min(training_set.photos, key=lambda image: abs(len(image.boxes) - 3))
    real_count = len(image.boxes)
    panels = [Panel(image.read(), "Original", marks(image.boxes), image.name)]
    for load_index in range(3):
        image_rgb, boxes_xyxy, _ = training_set.load(image, load_index)
        box_marks = marks(boxes_xyxy[:real_count]) + marks(boxes_xyxy[real_count:], colour=NEW)
        panels.append(Panel(image_rgb, f"Load {load_index + 1}", box_marks, image.name))
    return pictures(panels, title=f"One image, as the arm {get_arm_label(FRESH_PASTE, run.settings)} loads it")


@_set_run_directory
def detections(run: Run) -> Plot | None:
    """Plot the detections of the baseline, the first generated arm and the recommended arm of `run` (Figure 10).

    The images are the two on which the last of these arms avoids the most errors, and the one on which it adds the
    most. Return None if there is no baseline or no other arm to show.
    """
    results = Results.of(run.folder)
    arms = list(dict.fromkeys([BASELINE, *list(run.settings.synthetic_arms)[:1], results.recommended]))
    if BASELINE not in run.settings.arms or len(arms) < 2:
        return None
    boxes = tables_of(run, "test", "detections.csv")
    boxes = boxes[(boxes.replication == 1) & (boxes.confidence >= MIN_DISPLAY_CONFIDENCE)]
    # Evaluation lists a box under several classes. Keep the most confident one, as prediction does.
    boxes = boxes.drop_duplicates(["arm", "photo", *BOX_COLUMNS])

    test_images = photos_of(run, 1, "test")
    baseline_errors = count_errors_per_image(test_images, boxes[boxes.arm == BASELINE])
    arm_errors = count_errors_per_image(test_images, boxes[boxes.arm == arms[-1]])
    ranked_images = sorted(test_images, key=lambda image: arm_errors[image.name] - baseline_errors[image.name])
    selected_images = list(dict.fromkeys([*ranked_images[:2], ranked_images[-1]]))

    rows = [[create_detection_panel(image, boxes[boxes.arm == arm]) for image in selected_images] for arm in arms]
    row_titles = [results.labels[arm] + (", recommended" if arm == results.recommended else "") for arm in arms]
    label = results.labels[arms[-1]]
    if baseline_errors == arm_errors:
        title = f"Figure 10. {label} changed the error count of no image"
    else:
        title = f"Figure 10. Where {label} changed the error count most"
    return pictures(*rows, title=title, row_titles=row_titles, legend=DETECTION_LEGEND)
