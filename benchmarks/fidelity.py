"""Measure the species fidelity and the novelty of generated weeds at each denoising strength (`sampler.denoise`).

python benchmarks/fidelity.py RUN [--sites 240] [--replication 1]

RUN must have completed notebook 03. It receives `fidelity.csv`, and the figures `fidelity` and `species_sheet`.
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns

from weedrepro.analysis.probe import CropFeatures, compute_probe_accuracy, crop_like_sites, pool_image_embeds
from weedrepro.dataset.annotations import Instance, group_indices_by_class, sample_by_class
from weedrepro.dataset.image_io import resize_image
from weedrepro.generator.encoders import load_encoder
from weedrepro.generator.models import decode_latents, encode_images, get_native_resolution, load_base
from weedrepro.generator.steps import classifier_free_guidance
from weedrepro.plots.pictures import Panel, pictures
from weedrepro.plots.style import Plot, create_figure
from weedrepro.stages.adapters import get_generator_arguments
from weedrepro.stages.dataset import groups_of, weeds_of
from weedrepro.stages.generation import first_arm, load_sites
from weedrepro.stages.models import resolve_encoder_arguments
from weedrepro.stages.painting import InpaintingSteps, Site, create_inpainting_job, read_patch
from weedrepro.stages.results import Results
from weedrepro.stages.run import open_run
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.sites import disc

STRENGTHS = (0.2, 0.4, 0.6, 0.75, 0.9, 1.0)
MAX_PROBE_CROPS_PER_CLASS = 200
SHEET_COLUMN_COUNT = 12

# The values of the column `stage`. The other stages are named after their strength.
REFERENCE_STAGE = "the reference itself"
RESIZED_STAGE = "at the canvas's size"
AUTOENCODER_STAGE = "autoencoder"
OTHER_PLANT_STAGE = "another real plant"

type ImagesByStage = dict[str, list[np.ndarray]]


def render_stages(run: Run, replication: int, sites: list[Site]) -> ImagesByStage:
    """Return an image for each of `sites` at each stage: real, resized, autoencoded, and generated at each strength."""
    arm = first_arm(run)
    pipeline = load_base(get_generator_arguments(run, replication, arm, run.get_results("adapters"))["base"].location)
    real_images = [site.background() if site.repaints else crop_like_sites([site.reference])[0] for site in sites]
    side_px = get_native_resolution(pipeline)
    resized_images = [resize_image(image, (side_px, side_px)) for image in real_images]
    images_by_stage = {
        REFERENCE_STAGE: real_images,
        RESIZED_STAGE: resized_images,
        AUTOENCODER_STAGE: list(decode_latents(pipeline.vae, encode_images(pipeline.vae, resized_images))),
    }

    steps = InpaintingSteps(disc, classifier_free_guidance)
    jobs_by_stage = {}
    for strength in STRENGTHS:
        options = run.settings.sampler.model_copy(update={"denoise": strength})
        jobs_by_stage[f"{strength:g}"] = create_inpainting_job(run, replication, arm, sites, steps, options)
    run.compute(jobs_by_stage.values(), "Generating at each strength")
    for stage, job in jobs_by_stage.items():
        images_by_stage[stage] = [read_patch(job.location, site)[0] for site in sites]
    return images_by_stage


def normalize_rows(features: np.ndarray) -> np.ndarray:
    """Return `features` with each row scaled to unit length."""
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def select_other_plants(references: list[Instance], groups_by_image: dict[str, str]) -> list[int]:
    """Return, for each of `references`, the index of one of the same class in another group, or else its own."""
    indices_by_class = group_indices_by_class(references)
    groups = [groups_by_image[reference.photo] for reference in references]
    other_indices = []
    for index, reference in enumerate(references):
        candidates = np.roll(indices_by_class[reference.class_name], -index)  # rotated to vary the choice
        other_indices.append(next((other for other in candidates if groups[other] != groups[index]), index))
    return other_indices


def measure_fidelity(run: Run, replication: int, sites: list[Site], images_by_stage: ImagesByStage) -> pd.DataFrame:
    """Return a row for each stage, with these columns in percent and the number of `sites` in `n`.

    `named` is the probe's accuracy, and `share_of_real` is that relative to its accuracy on the references.
    `distance` is the mean cosine distance from the reference, relative to that of another real plant.
    """
    probe_model = resolve_encoder_arguments(run, run.settings.quality.probe)
    image_encoder = load_encoder(probe_model["encoder"], probe_model["encoder_files"].location)
    groups_by_image = groups_of(run)

    def embed_images(images: list[np.ndarray], instances: list[Instance]) -> CropFeatures:
        class_names = np.array([instance.class_name for instance in instances])
        groups = np.array([groups_by_image[instance.photo] for instance in instances])
        return CropFeatures(pool_image_embeds(image_encoder.encode(images)), class_names, groups)

    references = [site.reference for site in sites]
    embeddings_by_stage = {stage: embed_images(images, references) for stage, images in images_by_stage.items()}
    train_instances_by_class = sample_by_class(
        weeds_of(run, replication), lambda instance: instance.class_name, MAX_PROBE_CROPS_PER_CLASS, 0
    )
    train_instances = [instance for instances in train_instances_by_class.values() for instance in instances]
    probe_scores = compute_probe_accuracy(
        embed_images(crop_like_sites(train_instances), train_instances), embeddings_by_stage
    )
    accuracy = probe_scores[probe_scores["class"] == "all"].set_index("arm")["value"]
    accuracy[OTHER_PLANT_STAGE] = accuracy[REFERENCE_STAGE]

    # A rotated or mirrored copy is not novel, so the distance is to the nearest of the eight dihedral transforms.
    dihedral_features = []
    for column_step in (1, -1):
        for rotation_count in range(4):
            images = [np.rot90(image[:, ::column_step], rotation_count) for image in images_by_stage[REFERENCE_STAGE]]
            dihedral_features.append(normalize_rows(embed_images(images, references).features))

    def compute_mean_distance(features: np.ndarray) -> float:
        similarities = (np.array(dihedral_features) * normalize_rows(features)).sum(axis=2)  # (transforms, sites)
        return (1 - similarities.max(axis=0)).mean()

    features_by_stage = {stage: embeddings.features for stage, embeddings in embeddings_by_stage.items()}
    other_indices = select_other_plants(references, groups_by_image)
    features_by_stage[OTHER_PLANT_STAGE] = features_by_stage[REFERENCE_STAGE][other_indices]
    distance = pd.Series({stage: compute_mean_distance(features) for stage, features in features_by_stage.items()})

    table = pd.DataFrame({"named": accuracy[distance.index], "distance": 100 * distance / distance[OTHER_PLANT_STAGE]})
    table["share_of_real"] = 100 * table["named"] / accuracy[REFERENCE_STAGE]
    table["n"] = len(sites)
    return table.round(1).rename_axis("stage")


def plot_fidelity(table: pd.DataFrame) -> Plot:
    """Plot the probe's accuracy against the distance from the reference, from the `table` of `measure_fidelity`."""
    figure = create_figure(3.8, "Species fidelity against novelty, by sampler.denoise", width=6)
    axes = figure.subplots()
    generated_rows = table[table.index.str[0].str.isdigit()]
    real_rows = table.loc[[REFERENCE_STAGE, AUTOENCODER_STAGE, OTHER_PLANT_STAGE]]
    sns.lineplot(generated_rows, x="distance", y="named", marker="o", sort=False, color="#0072B2", ax=axes)
    sns.scatterplot(real_rows, x="distance", y="named", marker="s", color="#555555", ax=axes)
    for stage, row in table.drop(RESIZED_STAGE).iterrows():
        axes.annotate(
            stage,
            (row["distance"], row["named"]),
            xytext=(-4, -13 if stage in generated_rows.index else 6),
            textcoords="offset points",
            ha="right" if stage == OTHER_PLANT_STAGE else "left",
            fontsize=8,
        )
    axes.set(
        xlabel="Distance from the reference (% of another real plant's)", ylabel="Probe accuracy (%)", ylim=(0, 105)
    )
    return Plot(figure, table.reset_index())


