"""Compare arms on scores that are paired by replication: gains, verdicts, and the recommended arm.

`scores` tables have the columns `replication, arm, class, ap50, ap50_95`. `min_effect_size` is the setting
`gain_that_matters`, in mAP points.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from weedrepro.analysis.inference import ALPHA, Design, compute_overlap_covariance, margins_and_p
from weedrepro.dataset.audit import is_too_rare

METRICS = ("ap50_95", "ap50")
PRIMARY_METRIC = METRICS[0]
BASELINE = "real"
UNDECIDED = "undecided"
NOT_TESTABLE = "not testable"
CONSTANT_GAIN_TOLERANCE = 1e-9  # gains with a smaller range have no variance, and cannot be tested
# An arm is cheaper than another below this ratio of their times. Machine load alone can cause a smaller difference.
MAX_CHEAPER_TIME_RATIO = 0.75

COMPARISON_COLUMNS = [
    *("metric", "arm", "baseline", "n", "gain", "ci_low", "ci_high", "p", "p_holm", "verdict"),
    *("ci_low_corrected", "ci_high_corrected", "p_corrected", "smallest_gain", "bootstrap_low", "bootstrap_high"),
]
# The names that the columns of `estimate_gains` have among COMPARISON_COLUMNS.
CORRECTED_COLUMN_NAMES = {
    "low": "ci_low_corrected",
    "high": "ci_high_corrected",
    "p": "p_corrected",
    "margin": "smallest_gain",
}


def build_design(splits: pd.DataFrame, look: int = 1) -> Design:
    """Return the design of the run whose `splits.csv` is `splits`, at the interim analysis number `look`."""
    image_counts = splits[splits.split == "test"].groupby(["replication", "group"]).size()
    return Design(compute_overlap_covariance(image_counts.rename("image_count").reset_index()), look)


def totals(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the mean of `metric` over classes from `scores`, with a row per replication and a column per arm."""
    mean_scores = scores[scores["class"] == "all"].pivot(index="replication", columns="arm", values=metric)
    return mean_scores[scores.arm.unique()]


