"""Plot the tables of a run as charts: first the paper's Figures 5 to 7 and the gains, then the diagnostics."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from weedrepro.analysis.comparisons import BASELINE, compute_gains
from weedrepro.plots.style import (
    FIGURE_WIDTH,
    GENERATED_COLOR,
    LEGEND_LOCATION,
    NARROW_FIGURE_WIDTH,
    REAL_COLOR,
    ArmLabels,
    Plot,
    assign_class_styles,
    create_figure,
    set_category_rows,
    set_subtitle,
)

LABEL_SOURCE_COLORS = {"detector": "#0072B2", "colour": "#009E73", "replaced": "#999999", "dropped": "#555555"}
MIN_LABELED_BAR_FRACTION = 0.06  # a narrower bar has no room for its number
QUALITY_AXIS_LABELS = {"fid": "FID (lower is closer to real crops)", "is": "Inception score (higher is more diverse)"}
RUN_COLORS = {"parent": "#777777", "variant": "#D55E00"}
BAR_HEIGHT = 0.36
MAX_SIDE_BY_SIDE_CLASSES = 12  # with more classes, confusion matrices are stacked vertically


def plot_class_counts(classes: pd.DataFrame, sites: pd.DataFrame) -> Plot:
    """Plot Figure 5: the first replication's real training instances in `classes`, and generated ones in `sites`."""
    import seaborn as sns

    train_classes = classes[(classes["replication"] == 1) & (classes["split"] == "train")]
    table = train_classes.set_index("class").rename(columns={"boxes": "real"})
    site_counts = sites["class"][sites["replication"] == 1].value_counts()
    table["synthetic"] = site_counts.reindex(table.index, fill_value=0)
    table["total"] = table["real"] + table["synthetic"]
    table = table.sort_values("real", ascending=False)

    figure = create_figure(3.9, "Figure 5. Training instances per class, first replication")
    axes = figure.subplots()
    palette = {"real": REAL_COLOR, "generated": GENERATED_COLOR, "total": "#BBBBBB"}
    counts = table.rename(columns={"synthetic": "generated"})[list(palette)]
    long_counts = counts.reset_index().melt("class", var_name="kind")
    sns.barplot(long_counts, x="class", y="value", hue="kind", palette=palette, saturation=1, errorbar=None, ax=axes)
    for bars in cast(list[BarContainer], axes.containers):
        axes.bar_label(bars, fontsize=7)
    tick_labels = [f"{class_name}\n{image_count} images" for class_name, image_count in table["photos"].items()]
    axes.set_xticks(np.arange(len(table)), tick_labels, fontsize=8, rotation=0 if len(table) <= 10 else 90)
    axes.set(xlabel="", ylabel="Instances")
    # Leave room for the legend above the bars of the right half.
    right_half_max = table["total"].iloc[len(table) // 2 :].max()
    axes.set_ylim(top=max(axes.get_ylim()[1], 1.35 * right_half_max))
    axes.legend(ncols=3, loc="upper right")
    return Plot(figure, table[["real", "synthetic", "total", "photos"]].reset_index())


def plot_embedding(points: pd.DataFrame, labels: Mapping[str, str]) -> Plot:
    """Plot Figure 6: the t-SNE `points` of real crops, with a panel per arm. `labels` names each arm's encoder."""
    import seaborn as sns

    class_styles = assign_class_styles(points["class"])
    class_names = list(class_styles)
    figure = create_figure(4.4, "Figure 6. Embeddings of real crops per image encoder (t-SNE)")
    axes_row = figure.subplots(1, points["arm"].nunique(), squeeze=False)[0]
    for axes, (arm, arm_points) in zip(axes_row, points.groupby("arm", sort=False), strict=True):
        sns.scatterplot(
            arm_points,
            x="x",
            y="y",
            hue="class",
            hue_order=class_names,
            palette={class_name: style.color for class_name, style in class_styles.items()},
            style="class",
            style_order=class_names,
            markers={class_name: style.marker for class_name, style in class_styles.items()},
            s=22,
            linewidth=0,
            ax=axes,
        )
        handles = axes.get_legend().legend_handles
        axes.get_legend().remove()
        accuracy = arm_points.groupby("class")["neighbour_agrees"].mean().mean()
        title = f"{labels[str(arm)]}, n = {len(arm_points)}\nbalanced 1-NN accuracy: {accuracy:.0%}"
        axes.set(title=title, xlabel="", ylabel="", xticks=[], yticks=[])
    figure.legend(handles, class_names, loc=LEGEND_LOCATION, markerscale=1.5)
    return Plot(figure, points)


def plot_image_quality(quality: pd.DataFrame, labels: ArmLabels) -> Plot:
    """Plot Figure 7: the FID and Inception score in `quality` per class, with a marker per arm in `labels`."""
    import seaborn as sns

    class_rows = quality[quality["metric"].isin(list(QUALITY_AXIS_LABELS)) & (quality["class"] != "all")]
    if class_rows.empty:
        return Plot(create_figure(0.8, "Figure 7. No class has enough crops for FID"))
    table = class_rows.pivot_table("value", ["arm", "class"], "metric", sort=False).reset_index()
    legend_labels = {arm: "Other real crops" if arm == BASELINE else labels[arm] for arm in table["arm"].unique()}
    palette = {label: labels.colours[arm] for arm, label in legend_labels.items()}
    points = table.assign(arm=table["arm"].map(legend_labels)).sort_values("class", kind="stable")

    min_count = class_rows["n"].min()
    max_count = class_rows["n"].max()
    sample_size = f"{min_count} to {max_count}" if max_count > min_count else f"{min_count}"
    title = f"Figure 7. Image quality per class, by {class_rows['features'].iloc[0]} (n = {sample_size})"
    class_count = table["class"].nunique()
    figure = create_figure(1.9 + 0.28 * class_count, title)
    for axes, (metric, axis_label) in zip(figure.subplots(1, 2, sharey=True), QUALITY_AXIS_LABELS.items(), strict=True):
        sns.scatterplot(points, x=metric, y="class", hue="arm", style="arm", palette=palette, s=60, zorder=2, ax=axes)
        ranges = points.groupby("class")[metric].agg(["min", "max"])
        axes.hlines(range(class_count), ranges["min"], ranges["max"], color="#CCCCCC", zorder=1)
        axes.set(xlabel=axis_label, ylabel="", ylim=(class_count - 0.5, -0.5))
        axes.get_legend().remove()
    figure.legend(*axes.get_legend_handles_labels(), loc=LEGEND_LOCATION)
    return Plot(figure, table)


def plot_loss_curves(losses: pd.DataFrame, labels: ArmLabels, title: str, smoothing: int = 1) -> Plot:
    """Plot `losses` with a line per arm and replication, as a moving average over `smoothing` rows.

    The last two columns of `losses` are the step or epoch, and the loss.
    """
    import seaborn as sns

    step_column, loss_column = losses.columns[-2:]
    smoothed_losses = losses.groupby(["arm", "replication"])[loss_column].transform(
        lambda curve: curve.rolling(min(smoothing, len(curve)), center=True).mean()
    )
    figure = create_figure(3.2, title)
    axes = figure.subplots()
    sns.lineplot(
        losses.assign(smoothed_loss=smoothed_losses),
        x=step_column,
        y="smoothed_loss",
        hue="arm",
        palette=labels.colours,
        units="replication",
        estimator=None,
        linewidth=1.2,
        legend=False,
        ax=axes,
    )
    y_label = f"Training loss (mean of {smoothing} steps)" if smoothing > 1 else "Training loss"
    axes.set(xlabel=step_column.capitalize(), ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    handles = [Line2D([], [], color=labels.colours[arm], label=labels[arm]) for arm in losses["arm"].unique()]
    figure.legend(handles=handles, loc=LEGEND_LOCATION)
    return Plot(figure, losses)


def plot_label_sources(instances: pd.DataFrame, labels: ArmLabels) -> Plot:
    """Plot the fraction of `instances` with each label source, per class and overall, with a panel per arm."""
    import seaborn as sns

    rows = pd.concat([instances.assign(**{"class": "all"}), instances.sort_values("class")], ignore_index=True)
    used_sources = set(rows["label_source"])
    palette = {source: color for source, color in LABEL_SOURCE_COLORS.items() if source in used_sources}
    fractions = pd.crosstab([rows["arm"], rows["class"]], rows["label_source"], normalize="index")
    percentages = 100 * fractions[list(palette)]

    title = "Label source of the generated weeds, over all replications"
    figure = create_figure(1.5 + 0.24 * rows["class"].nunique(), title)
    axes_row = figure.subplots(1, rows["arm"].nunique(), sharey=True, squeeze=False)[0]
    for axes, (arm, arm_rows) in zip(axes_row, rows.groupby("arm", sort=False), strict=True):
        sns.histplot(
            arm_rows,
            y="class",
            hue="label_source",
            hue_order=list(reversed(palette)),
            palette=palette,
            multiple="fill",
            shrink=0.8,
            alpha=1,
            linewidth=0,
            legend=False,
            ax=axes,
        )
        for bars in cast(list[BarContainer], axes.containers):
            widths = [bar.get_width() for bar in bars]
            bar_labels = [f"{100 * width:.0f}" if width >= MIN_LABELED_BAR_FRACTION else "" for width in widths]
            axes.bar_label(bars, bar_labels, label_type="center", color="white", fontsize=8)
        axes.set(title=labels[str(arm)], xlabel="Fraction of generated weeds", ylabel="", xlim=(0, 1))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(handles=[Patch(color=color, label=source) for source, color in palette.items()], loc=LEGEND_LOCATION)
    return Plot(figure, percentages.reset_index())


def plot_gains(mean_scores: pd.DataFrame, comparisons: pd.DataFrame, labels: ArmLabels, min_effect_size: float) -> Plot:
    """Plot each arm's paired gains over the baseline, with their interval, the verdict and `min_effect_size`.

    `mean_scores` has a row per replication and a column per arm, and `comparisons` has a row per arm. The figure is
    narrow enough for a phone screen.
    """
    import seaborn as sns

    arms = list(comparisons["arm"])
    wide_gains = compute_gains(mean_scores, BASELINE)[arms]
    table = wide_gains.reset_index().melt("replication", var_name="arm", value_name="gain")
    palette = {arm: labels.colours[arm] for arm in arms}

    figure = create_figure(1.75 + 0.34 * len(arms), "Gain over real images only", width=NARROW_FIGURE_WIDTH)
    axes = figure.subplots()
    y_positions = range(len(arms))
    sns.stripplot(table, x="gain", y="arm", hue="arm", palette=palette, jitter=False, legend=False, ax=axes)
    axes.hlines(
        y_positions,
        comparisons["ci_low_corrected"],
        comparisons["ci_high_corrected"],
        colors=list(palette.values()),
        linewidth=5,
        alpha=0.4,
    )
    axes.plot(comparisons["gain"], y_positions, "|", color="black", markersize=13, markeredgewidth=2, zorder=4)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.axvline(min_effect_size, color="black", linewidth=0.8, linestyle=":")
    tick_labels = [f"{labels[arm]}\n{verdict}" for arm, verdict in zip(arms, comparisons["verdict"], strict=True)]
    set_category_rows(axes, tick_labels, fontsize=8.5)
    axes.set_xlabel("mAP@50:95 (points)")
    if len(mean_scores) > 1:
        interval_note = f"Dots: {len(mean_scores)} replications. Bar: 95% interval."
    else:
        interval_note = "One replication: no interval."
    set_subtitle(axes, f"{interval_note}\nTick: mean. Dotted: minimum effect size.")
    return Plot(figure, table)


def _set_log_x_axis(axes: Axes, tick_multiples: tuple[float, ...]) -> None:
    """Make the x axis of `axes` logarithmic, with plain numbers at `tick_multiples` of each power of ten."""
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=tick_multiples))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def plot_box_sizes(boxes: pd.DataFrame) -> Plot:
    """Plot the distribution of the long side of `boxes` per class. It has the columns `class, x0, y0, x1, y1`."""
    import seaborn as sns

    long_sides = pd.Series(np.maximum(boxes["x1"] - boxes["x0"], boxes["y1"] - boxes["y0"]))
    quantiles = long_sides.groupby(boxes["class"]).quantile(np.array([0, 0.25, 0.5, 0.75, 1])).unstack()
    figure = create_figure(1.4 + 0.3 * len(quantiles), "Box size per class")
    axes = figure.subplots()
    sns.boxplot(
        x=long_sides, y=boxes["class"], order=quantiles.index, whis=(0, 100), color="#56B4E9", width=0.6, ax=axes
    )
    axes.set(xlabel="Long side (px)", ylabel="")
    set_subtitle(axes, "Box: quartiles and median. Whiskers: minimum and maximum.")
    _set_log_x_axis(axes, (1, 2, 3, 5))
    return Plot(figure, quantiles.reset_index())


