"""Define the arms: the ways of building a detector's training set that the experiment compares.

The rest of the package knows an arm only through its entry in `ARMS`.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from weedrepro.dataset.annotations import (
    BOX_COLUMNS,
    AnnotatedImage,
    Instance,
    Sample,
    group_indices_by_class,
    list_instances,
)
from weedrepro.detector.options import TrainingSet
from weedrepro.errors import UserError, suggest_closest_name
from weedrepro.settings import Settings
from weedrepro.stages.dataset import get_excluded_classes, load_backgrounds, photos_of
from weedrepro.stages.generation import load_or_plan_sites
from weedrepro.stages.insertion import add_generated_weeds, add_inserted_weeds, read_kept_instances
from weedrepro.stages.painting import Site
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.balance import compute_image_probabilities
from weedrepro.synthesis.pasting import InstanceBank, copy_paste, paste_instances, paste_into_site
from weedrepro.utils.io import read_csv, write_csv
from weedrepro.workflow.store import Job

FRESH_PASTE = "fresh_paste"  # this project's addition to the paper, which notebook 08 studies
MATCHED_PASTE = "matched_paste"


@dataclass(frozen=True)
class Arm:
    """The definition of an arm, or of a family of arms that differ in one argument.

    Attributes:
        name: The value in the setting `arms`. An uppercase suffix is a placeholder for the argument.
        label: The name in tables and figures. It may contain `{argument}`.
        build: `build(run, replication, images, argument)` returns the training set for the training `images`.
        colours: A plot color for each arm of this family in a run.
        argument: A regular expression for the valid arguments.
        needs: The stages, other than `dataset`, whose results `build` reads.
        trains_on: Completes the report's sentence "Trains on ...".
        inserts: How the inserted weeds and their boxes were made, for the card of an export. Empty if the arm
            inserts no weeds that can be exported.
        get_paste_sites: For an arm that pastes real plants at fixed sites, returns the sites of a run's replication.
        adds: The ablation steps: pairs of a component, and the arm that it is added to. The first pair whose arm is
            in the run applies.
    """

    name: str
    label: str
    build: Callable[[Run, int, list[AnnotatedImage], str], TrainingSet]
    colours: tuple[str, ...] = ()
    argument: str = ".+"
    needs: tuple[str, ...] = ()
    trains_on: str = ""
    inserts: str = ""
    get_paste_sites: Callable[[Run, int], list[Site]] | None = None
    adds: tuple[tuple[str, str], ...] = ()

    def parse_argument(self, name: str) -> str | None:
        """Return the argument in `name`, "" if this arm takes none, or None if `name` does not match this arm."""
        pattern = re.sub("[A-Z]+$", lambda _: f"({self.argument})", self.name)
        match = re.fullmatch(pattern, name)
        if not match:
            return None
        return match[1] if match.groups() else ""


class ResolvedArm(NamedTuple):
    """The entry of `ARMS` that an arm's name matches, and the argument in that name."""

    arm: Arm
    argument: str


def _list_pasteable_instances(run: Run, images: list[AnnotatedImage]) -> list[Instance]:
    """Return the instances in `images` whose class is not in `leave_out`. Raise `UserError` if there is none."""
    excluded_classes = get_excluded_classes(run)
    instances = list_instances(images, excluded_classes)
    if not instances:
        raise UserError(
            f"The training images have no instance of a class that may be pasted. Check leave_out={excluded_classes}."
        )
    return instances


def build_real_set(run: Run, replication: int, images: list[AnnotatedImage], _argument: str) -> TrainingSet:
    """Return `images` unchanged: the baseline."""
    return TrainingSet(images)


def build_copy_paste_set(run: Run, replication: int, images: list[AnnotatedImage], probability: str) -> TrainingSet:
    """Return `images` with a transform that pastes one real plant with `probability`."""
    instances = _list_pasteable_instances(run, images)
    return TrainingSet(images, partial(copy_paste, plants=instances, probability=float(probability)))


def build_synthetic_set(run: Run, replication: int, images: list[AnnotatedImage], encoder_name: str) -> TrainingSet:
    """Return `images` with the weeds that were generated with the encoder `encoder_name`."""
    (arm,) = (arm for arm, arm_encoder in run.settings.synthetic_arms.items() if arm_encoder == encoder_name)
    return TrainingSet(add_generated_weeds(run, replication, arm, images))