def compute_gains(scores_by_arm: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Return the other columns of `scores_by_arm` minus its column `baseline`."""
    return scores_by_arm.drop(columns=baseline).sub(scores_by_arm[baseline], axis=0)


def estimate_gains(gains: pd.DataFrame, design: Design) -> pd.DataFrame:
    """Return `n, gain, margin, p, low, high` for each arm, by the corrected test under `design`.

    `gains` is indexed by replication number, from 1, and has a column for each arm in the family of comparisons. An
    arm with fewer than two gains, or without variance, has NaN for its interval and p-value.
    """
    table = pd.DataFrame({"n": gains.count(), "gain": gains.mean(), "margin": np.nan, "p": np.nan})
    # A user-defined arm may lack the later replications, so arms with the same replications are tested together.
    arms_by_replications = defaultdict(list)
    for arm in gains:
        arms_by_replications[tuple(gains[arm].dropna().index)].append(arm)
    for replications, arms in arms_by_replications.items():
        complete_gains = gains[arms].dropna().to_numpy()
        if len(replications) > 1 and np.ptp(complete_gains, axis=0).max() > CONSTANT_GAIN_TOLERANCE:
            subset_design = design.select_replications(np.array(replications) - 1)
            margins, p_values = margins_and_p(complete_gains, subset_design, family_size=len(gains.columns))
            table.loc[arms, "margin"] = margins
            table.loc[arms, "p"] = p_values
    return table.assign(low=table.gain - table.margin, high=table.gain + table.margin).rename_axis("arm")


def verdict(ci_low: float, ci_high: float, min_effect_size: float) -> str:
    """Return the verdict on a gain whose confidence interval is [`ci_low`, `ci_high`].

    An interval that excludes zero is significant. One that includes zero but lies below `min_effect_size`, the setting
    `gain_that_matters`, rules out a gain of that size. The verdict depends on nothing else, so it always agrees with
    the reported interval.
    """
    if np.isnan(ci_low):  # one replication, or no variance
        return NOT_TESTABLE
    if ci_low > 0:
        return "better"
    if ci_high < 0:
        return "worse"
    if ci_high < min_effect_size:
        return f"no gain as large as {min_effect_size:g}"
    return UNDECIDED


def adjust_p_values_holm(p_values: np.ndarray) -> np.ndarray:
    """Return Holm-adjusted `p_values`. NaN entries stay NaN and count towards the number of tests."""
    order = np.argsort(p_values)
    remaining_test_counts = np.arange(len(p_values), 0, -1)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * remaining_test_counts).clip(max=1)
    return adjusted


def run_paired_t_test(gains: pd.Series) -> dict[str, float]:
    """Return `ci_low, ci_high, p` of the uncorrected t-test on the paired differences `gains`, ignoring NaN.

    The result is empty if `gains` have no variance. Other papers report this test, but no verdict depends on it.
    """
    if gains.count() < 2 or gains.max() - gains.min() < CONSTANT_GAIN_TOLERANCE:
        return {}
    from scipy.stats import ttest_1samp

    result = ttest_1samp(gains.dropna().to_numpy(float), popmean=0)
    interval = result.confidence_interval(1 - ALPHA)
    return {"ci_low": interval.low, "ci_high": interval.high, "p": result.pvalue}


def _compute_bootstrap_interval(
    bootstrap: pd.DataFrame | None, metric: str, arm: str, baseline: str
) -> dict[str, float]:
    """Return the percentile interval of `arm` minus `baseline` on `metric`, or nothing if `bootstrap` lacks either."""
    if bootstrap is None or not {arm, baseline} <= set(bootstrap.arm):
        return {}
    scores_by_arm = bootstrap.pivot(index="resample", columns="arm", values=metric)
    low, high = (scores_by_arm[arm] - scores_by_arm[baseline]).quantile([ALPHA / 2, 1 - ALPHA / 2])
    return {"bootstrap_low": low, "bootstrap_high": high}


def compare_arms(
    scores: pd.DataFrame, design: Design, min_effect_size: float, bootstrap: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return COMPARISON_COLUMNS for every pair of arms in `scores`, on each of METRICS.

    Only the planned comparisons, each arm against BASELINE on PRIMARY_METRIC, get a verdict. The others are
    `exploratory`. `bootstrap` is the result of `bootstrap_scores`.
    """
    arms = sorted(scores.arm.unique(), key=lambda arm: arm != BASELINE)
    rows = []
    for metric in METRICS:
        scores_by_arm = totals(scores, metric)
        estimates = {baseline: estimate_gains(compute_gains(scores_by_arm, baseline), design) for baseline in arms[:-1]}
        for baseline, arm in combinations(arms, 2):
            row = {"metric": metric, "arm": arm, "baseline": baseline}
            row |= estimates[baseline].rename(columns=CORRECTED_COLUMN_NAMES).to_dict("index")[arm]
            row |= run_paired_t_test(scores_by_arm[arm] - scores_by_arm[baseline])
            row |= _compute_bootstrap_interval(bootstrap, metric, arm, baseline)
            rows.append(row)
    table = pd.DataFrame(rows, columns=COMPARISON_COLUMNS).assign(verdict="exploratory")
    is_planned = (table.metric == PRIMARY_METRIC) & (table.baseline == BASELINE)
    planned = table[is_planned]
    table.loc[is_planned, "p_holm"] = adjust_p_values_holm(planned.p.to_numpy(float))
    intervals = zip(planned.ci_low_corrected, planned.ci_high_corrected, strict=True)
    table.loc[is_planned, "verdict"] = [verdict(low, high, min_effect_size) for low, high in intervals]
    return table.assign(smallest_gain=table.smallest_gain.where(is_planned))


def compare_runs(
    first_scores: pd.DataFrame, second_scores: pd.DataFrame, design: Design, min_effect_size: float
) -> pd.DataFrame:
    """Return each arm's gain from `first_scores` to `second_scores` on PRIMARY_METRIC, with the corrected test.

    The columns are `arm, n, gain, ci_low, ci_high, p, verdict`. An arm whose scores did not change is `identical`, and
    does not count towards the family of comparisons.
    """
    gains = totals(second_scores, PRIMARY_METRIC) - totals(first_scores, PRIMARY_METRIC)
    gains = gains.dropna(axis=1, how="all")
    estimates = estimate_gains(gains.loc[:, gains.abs().max() > 0], design)
    estimates["verdict"] = [verdict(low, high, min_effect_size) for low, high in estimates[["low", "high"]].to_numpy()]
    table = estimates.reindex([arm for arm in first_scores.arm.unique() if arm in gains])
    table = table.assign(n=gains.count(), gain=gains.mean(), verdict=table.verdict.astype(object).fillna("identical"))
    table = table.rename(columns={"low": "ci_low", "high": "ci_high"}).rename_axis("arm").reset_index()
    return table[["arm", "n", "gain", "ci_low", "ci_high", "p", "verdict"]]


def decompose_gains(
    scores: pd.DataFrame, ablations: Mapping[str, Sequence[tuple[str, str]]], design: Design
) -> pd.DataFrame:
    """Return `step, arm, baseline, n, gain, ci_low, ci_high`: each arm's gain over an arm that lacks one step of it.

    `ablations` maps an arm to (step, baseline arm) pairs, in order of preference. The first pair whose baseline is in
    `scores` is used.
    """
    scores_by_arm = totals(scores, PRIMARY_METRIC)
    rows = []
    for arm, candidates in ablations.items():
        for step, baseline in candidates:
            if arm in scores_by_arm and baseline in scores_by_arm:
                estimate = estimate_gains(compute_gains(scores_by_arm, baseline), design).to_dict("index")[arm]
                rows.append((step, arm, baseline, estimate["n"], estimate["gain"], estimate["low"], estimate["high"]))
                break
    return pd.DataFrame(rows, columns=["step", "arm", "baseline", "n", "gain", "ci_low", "ci_high"])


def exclude_rare_classes(scores: pd.DataFrame, test_boxes: pd.DataFrame) -> pd.DataFrame:
    """Return `scores` without the classes that are too rare in each replication, with `all` as the mean of the rest.

    `test_boxes` has `replication, class, boxes`. A replication in which every class is too rare has no rows.
    """
    scorable = scores.merge(test_boxes.loc[~is_too_rare(test_boxes.boxes), ["replication", "class"]])
    means = scorable.groupby(["replication", "arm"], sort=False, as_index=False)[list(METRICS)].mean()
    return pd.concat([scorable, means.assign(**{"class": "all"})], ignore_index=True)


def rank_arms(scores: pd.DataFrame) -> pd.Series:
    """Return each arm's mean PRIMARY_METRIC in `scores`, in decreasing order.

    The means are adjusted for replication effects, so that an arm does not benefit from lacking a difficult one.
    """
    scores_by_arm = totals(scores, PRIMARY_METRIC)
    replication_means = scores_by_arm.dropna(axis=1).mean(axis=1).fillna(0)
    adjusted_means = scores_by_arm.sub(replication_means, axis=0).mean() + replication_means.mean()
    return adjusted_means.sort_values(ascending=False, kind="stable")


def choose_arm(scores: pd.DataFrame, seconds_by_arm: pd.Series, design: Design, min_effect_size: float) -> str:
    """Return the arm with the highest mean in `scores`, or a comparable one that is cheaper by `seconds_by_arm`.

    An arm is comparable if it trails the best by less than `min_effect_size` and is not significantly worse. An arm
    that scores below the baseline is never chosen: it does all of the baseline's work, so it can only seem cheaper.
    """
    means = rank_arms(scores)
    scores_by_arm = totals(scores, PRIMARY_METRIC)
    best_arm = str(means.index[0])
    other_means = means[means >= means.get(BASELINE, -np.inf)].iloc[1:]
    chosen_arm = best_arm
    for arm in other_means.index[other_means > means.iloc[0] - min_effect_size]:
        is_cheaper = seconds_by_arm.get(arm, np.inf) < MAX_CHEAPER_TIME_RATIO * seconds_by_arm.get(chosen_arm, 0)
        if not is_cheaper:
            continue
        is_significantly_worse = estimate_gains(compute_gains(scores_by_arm, arm), design).low[best_arm] > 0
        if not is_significantly_worse:
            chosen_arm = arm
    return chosen_arm