def plot_site_sizes(summary: pd.DataFrame) -> Plot:
    """Plot the sizes and class frequencies of the planned sites next to those of the real weeds.

    `summary` covers one replication, and has the columns `class, kind, count, p10, median, p90`.
    """
    import seaborn as sns

    class_names = list(summary[summary["kind"] == "real"].sort_values("count", ascending=False)["class"])
    figure = create_figure(1.7 + 0.36 * len(class_names), "Planned sites and real weeds, first replication")
    size_axes, frequency_axes = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for kind, label, color, y_offset in [
        ("real", "real weeds", REAL_COLOR, -BAR_HEIGHT / 2),
        ("planned", "planned sites", GENERATED_COLOR, BAR_HEIGHT / 2),
    ]:
        rows = summary[summary["kind"] == kind].set_index("class").reindex(class_names)
        y_positions = np.arange(len(class_names)) + y_offset
        size_axes.hlines(y_positions, rows["p10"], rows["p90"], color=color, linewidth=2)
        sns.scatterplot(x=rows["median"].to_numpy(), y=y_positions, color=color, s=45, linewidth=0, ax=size_axes)
        counts = rows["count"].fillna(0)
        bars = frequency_axes.barh(y_positions, 100 * counts / counts.sum(), BAR_HEIGHT, color=color, label=label)
        frequency_axes.bar_label(bars, [f"{count:.0f}" for count in counts], padding=2, fontsize=7.5)
    set_category_rows(size_axes, class_names)
    size_axes.set(title="Size: median and 10th to 90th percentile", xlabel="Long side (% of the image's long side)")
    _set_log_x_axis(size_axes, (1, 1.5, 2, 3, 5, 7))
    frequency_axes.set(title="Class frequency and count", xlabel="Fraction of all weeds or sites (%)")
    frequency_axes.margins(x=0.12)
    figure.legend(loc=LEGEND_LOCATION)
    return Plot(figure, summary)


