"""Test the paper's claims against the results of a run."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from weedrepro.analysis.comparisons import BASELINE, PRIMARY_METRIC, UNDECIDED, compute_gains, estimate_gains, totals
from weedrepro.analysis.inference import Design
from weedrepro.synthesis.options import REJECTED_LABEL_SOURCES

NOT_TESTED = "not tested by this run"
CLAIM_COLUMNS = ["claim", "paper", "ours", "differs from zero", "paper's figure in our interval", "verdict"]
CLIP_ARM = "synthetic_clip"
BIOCLIP_ARM = "synthetic_bioclip"

# What a claim says of a quantity: that it is above zero, that it is zero, or that it has the published value.
Hypothesis = Literal["gain", "tie", "value"]


class Claim(NamedTuple):
    """A statement of the paper about one quantity."""

    text: str
    hypothesis: Hypothesis
    published_value: float | None  # None if the paper gives no number


class ArmClaim(NamedTuple):
    """A claim about the mAP of `arm` minus that of `baseline`. Its value comes from the published scores."""

    text: str
    hypothesis: Hypothesis
    arm: str
    baseline: str


# Paper §3.3.
ARM_CLAIMS = [
    ArmClaim("Weeds generated with CLIP help", "gain", CLIP_ARM, BASELINE),
    ArmClaim("Weeds generated with BioCLIP help", "gain", BIOCLIP_ARM, BASELINE),
    ArmClaim("Copy-paste at 0.5 helps", "gain", "copy_paste_0.5", BASELINE),
    ArmClaim("Copy-paste at 1.0 helps", "gain", "copy_paste_1.0", BASELINE),
    ArmClaim("Generating beats copy-paste", "gain", CLIP_ARM, "copy_paste_0.5"),
    ArmClaim("Copy-paste at 1.0 is level with 0.5", "tie", "copy_paste_1.0", "copy_paste_0.5"),
    ArmClaim("BioCLIP is level with CLIP", "tie", BIOCLIP_ARM, CLIP_ARM),
]
# Paper §3.2. The values are BioCLIP's minus CLIP's.
QUALITY_CLAIMS_BY_METRIC = {
    "fid": Claim("BioCLIP's weeds have a higher FID", "gain", 18.67 - 15.90),
    "is": Claim("BioCLIP's weeds have a higher IS", "gain", 3.89 - 3.49),
}
CLUSTERING_CLAIM = Claim("BioCLIP clusters species better", "gain", None)
REJECTION_CLAIM = Claim("Percent of generated weeds replaced", "value", 17)


def _estimate_difference(values_by_arm: pd.DataFrame, arm: str, baseline: str, design: Design) -> pd.Series | None:
    """Return the row of `estimate_gains` for `arm` minus `baseline`, or None if `values_by_arm` lacks either.

    The family is all arms' gains over `baseline`, so the interval is the same as that of the arm's verdict.
    """
    if arm not in values_by_arm or baseline not in values_by_arm:
        return None
    return estimate_gains(compute_gains(values_by_arm, baseline), design).loc[arm]


def _estimate_quality_difference(quality: pd.DataFrame | None, metric: str, design: Design) -> pd.Series | None:
    """Estimate BioCLIP's minus CLIP's `metric` in `quality`, averaged over classes."""
    if quality is None:
        return None
    class_rows = quality[(quality.metric == metric) & (quality["class"] != "all")]
    return _estimate_difference(class_rows.pivot_table("value", "replication", "arm"), BIOCLIP_ARM, CLIP_ARM, design)


def _estimate_clustering_difference(embedding: pd.DataFrame | None) -> pd.Series | None:
    """Estimate BioCLIP's minus CLIP's nearest-neighbor accuracy in `embedding`, in percent, paired by class."""
    if embedding is None:
        return None
    accuracy_by_arm = 100 * embedding.pivot_table("neighbour_agrees", "class", "arm")
    class_count = len(accuracy_by_arm)
    # The classes are treated as independent replications.
    accuracy_by_arm = accuracy_by_arm.set_axis(range(1, class_count + 1))
    return _estimate_difference(accuracy_by_arm, BIOCLIP_ARM, CLIP_ARM, Design(np.eye(class_count)))


def _estimate_rejection_rate(instances: pd.DataFrame | None, design: Design) -> pd.Series | None:
    """Estimate the percentage of the generated `instances` that the labeling rule rejected."""
    if instances is None:
        return None
    percentages = 100 * instances.label_source.isin(REJECTED_LABEL_SOURCES).groupby(instances.replication).mean()
    return estimate_gains(percentages.to_frame(), design).iloc[0]


def _is_in_interval(value: float | None, estimate: pd.Series) -> bool:
    return value is not None and estimate.low <= value <= estimate.high


def _decide_claim(claim: Claim, estimate: pd.Series | None) -> str:
    """Return the verdict on `claim`, given `estimate`, which is a row of `estimate_gains` or None if not measured."""
    if estimate is None:
        return NOT_TESTED
    if pd.isna(estimate.low):
        return UNDECIDED
    if claim.hypothesis == "gain":
        if estimate.low > 0:
            return "supported"
        return "contradicted" if estimate.high < (claim.published_value or 0) else UNDECIDED
    # An interval can exclude an exact value but never confirm it, so these claims are never supported.
    is_consistent = _is_in_interval(claim.published_value, estimate)
    if claim.hypothesis == "tie":
        is_consistent |= _is_in_interval(0, estimate)
    return UNDECIDED if is_consistent else "contradicted"


def _format_claim_row(claim: Claim, estimate: pd.Series | None, claim_verdict: str) -> list[str]:
    """Return the cells of CLAIM_COLUMNS for `claim`, this run's `estimate` and `claim_verdict`."""
    number_format = ".2f" if claim.hypothesis == "value" else "+.2f"
    published_text = "by eye" if claim.published_value is None else format(claim.published_value, number_format)
    estimate_text = "not run" if estimate is None else format(estimate.gain, number_format)
    excludes_zero = ""
    includes_published = ""
    if estimate is not None and pd.notna(estimate.low):
        estimate_text += f" ({estimate.low:{number_format}} to {estimate.high:{number_format}})"
        if claim.hypothesis != "value":
            excludes_zero = "no" if _is_in_interval(0, estimate) else "yes"
        if claim.published_value is not None:
            includes_published = "yes" if _is_in_interval(claim.published_value, estimate) else "no"
    return [claim.text, published_text, estimate_text, excludes_zero, includes_published, claim_verdict]


