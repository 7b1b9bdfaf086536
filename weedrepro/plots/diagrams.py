"""The flowcharts of Figures 1 and 4, annotated with a run's model and split sizes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Patch

from weedrepro.plots.style import Plot, create_figure

FROZEN_COLOR = "#CFE5F5"
TRAINED_COLOR = "#F9CDBE"
DATA_COLOR = "#EFEFEF"
BORDER_COLOR = "#777777"
COLUMN_SPACING = 2
NODE_WIDTH = 1.66
NODE_HEIGHT = 0.74


class _Node(NamedTuple):
    """A box in a flowchart's grid of 5 columns and 3 rows."""

    column: int
    row: int
    text: str
    color: str = DATA_COLOR

    @property
    def center_xy(self) -> tuple[int, int]:
        return COLUMN_SPACING * self.column, -self.row


def _plot_flowchart(axes: Axes, nodes: Mapping[str, _Node], paths: Iterable[Sequence[str]]) -> None:
    """Plot `nodes` on `axes`, with an arrow between consecutive node names in each of `paths`."""
    patches = {}
    for name, node in nodes.items():
        x, y = node.center_xy
        box = FancyBboxPatch(
            (x - NODE_WIDTH / 2, y - NODE_HEIGHT / 2),
            NODE_WIDTH,
            NODE_HEIGHT,
            boxstyle="round,pad=0,rounding_size=0.06",
            facecolor=node.color,
            edgecolor=BORDER_COLOR,
        )
        patches[name] = axes.add_patch(box)
        axes.text(x, y, node.text, ha="center", va="center", fontsize=8.5)
    for path in paths:
        for source, target in pairwise(path):
            arrow = FancyArrowPatch(
                nodes[source].center_xy,
                nodes[target].center_xy,
                patchA=patches[source],
                patchB=patches[target],
                arrowstyle="-|>",
                mutation_scale=11,
                shrinkA=0,
                shrinkB=0,
                color="#333333",
            )
            axes.add_patch(arrow)
    axes.set(xlim=(-0.9, 8.9), ylim=(-2.45, 0.45))
    axes.set_axis_off()


def _format_parameter_count(count: int) -> str:
    """Return `count` as text such as "1.2 M parameters" or "45 k parameters"."""
    return f"{count / 1e6:.1f} M parameters" if count >= 1e5 else f"{count / 1e3:.0f} k parameters"


def plot_architecture(parameter_counts: Mapping[str, int], encoder_label: str) -> Plot:
    """Plot Figure 1: the generator with the image encoder `encoder_label`, and each component's `parameter_counts`."""
    sizes = {component: _format_parameter_count(count) for component, count in parameter_counts.items()}
    nodes = {
        "reference": _Node(0, 0, "Reference crop"),
        "image_encoder": _Node(1, 0, f"Image encoder\n({encoder_label})\n{sizes['image_encoder']}", FROZEN_COLOR),
        "resampler": _Node(2, 0, f"Resampler\n(16 tokens)\n{sizes['resampler']}", TRAINED_COLOR),
        "attention": _Node(3, 0, f"Image\ncross-attention\n{sizes['attention']}", TRAINED_COLOR),
        "site": _Node(0, 1, "Insertion site\nin an image"),
        "vae_encoder": _Node(1, 1, f"VAE (encode)\n{sizes['vae']}", FROZEN_COLOR),
        "latents": _Node(2, 1, "Latents, noised\ninside the mask"),
        "unet": _Node(3, 1, f"Denoising UNet\n{sizes['unet']}", FROZEN_COLOR),
        "vae_decoder": _Node(4, 1, "VAE (decode)", FROZEN_COLOR),
        "patch": _Node(4, 2, "Generated patch"),
        "prompt": _Node(2, 2, "One text prompt\nfor all species"),
        "text_encoder": _Node(3, 2, f"Text encoder\n{sizes['text_encoder']}", FROZEN_COLOR),
    }
    paths = [
        ["reference", "image_encoder", "resampler", "attention", "unet"],
        ["site", "vae_encoder", "latents", "unet", "vae_decoder", "patch"],
        ["prompt", "text_encoder", "unet"],
    ]
    figure = create_figure(3.7, "Figure 1. An IP-Adapter on a frozen diffusion model")
    axes = figure.subplots()
    _plot_flowchart(axes, nodes, paths)
    handles = [
        Patch(facecolor=FROZEN_COLOR, edgecolor=BORDER_COLOR, label="frozen"),
        Patch(facecolor=TRAINED_COLOR, edgecolor=BORDER_COLOR, label="trained"),
    ]
    axes.legend(handles=handles, loc="lower left")
    return Plot(figure, pd.DataFrame(parameter_counts.items(), columns=["part", "parameters"]))


def _format_split_size(split_sizes: pd.DataFrame, split: str) -> str:
    """Return the number of images that `split_sizes` lists for `split`, as a range if replications differ."""
    counts = split_sizes["photos"][split_sizes["split"] == split]
    return f"{counts.min()} to {counts.max()} images" if counts.max() > counts.min() else f"{counts.min()} images"


def plot_experiment(splits: pd.DataFrame, arms: Sequence[str]) -> Plot:
    """Plot Figure 4: the experiment's data flow, with the number of `arms` and the image counts in `splits`."""
    split_sizes = splits.groupby(["replication", "split"]).size().rename("photos").reset_index()
    nodes = {
        "dataset": _Node(0, 1, f"{splits['photo'].nunique()} images in\n{splits['group'].nunique()} groups"),
        "train": _Node(1, 1, f"Training\n{_format_split_size(split_sizes, 'train')}"),
        "validation": _Node(0, 0, f"Validation\n{_format_split_size(split_sizes, 'validation')}"),
        "test": _Node(0, 2, f"Test\n{_format_split_size(split_sizes, 'test')}"),
        "adapter": _Node(1, 0, "One adapter\nper encoder", TRAINED_COLOR),
        "generation": _Node(2, 0, "Generate, blend\nand label weeds"),
        "synthetic": _Node(3, 0, "Images with\ngenerated weeds"),
        "real": _Node(2, 1, "Real images, with or\nwithout copy-paste"),
        "detector": _Node(3, 1, "One YOLO11\nper arm", TRAINED_COLOR),
        "scores": _Node(3, 2, "AP per class"),
        "comparison": _Node(4, 2, "Paired gains over\nreal images only"),
    }
    paths = [
        ["dataset", "validation"],
        ["dataset", "train", "adapter", "generation", "synthetic", "detector", "scores", "comparison"],
        ["train", "real", "detector"],
        ["dataset", "test", "scores"],
    ]
    replication_count = split_sizes["replication"].nunique()
    figure = create_figure(3.7, f"Figure 4. The experiment: {len(arms)} arms on each of {replication_count} splits")
    _plot_flowchart(figure.subplots(), nodes, paths)
    return Plot(figure, split_sizes)