def plot_ablation(steps: pd.DataFrame, labels: ArmLabels) -> Plot:
    """Plot the gain of each of `steps`, which is the difference between two arms that differ in one component.

    `steps` has the columns `step, arm, baseline, gain, ci_low, ci_high, n`.
    """
    import seaborn as sns

    figure = create_figure(1.5 + 0.5 * len(steps), "Ablation: the gain from each component")
    axes = figure.subplots()
    y_positions = range(len(steps))
    colors = [labels.colours[arm] for arm in steps["arm"]]
    axes.hlines(y_positions, steps["ci_low"], steps["ci_high"], colors=colors, linewidth=3)
    sns.scatterplot(
        steps.assign(y_position=y_positions),
        x="gain",
        y="y_position",
        hue="arm",
        palette=labels.colours,
        edgecolor="black",
        s=64,
        zorder=3,
        legend=False,
        ax=axes,
    )
    axes.axvline(0, color="black", linewidth=0.8)
    tick_labels = [f"{row['step']}\n{labels[row['arm']]} − {labels[row['baseline']]}" for _, row in steps.iterrows()]
    set_category_rows(axes, tick_labels)
    axes.set_xlabel("Difference in mAP@50:95 on the test split (points)")
    set_subtitle(axes, f"Mean of {steps['n'].max()} replications, with its 95% interval.")
    return Plot(figure, steps)