def _resample_image(
    _sample: Sample, rng: np.random.Generator, *, images: list[AnnotatedImage], probabilities: np.ndarray
) -> Sample:
    """Replace the loaded sample with one of `images`, sampled with `probabilities`."""
    image = images[rng.choice(len(images), p=probabilities)]
    return Sample(image.read(), image.boxes_xyxy, image.classes)


def build_oversampled_set(run: Run, replication: int, images: list[AnnotatedImage], _argument: str) -> TrainingSet:
    """Return `images` with a transform that samples those with rare classes more often, in the same number of steps."""
    excluded_classes = get_excluded_classes(run)
    classes_per_image = [[name for name in image.classes if name not in excluded_classes] for image in images]
    return TrainingSet(
        images, partial(_resample_image, images=images, probabilities=compute_image_probabilities(classes_per_image))
    )


def paste_sites(output_directory: Path, *, sites: list[Site]) -> None:
    """Paste the reference crop at each of `sites`. Write each region as a PNG file, and the boxes to `boxes.csv`."""
    rows = []
    for site in sites:
        image_rgb = site.photo.read()
        covered_xyxy = site.reference.box if site.repaints else None
        box_xyxy = paste_into_site(image_rgb, site.square, site.reference.crop(), covered_xyxy)
        Image.fromarray(site.square.cut(image_rgb)).save(output_directory / f"{site.name}.png")
        rows.append((site.photo.name, site.reference.class_name, *box_xyxy))
    write_csv(pd.DataFrame(rows, columns=["photo", "class", *BOX_COLUMNS]), output_directory / "boxes.csv")


def get_matched_arm(settings: Settings) -> str | None:
    """Return the synthetic arm whose sites `matched_paste` uses: the first in `settings`, or None if there is none."""
    return next(iter(settings.synthetic_arms), None)


def select_matched_sites(run: Run, replication: int) -> list[Site]:
    """Return the sites of `replication` that the matched arm kept or, if `run` has no synthetic arm, all of them."""
    sites = load_or_plan_sites(run, replication)
    matched_arm = get_matched_arm(run.settings)
    if not matched_arm:
        return sites
    kept_site_ids = set(read_kept_instances(run, replication, matched_arm).site)
    return [site for site in sites if site.name in kept_site_ids]


def create_paste_job(run: Run, replication: int) -> Job:
    """Return the `paste_sites` job of the arm `matched_paste` for `replication`."""
    return run.create_job(paste_sites, sites=select_matched_sites(run, replication))


def build_matched_paste_set(run: Run, replication: int, images: list[AnnotatedImage], _argument: str) -> TrainingSet:
    """Return `images` with the matched arm's sites, classes and references, but real crops in place of generated ones.

    As in that arm, a repainted close-up becomes an extra image. Its plant is pasted over itself.
    """
    sites = select_matched_sites(run, replication)
    paste_job = create_paste_job(run, replication)
    run.compute([paste_job])
    labels = read_csv(paste_job.location / "boxes.csv")
    return TrainingSet(add_inserted_weeds(images, [(site, paste_job) for site in sites], labels))


def build_fresh_paste_set(run: Run, replication: int, images: list[AnnotatedImage], _argument: str) -> TrainingSet:
    """Return `images` with online copy-paste: other real plants are pasted each time that an image is loaded."""
    instances = _list_pasteable_instances(run, images)
    instances_by_class = {
        class_name: [instances[index] for index in indices]
        for class_name, indices in sorted(group_indices_by_class(instances).items())
    }
    bank = InstanceBank(instances_by_class, images, load_backgrounds(run))
    options = run.settings.fresh_paste.composing
    transform = partial(paste_instances, bank=bank, options=options)
    if not run.settings.fresh_paste.plain_ending:
        return TrainingSet(images, transform)
    # The final epochs still paste a few plants, because the detector would otherwise forget the rare classes.
    max_plant_count = min(options.most_plants, len(instances_by_class))
    final_options = options.model_copy(update={"most_plants": max_plant_count, "background_share": 0})
    return TrainingSet(images, transform, partial(paste_instances, bank=bank, options=final_options))