def evaluate_claims(
    scores: pd.DataFrame,
    published_scores: pd.DataFrame,
    design: Design,
    is_comparable: bool,
    quality: pd.DataFrame | None = None,
    embedding: pd.DataFrame | None = None,
    instances: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Return a row of CLAIM_COLUMNS for each of the paper's claims, comparing `scores` with `published_scores`.

    `is_comparable` says whether the run has the paper's data and models. If not, every verdict is NOT_TESTED.
    `quality`, `embedding` and `instances` are the run's CSV files of those names, or None where it lacks one.
    """
    published_means = published_scores[published_scores["class"] == "all"].set_index("arm")[PRIMARY_METRIC]
    scores_by_arm = totals(scores, PRIMARY_METRIC)
    estimates = {}
    for text, hypothesis, arm, baseline in ARM_CLAIMS:
        claim = Claim(text, hypothesis, published_means[arm] - published_means[baseline])
        estimates[claim] = _estimate_difference(scores_by_arm, arm, baseline, design)
    for metric, claim in QUALITY_CLAIMS_BY_METRIC.items():
        estimates[claim] = _estimate_quality_difference(quality, metric, design)
    estimates[CLUSTERING_CLAIM] = _estimate_clustering_difference(embedding)
    estimates[REJECTION_CLAIM] = _estimate_rejection_rate(instances, design)
    rows = [
        _format_claim_row(claim, estimate, _decide_claim(claim, estimate) if is_comparable else NOT_TESTED)
        for claim, estimate in estimates.items()
    ]
    return pd.DataFrame(rows, columns=CLAIM_COLUMNS)