def plot_gain_by_data_size(gains: pd.DataFrame, arm_label: str, color: str) -> Plot:
    """Plot one arm's `gains` against the fraction of training images, and against each class's real box count.

    `gains` has the columns `share, replication, class, boxes, gain`.
    """
    import seaborn as sns

    figure = create_figure(3.9, f"Gain by amount of real data: {arm_label} over real images only")
    fraction_axes, class_axes = figure.subplots(1, 2)

    overall_gains = gains[gains["class"] == "all"]
    percentages = 100 * overall_gains["share"]
    sns.scatterplot(x=percentages, y=overall_gains["gain"], color=color, alpha=0.5, ax=fraction_axes)
    sns.lineplot(x=percentages, y=overall_gains["gain"], color=color, errorbar=None, marker="D", ax=fraction_axes)
    fraction_axes.set(
        title="Dots: replications. Line: mean.",
        xlabel="Fraction of the training images (%)",
        ylabel="Gain in AP@50:95 (points)",
        xlim=(0, 110),
    )

    class_gains = gains[(gains["class"] != "all") & (gains["share"] == 1)]
    class_means = class_gains.groupby("class")[["boxes", "gain"]].mean()
    class_styles = assign_class_styles(class_means.index)
    handles = []
    for class_name, row in class_means.iterrows():
        style = class_styles[str(class_name)]
        handles.append(class_axes.scatter(row["boxes"], row["gain"], s=45, color=style.color, marker=style.marker))
    class_axes.set(title="All images, mean over replications", xlabel="Real training boxes of the class")
    class_axes.set_xlim(left=0)
    figure.legend(handles, list(class_means.index), loc=LEGEND_LOCATION)

    for axes in (fraction_axes, class_axes):
        axes.axhline(0, color="black", linewidth=0.8)
    return Plot(figure, gains)


