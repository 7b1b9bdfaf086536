"""Notebook 08: the figures, tables and text that go beyond the paper, from a run's saved tables."""

import pandas as pd

from weedrepro.analysis.comparisons import BASELINE, METRICS, decompose_gains
from weedrepro.plots.charts import plot_ablation, plot_gain_by_data_size, plot_variant_comparison
from weedrepro.plots.style import Plot
from weedrepro.report.run_data import build_run_design
from weedrepro.report.text import describe_recommendation, describe_variant
from weedrepro.stages.arms import ARMS, FRESH_PASTE, resolve_arms
from weedrepro.stages.results import Results
from weedrepro.utils.io import concat_tables

LABEL_ERROR_HEADINGS = {
    "colour_iou": "IoU, color box",
    "detector_iou": "IoU, detector's box",
    "final_iou": "IoU, final label",
    "replaced": "replaced",
    "wrong_species": "kept with the wrong class",
}


def gain_steps(results: Results) -> Plot | None:
    """Plot and save the ablation of `results`: the gain from each component. Return None if no two arms form one."""
    definitions = {arm: definition for arm, (definition, _) in resolve_arms(results.scores.arm.unique()).items()}
    arms = sorted(definitions, key=lambda arm: ARMS.index(definitions[arm]))
    steps = decompose_gains(results.scores, {arm: definitions[arm].adds for arm in arms}, build_run_design(results))
    return results.save("gain_steps", plot_ablation(steps, results.labels) if len(steps) else None)


def when_it_pays(results: Results) -> Plot | None:
    """Plot and save the gain in `results` by the amount of real data, for Fresh paste or else for the last arm."""
    arms = [arm for arm in results.scores.arm.unique() if arm != BASELINE]
    if not arms or BASELINE not in set(results.scores.arm):
        return None
    arm = FRESH_PASTE if FRESH_PASTE in arms else arms[-1]
    subset_scores = [results.read("data_shares")] if results.has("data_shares") else []
    scores = pd.concat([results.scores.assign(share=1.0), *subset_scores])
    scores_by_arm = scores.pivot(index=["share", "replication", "class"], columns="arm", values=METRICS[0])
    gains = (scores_by_arm[arm] - scores_by_arm[BASELINE]).rename("gain").reset_index()
    box_counts = results.read("classes").query("split == 'train'")[["replication", "class", "boxes"]]
    plot = plot_gain_by_data_size(gains.merge(box_counts, "left"), results.labels[arm], results.labels.colours[arm])
    return results.save("when_it_pays", plot)


def label_error(results: Results) -> pd.DataFrame | None:
    """Return the accuracy of the automatic labels in `results` in percent, or None if it was not measured."""
    table = results.read_if_present("label_error")
    if table is None or table.empty:
        return None
    means = table.groupby(["trust_above", "replace_below"])[list(LABEL_ERROR_HEADINGS)].mean()
    return means.rename(columns=LABEL_ERROR_HEADINGS).round(1)


def recommendation(results: Results) -> str:
    """Return which arm of `results` to use, and why."""
    return describe_recommendation(results)


def beside_parent(results: Results) -> Plot | None:
    """Plot and save the scores of the variant `results` and of its parent. Return None if there is no parent."""
    parent = results.parent
    if parent is None:
        return None
    scores = concat_tables({"parent": parent.scores, "variant": results.scores}, "run")
    scores = scores[scores.arm.isin(results.scores.arm)]
    parent_name = parent.folder.name
    if results.parent_data_mismatch:
        parent_name += f" ({results.parent_data_mismatch.summary})"
    plot = plot_variant_comparison(scores, results.labels, (parent_name, results.folder.name))
    return results.save("beside_parent", plot)


def against_parent(results: Results) -> str:
    """Return the effect of the changes in the variant `results`, or an empty string if it is not a variant."""
    return describe_variant(results, results.parent, results.parent_data_mismatch)
