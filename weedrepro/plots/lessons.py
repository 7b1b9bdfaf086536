"""The notebooks' tutorial figures, each of which shows one step of the method on one example.

An `example` parameter is the result of `weedrepro.stages.worked_example.worked_example`.
"""

from types import SimpleNamespace

import numpy as np
import pandas as pd
from matplotlib import colormaps

from weedrepro.dataset.image_io import resize_image
from weedrepro.dataset.simulated.field import FIELD_SPECIES, render_field_image
from weedrepro.generator.options import EXAMPLE_GUIDANCE_SCALES, EXAMPLE_NOISE_SEEDS, EXAMPLE_TIMESTEPS
from weedrepro.plots.pictures import NEW, Panel, marks, pictures
from weedrepro.plots.style import NARROW_FIGURE_WIDTH, Plot, create_figure
from weedrepro.synthesis.sites import disc

ATTENTION_MAP_COUNT = 5
ATTENTION_MAP_UPSCALING = 16
DENOISING_PANEL_COUNT = 6


def method_sketch() -> Plot:
    """Plot the method in four panels. The simulator renders all of them, so no model is needed."""
    real_species = [FIELD_SPECIES["Paddlerose"]] * 2
    rare_species = FIELD_SPECIES["Crosslance"]
    # With the same seed, these two images differ only in the last plant.
    real_image, real_boxes_xyxy = render_field_image(real_species, np.random.default_rng(3))
    augmented_image, augmented_boxes_xyxy = render_field_image([*real_species, rare_species], np.random.default_rng(3))
    inserted_box_xyxy = augmented_boxes_xyxy[-1]

    reference_image, reference_boxes_xyxy = render_field_image([rare_species], np.random.default_rng(5))
    x0, y0, x1, y1 = reference_boxes_xyxy[0]
    reference_crop = reference_image[y0:y1, x0:x1]

    x0, y0, x1, y1 = inserted_box_xyxy
    mask = resize_image(disc(64).astype(np.uint8) * 255, (x1 - x0, y1 - y0)) > 127
    noisy_image = real_image.copy()
    noisy_image[y0:y1, x0:x1][mask] = np.random.default_rng(0).integers(0, 256, (mask.sum(), 3))

    inserted_marks = marks([inserted_box_xyxy], colour=NEW)
    return pictures(
        [
            Panel(real_image, "1. A real image\nwith its labels", marks(real_boxes_xyxy)),
            Panel(reference_crop, "2. A real weed of a rare\nspecies: the reference"),
            Panel(noisy_image, "3. An unoccupied region\nis replaced by noise"),
            Panel(augmented_image, "4. Inpainting generates a\nsimilar weed, with a label", inserted_marks),
        ]
    )


def noising(example: SimpleNamespace) -> Plot:
    """Plot the decoded noisy latents of `example` at increasing timesteps, with each timestep's signal fraction."""
    panels = [
        Panel(image, f"t = {timestep}\nsignal {alpha_bar:.2f}")
        for image, timestep, alpha_bar in zip(example.noised, EXAMPLE_TIMESTEPS, example.signal.ravel(), strict=True)
    ]
    return pictures(panels)


def attention_maps(example: SimpleNamespace, weights: np.ndarray) -> Plot:
    """Plot the plant of `example` and the attention maps of the (head, token) pairs that vary most over positions.

    `weights` has the shape (heads, latent positions, image tokens).
    """
    latent_size = round(weights.shape[1] ** 0.5)
    flat_maps = weights.transpose(0, 2, 1)
    spatial_std = flat_maps.std(axis=-1)
    top_indices = np.argsort(-spatial_std, axis=None)[:ATTENTION_MAP_COUNT]
    head_indices, token_indices = np.unravel_index(top_indices, spatial_std.shape)
    panels = [Panel(example.plant, "Input image")]
    for head_index, token_index in zip(head_indices, token_indices, strict=True):
        attention_map = flat_maps[head_index, token_index].reshape(latent_size, latent_size)
        max_weight = attention_map.max()
        heatmap = colormaps["magma"](attention_map / max_weight, bytes=True)[..., :3]
        heatmap = heatmap.repeat(ATTENTION_MAP_UPSCALING, axis=0).repeat(ATTENTION_MAP_UPSCALING, axis=1)
        panels.append(Panel(heatmap, f"Head {head_index + 1}, token {token_index + 1}\nmax {max_weight:.0%}"))
    return pictures(panels)


def guidance_scales(example: SimpleNamespace) -> Plot:
    """Plot the generated images of `example`, with a row per seed and a column per guidance scale."""
    titles = ["Reference", *(f"Scale {scale}" for scale in EXAMPLE_GUIDANCE_SCALES)]
    rows = []
    for seed_index in range(len(EXAMPLE_NOISE_SEEDS)):
        images = [example.plant, *example.by_scale[:, seed_index]]
        rows.append(
            [Panel(image, title if seed_index == 0 else "") for image, title in zip(images, titles, strict=True)]
        )
    return pictures(*rows, row_titles=[f"seed {seed}" for seed in EXAMPLE_NOISE_SEEDS])


def denoising_strip(example: SimpleNamespace) -> Plot:
    """Plot the decoded latents of `example` at evenly spaced sampler steps, above the predicted original samples."""
    step_indices = np.linspace(0, len(example.times) - 1, DENOISING_PANEL_COUNT).round().astype(int)
    latent_row = [
        Panel(example.steps[index], f"Step {index + 1}, t = {example.times[index]}") for index in step_indices
    ]
    prediction_row = [Panel(example.guesses[index]) for index in step_indices]
    return pictures(latent_row, prediction_row, row_titles=["noisy latents", "predicted image"])


def precision_recall_curve(precision: np.ndarray, recall: np.ndarray, title: str) -> Plot:
    """Plot `precision` against `recall` with a point per detection, and shade the area that AP measures."""
    figure = create_figure(3.2, width=NARROW_FIGURE_WIDTH)
    axes = figure.subplots()
    interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
    initial_precision = interpolated_precision[0] if len(precision) else 0
    axes.fill_between(
        [0, *recall], [initial_precision, *interpolated_precision], step="pre", color="#CFE5F5", label="area = AP"
    )
    axes.plot(recall, precision, ".-", color="#0072B2", linewidth=0.8, markersize=3, label="ranked detections")
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.03), title=title)
    axes.legend(loc="lower left")
    return Plot(figure, pd.DataFrame({"recall": recall, "precision": precision}))