def plot_variant_comparison(scores: pd.DataFrame, labels: ArmLabels, run_names: tuple[str, str]) -> Plot:
    """Plot each arm's mAP in a parent run and in its variant, whose names are `run_names`, in that order.

    `scores` has the columns `run, replication, arm, class, ap50_95`, where `run` is "parent" or "variant".
    """
    import seaborn as sns

    parent_name, variant_name = run_names
    overall_scores = scores[scores["class"] == "all"]
    arms = list(overall_scores["arm"].unique())
    figure = create_figure(1.9 + 0.42 * len(arms), f"{variant_name} compared with {parent_name}")
    axes = figure.subplots()
    sns.stripplot(
        overall_scores,
        x="ap50_95",
        y="arm",
        hue="run",
        palette=RUN_COLORS,
        dodge=True,
        jitter=False,
        alpha=0.6,
        ax=axes,
    )
    sns.pointplot(
        overall_scores,
        x="ap50_95",
        y="arm",
        hue="run",
        palette=dict.fromkeys(RUN_COLORS, "black"),
        marker="|",
        markersize=11,
        linestyle="none",
        dodge=0.4,
        errorbar=None,
        legend=False,
        ax=axes,
    )
    set_category_rows(axes, [labels.get(arm, arm) for arm in arms])
    axes.set_xlabel("mAP@50:95 on the test split")
    set_subtitle(axes, "Dots: replications. Tick: mean.")
    axes.legend().remove()
    figure.legend(*axes.get_legend_handles_labels(), loc=LEGEND_LOCATION)
    return Plot(figure, scores)


def _plot_confusion_matrix(axes: Axes, counts: np.ndarray, classes: Sequence[str], font_size: float) -> None:
    """Plot `counts` on `axes`, with a true class per row. The last row and column, after `classes`, are background.

    The shade is the fraction of the row. In the row of false positives, it is the fraction of the column.
    """
    import seaborn as sns

    fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    fractions[-1] = counts[-1] / counts.sum(axis=0).clip(min=1)
    sns.heatmap(
        fractions,
        cmap="Blues",
        vmin=0,
        vmax=1,
        cbar=False,
        annot=np.where(counts, counts.astype(str), ""),
        annot_kws={"size": font_size},
        fmt="",
        linecolor="#DDDDDD",
        linewidths=0.4,
        ax=axes,
    )
    tick_labels = [*classes, "background"]
    tick_positions = np.arange(len(tick_labels)) + 0.5
    axes.set_xticks(tick_positions, tick_labels, rotation=45, ha="right", rotation_mode="anchor", fontsize=8.5)
    axes.set_yticks(tick_positions, tick_labels, rotation=0, fontsize=8.5)
    axes.set(xlabel="Predicted class", ylim=(len(tick_labels), 0), aspect="equal")


def plot_confusion_matrices(confusion: pd.DataFrame, classes: Sequence[str], labels: ArmLabels) -> Plot:
    """Plot a confusion matrix over `classes` for each arm in `confusion`.

    `confusion` has the columns `arm, class, detected_as, boxes`. A missing `class` is a false positive, and a
    missing `detected_as` is a false negative.
    """
    table = confusion.fillna("").groupby(["arm", "class", "detected_as"], sort=False)["boxes"].sum().reset_index()
    categories = [*classes, ""]
    arms = list(confusion["arm"].unique()) or [""]

    column_count = len(arms) if len(classes) <= MAX_SIDE_BY_SIDE_CLASSES else 1
    row_count = len(arms) // column_count
    matrix_inches = min(FIGURE_WIDTH / column_count - 0.7, 1.2 + 0.45 * len(categories))
    row_inches = matrix_inches + (0.3 if column_count > 1 else 1.1)
    font_size = min(9, 26 * matrix_inches / len(categories))
    figure = create_figure(row_inches * row_count + 0.5, "Confusion matrices on the test split")
    grid = figure.subplots(row_count, column_count, squeeze=False, sharey=True)
    for axes, arm in zip(grid.flat, arms, strict=True):
        matrix = table[table["arm"] == arm].pivot(index="class", columns="detected_as", values="boxes")
        counts = matrix.reindex(index=categories, columns=categories).fillna(0).to_numpy(int)
        _plot_confusion_matrix(axes, counts, classes, font_size)
        axes.set_title(labels.get(arm, ""))
    for axes in grid[:, 0]:
        axes.set_ylabel("True class")
    return Plot(figure, table)