PASTED_WEEDS_DESCRIPTION = (
    "They are real plants pasted from other images, and their boxes are derived from the original annotations."
)
ARMS = [
    Arm("real", "Real only", build_real_set, colours=("#555555",), trains_on="the unmodified real images"),
    Arm(
        "copy_paste_PROBABILITY",
        "Copy-paste ({argument})",
        build_copy_paste_set,
        colours=("#E69F00", "#D55E00"),
        argument=r"0?\.\d+|1\.0|1",
        trains_on="images into which, with this probability, one real plant is pasted at a random position",
    ),
    Arm(
        "oversample",
        "Oversampled",
        build_oversampled_set,
        colours=("#999933",),
        trains_on="the real images, with those that contain rare classes sampled more often",
        adds=(("rebalancing", "real"),),
    ),
    Arm(
        MATCHED_PASTE,
        "Matched paste",
        build_matched_paste_set,
        colours=("#CC79A7",),
        trains_on="images with real plants pasted at the sites that were planned for generated weeds",
        inserts=PASTED_WEEDS_DESCRIPTION,
        get_paste_sites=select_matched_sites,
        adds=(("placement", "oversample"), ("rebalancing and placement", "real")),
    ),
    Arm(
        "synthetic_ENCODER",
        "Generated ({argument})",
        build_synthetic_set,
        colours=("#0072B2", "#56B4E9"),
        needs=("adapters", "generation", "insertion", "autolabel"),
        trains_on="images with weeds generated by a diffusion model that is conditioned on this image encoder",
        inserts=(
            "A diffusion model with an IP-Adapter generated them, and their boxes were labeled automatically. The "
            "setting `labels.rejected` decides whether a rejected weed was dropped or replaced by its real reference."
        ),
        adds=(("generation", MATCHED_PASTE),),
    ),
    Arm(
        FRESH_PASTE,
        "Fresh paste",
        build_fresh_paste_set,
        colours=("#009E73",),
        trains_on="images into which different real plants are pasted at every training step",
        inserts=(
            f"{PASTED_WEEDS_DESCRIPTION} That arm pastes different plants each time that it loads an image, so an "
            "exported copy is one random sample."
        ),
        adds=(("our recipe", MATCHED_PASTE),),
    ),
]


def resolve_arms(names: Iterable[str]) -> dict[str, ResolvedArm]:
    """Resolve each of `names` that matches an entry of `ARMS`. An arm defined in a notebook cell is omitted."""
    resolved_arms = {}
    for name in names:
        for arm in ARMS:
            argument = arm.parse_argument(name)
            if argument is not None:
                resolved_arms[name] = ResolvedArm(arm, argument)
    return resolved_arms


def find_arm(name: str) -> ResolvedArm:
    """Return the entry of `ARMS` and the argument for the arm `name`. Raise `UserError` if there is none."""
    resolved_arms = resolve_arms([name])
    if not resolved_arms:
        raise UserError(f"There is no arm '{name}'. {suggest_closest_name(name, [arm.name for arm in ARMS])}")
    return resolved_arms[name]


def build_training_set(
    run: Run, name: str, replication: int = 1, images: list[AnnotatedImage] | None = None
) -> TrainingSet:
    """Return the training set of the arm `name`. `images` defaults to the training split of `replication`."""
    arm, argument = find_arm(name)
    return arm.build(run, replication, images or photos_of(run, replication, "train"), argument)


def disable_extra_backgrounds(run: Run) -> Run:
    """Return a copy of `run` with `fresh_paste.backgrounds` unset, for showing or exporting an arm's images.

    Each image then keeps its original background and boxes.
    """
    paste_options = run.settings.fresh_paste.model_copy(update={"backgrounds": ""})
    return run.with_settings(run.settings.model_copy(update={"fresh_paste": paste_options}))


def get_arm_label(name: str, settings: Settings) -> str:
    """Return the label of the arm `name` in tables and figures, or `name` itself if it is not in `ARMS`."""
    resolved_arms = resolve_arms([name])
    if not resolved_arms:
        return name
    arm, argument = resolved_arms[name]
    encoder = settings.encoders.get(argument)
    return arm.label.format(argument=encoder.label if encoder else argument)


def locate_arm_builders(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the module and name of the `build` function of each arm in `names`, for fingerprinting its code."""
    return {name: (arm.build.__module__, arm.build.__name__) for name, (arm, _) in resolve_arms(names).items()}