def plot_species_sheet(images_by_stage: ImagesByStage, sites: list[Site]) -> Plot:
    """Plot a grid with a row for each stage, and columns for the first few `sites` of each class."""
    indices_by_class = group_indices_by_class([site.reference for site in sites])
    columns_per_class = max(1, SHEET_COLUMN_COUNT // len(indices_by_class))
    site_indices = sorted(index for indices in indices_by_class.values() for index in indices[:columns_per_class])
    rows = []
    for stage, images in images_by_stage.items():
        titles = [site.reference.class_name if stage == REFERENCE_STAGE else "" for site in sites]
        rows.append([Panel(images[index], titles[index]) for index in site_indices])
    return pictures(*rows, row_titles=[textwrap.fill(stage, 11) for stage in images_by_stage])


def sample_balanced_sites(sites: list[Site], site_count: int) -> list[Site]:
    """Sample up to `site_count` of `sites`, equally many per class, ordered by class."""
    class_count = len({site.reference.class_name for site in sites})
    sites_by_class = sample_by_class(sites, lambda site: site.reference.class_name, site_count // class_count, 0)
    return [site for class_sites in sites_by_class.values() for site in class_sites]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run_directory", type=Path, metavar="RUN")
    parser.add_argument("--sites", type=int, default=240, help="number of sites to generate at each strength")
    parser.add_argument("--replication", type=int, default=1)
    arguments = parser.parse_args()
    run = open_run(out=arguments.run_directory)

    sites = sample_balanced_sites(load_sites(run, arguments.replication), arguments.sites)
    images_by_stage = render_stages(run, arguments.replication, sites)
    table = measure_fidelity(run, arguments.replication, sites, images_by_stage)
    print(table)
    table.to_csv(run.folder / "fidelity.csv")
    results = Results.of(run.folder)
    results.save("fidelity", plot_fidelity(table))
    results.save("species_sheet", plot_species_sheet(images_by_stage, sites))


if __name__ == "__main__":
    main()
