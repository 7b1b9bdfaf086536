"""The corrected paired t-test behind every verdict, and its power analysis. docs/statistics.md has its calibration.

`gains` holds paired differences of scores, with shape (..., replications, comparisons). Leading axes index simulated
runs. Their covariance over replications is modeled as proportional to ρS + (1 - ρ)I. S is the overlap covariance of the
test splits, and ρ, the intraclass correlation (ICC), is the fraction of the variance that is due to the test groups.
A repeat is one complete k-fold cross-validation, and a look is an interim analysis, as in sequential testing.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.special import softmax, stdtr, stdtrit  # Student's t CDF and quantile; scipy.stats is slow to import

ALPHA = 0.05  # the family-wise error rate, over all comparisons and looks
ALPHA_SPENDING_FRACTION = 0.8  # each look spends this fraction of the remaining ALPHA
ICC_GRID = np.linspace(0, 0.999, 21)

TARGET_POWER = 0.8
MAX_REPEATS = 10
POWER_SIMULATION_COUNT = 1000


class Design(NamedTuple):
    """The properties of an experiment, other than its scores, that the test depends on."""

    overlap_covariance: np.ndarray  # (replications, replications); see `compute_overlap_covariance`
    look: int = 1  # increases by one whenever a run that has verdicts is extended

    @property
    def alpha(self) -> float:
        """The significance level of this look. The levels of all looks sum to ALPHA."""
        return ALPHA * ALPHA_SPENDING_FRACTION * (1 - ALPHA_SPENDING_FRACTION) ** (self.look - 1)

    def select_replications(self, indices: np.ndarray) -> "Design":
        """Return the design of the replications with the zero-based `indices`."""
        return self._replace(overlap_covariance=self.overlap_covariance[np.ix_(indices, indices)])


class Contrasts(NamedTuple):
    """Orthonormal contrasts between the replications, which are uncorrelated at every ICC."""

    basis: np.ndarray  # (replications, replications - 1)
    variances: np.ndarray  # (ICC_GRID, replications - 1), relative to the variance of one gain


def compute_overlap_covariance(test_groups: pd.DataFrame) -> np.ndarray:
    """Return S = WWᵀ, scaled to a mean diagonal of 1: the gains' covariance if each test group has a random effect.

    `test_groups` has `replication, group, image_count`, and W[r, g] is the fraction of replication r's test images in
    group g. If all replications have the same test images, inference is conditional on those, and S is the identity.
    """
    fractions = test_groups.image_count / test_groups.groupby("replication").image_count.transform("sum")
    group_indices, _ = pd.factorize(test_groups.group)
    weights = coo_array((fractions, (test_groups.replication - 1, group_indices))).tocsr()
    covariance = (weights @ weights.T).toarray()
    if np.allclose(covariance, covariance[0, 0]):
        return np.eye(len(covariance))
    return covariance / covariance.diagonal().mean()


def compute_contrasts(overlap_covariance: np.ndarray) -> Contrasts:
    """Return the contrasts that diagonalize `overlap_covariance`. One with eigenvalue λ has variance 1 + ρ(λ - 1)."""
    orthogonal_matrix, _ = np.linalg.qr(np.ones((len(overlap_covariance), 1)), "complete")
    zero_sum_basis = orthogonal_matrix[:, 1:]
    eigenvalues, eigenvectors = np.linalg.eigh(zero_sum_basis.T @ overlap_covariance @ zero_sum_basis)
    return Contrasts(zero_sum_basis @ eigenvectors, 1 + ICC_GRID[:, None] * (eigenvalues - 1))


def compute_icc_posterior(gains: np.ndarray, overlap_covariance: np.ndarray) -> np.ndarray:
    """Return the normalized restricted likelihood (REML) of each value in ICC_GRID.

    It favors a high ICC if replications with a high `overlap_covariance` have similar `gains`.
    """
    replication_count, comparison_count = gains.shape[-2:]
    basis, variances = compute_contrasts(overlap_covariance)
    sums_of_squares = ((basis.T @ gains) ** 2).sum(axis=-1) + 1e-12
    log_determinants = np.log(variances).sum(axis=1)
    deviances = log_determinants + (replication_count - 1) * np.log(sums_of_squares @ (1 / variances).T)
    # The comparisons have a common baseline, so they count as at most two independent samples.
    return softmax(-deviances / 2 * min(comparison_count, 2), axis=-1)


def floored_variances(gains: np.ndarray) -> np.ndarray:
    """Return max(s², v) for each comparison in `gains`, which has a row per replication and a column per comparison.

    s² is the comparison's sample variance, and v is the mean of s² over all comparisons. With few replications, s² can
    be near zero by chance, and without the floor a negligible gain would then be significant.
    """
    sample_variances = gains.var(axis=-2, ddof=1)
    pooled_variance = sample_variances.mean(axis=-1, keepdims=True)
    return np.maximum(sample_variances, pooled_variance)


def standard_errors(gains: np.ndarray, overlap_covariance: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the standard error of each comparison's mean gain, and the degrees of freedom ν.

        SE = √(c · max(s², v))        c = E[(ρ·mean(S) + (1 - ρ)/n) / (1 + ρ·(mean(λ) - 1))]        ν ≈ (Σλ)² / Σλ²

    `gains` has n replications. S is their `overlap_covariance`, and λ its eigenvalues on the contrasts between them.
    The expectation is over ρ, the fraction of the variance that is due to the test groups: testing a group again does
    not average that part out. If no group is tested twice, c = 1/n and ν ≈ n - 1, as in the paired t-test.
    """
    replication_count = len(overlap_covariance)
    contrast_variances = compute_contrasts(overlap_covariance).variances
    # For each ρ in ICC_GRID, in units of the variance of one gain:
    variance_of_mean = ICC_GRID * overlap_covariance.mean() + (1 - ICC_GRID) / replication_count
    expected_sample_variance = contrast_variances.mean(axis=1)
    icc_posterior = compute_icc_posterior(gains, overlap_covariance)
    variance_factor = icc_posterior @ (variance_of_mean / expected_sample_variance)
    # Satterthwaite's approximation in the worst case, ρ ≈ 1, in which the contrasts' variances are λ.
    eigenvalues = contrast_variances[-1]
    degrees_of_freedom = eigenvalues.sum() ** 2 / (eigenvalues**2).sum()
    return np.sqrt(floored_variances(gains) * variance_factor[..., None]), degrees_of_freedom


def margins_and_p(gains: np.ndarray, design: Design, family_size: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the margin of error (confidence interval half-width) and the adjusted p-value of each mean gain.

        margin = SE · max(t(1 - α/2; ν), t((1 + (1 - α)^(1/m)) / 2; min(m, 3)·ν))

    t is Student's quantile function, and α is the level that `design` spends on this look. The interval and the p-value
    hold jointly over all looks and m = `family_size` comparisons, by default the columns of `gains`. The interval
    excludes zero exactly if p < ALPHA.
    """
    comparison_count = gains.shape[-1]
    errors, degrees_of_freedom = standard_errors(gains, design.overlap_covariance)
    t_statistics = np.abs(gains.mean(axis=-2)) / errors
    # The result is the more conservative of two cases, each a number of tests and their degrees of freedom.
    # If all noise is the baseline's, the comparisons are perfectly correlated, and amount to a single test.
    noisy_baseline = (1, degrees_of_freedom)
    # If all arms are noisy, pooling adds degrees of freedom, and the tests need Šidák's correction.
    noisy_arms = (family_size or comparison_count, min(comparison_count, 3) * degrees_of_freedom)
    critical_values = []
    p_values = []
    for test_count, df in (noisy_baseline, noisy_arms):
        confidence_per_test = (1 - design.alpha) ** (1 / test_count)
        critical_values.append(stdtrit(df, (1 + confidence_per_test) / 2))
        p_per_test = 2 * stdtr(df, -t_statistics)
        p_values.append(1 - (1 - p_per_test) ** test_count)
    margins = np.maximum(*critical_values) * errors
    adjusted_p_values = np.maximum(*p_values) * ALPHA / design.alpha  # comparable with ALPHA at every look
    return margins, adjusted_p_values.clip(max=1)


def has_fixed_test_split(splits: pd.DataFrame) -> bool:
    """Return whether all replications in `splits`, a run's `splits.csv`, have the same test images."""
    test_rows = splits[splits.split == "test"]
    return test_rows.photo.nunique() == (test_rows.replication == 1).sum()


def _sample_test_groups(group_sizes: np.ndarray, fold_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Assign groups of `group_sizes` to random folds MAX_REPEATS times. Return `replication, group, image_count`."""
    groups = np.arange(len(group_sizes))
    fold_count = min(fold_count, len(groups))
    tables = []
    for repeat in range(MAX_REPEATS):
        fold_indices = rng.permutation(groups) % fold_count
        replications = repeat * fold_count + fold_indices + 1
        tables.append(pd.DataFrame({"replication": replications, "group": groups, "image_count": group_sizes}))
    return pd.concat(tables, ignore_index=True)


def project_overlap_covariance(splits: pd.DataFrame, fold_count: int) -> np.ndarray:
    """Return the overlap covariance of MAX_REPEATS repeats of `fold_count` folds on the images in `splits`.

    A fixed test split is assumed to stay fixed.
    """
    if has_fixed_test_split(splits):
        return np.eye(fold_count * MAX_REPEATS)
    group_sizes = splits[splits.replication == 1].groupby("group").size().to_numpy()
    return compute_overlap_covariance(_sample_test_groups(group_sizes, fold_count, np.random.default_rng(0)))


def _simulate_detectable_effect(design: Design, icc: float, comparison_count: int, rng: np.random.Generator) -> float:
    """Return the smallest true gain, in standard deviations of one gain, that `design` detects with TARGET_POWER."""
    replication_count = len(design.overlap_covariance)
    covariance = icc * design.overlap_covariance + (1 - icc) * np.eye(replication_count)
    noise = rng.normal(size=(POWER_SIMULATION_COUNT, replication_count, comparison_count + 1))
    scores = np.linalg.cholesky(covariance / 2) @ noise  # a gain has twice the variance of a score
    null_gains = scores[..., 1:] - scores[..., :1]
    margins, _ = margins_and_p(null_gains, design)
    return np.quantile(margins - null_gains.mean(axis=1), TARGET_POWER)


def estimate_required_replications(
    gains: np.ndarray, design: Design, projected_covariance: np.ndarray, folds_per_repeat: int, true_gain: float
) -> np.ndarray:
    """Return, per comparison, the number of replications at which the next look detects `true_gain` with TARGET_POWER.

    It is the smallest sufficient multiple of `folds_per_repeat`, or infinity if that exceeds the size of
    `projected_covariance` (see `project_overlap_covariance`). The estimate simulates `margins_and_p` at the look after
    that of `design`. It uses the variance of the observed `gains`, and never their mean.
    """
    replication_count, comparison_count = gains.shape
    rng = np.random.default_rng(0)
    standard_deviations = np.sqrt(floored_variances(gains))
    # After rounding, a flat posterior is an exact tie, which selects an ICC of 0.
    icc = ICC_GRID[compute_icc_posterior(gains, design.overlap_covariance).round(9).argmax()]
    required_counts = np.full(comparison_count, np.inf)
    first_count = (replication_count // folds_per_repeat + 1) * folds_per_repeat
    for count in range(first_count, len(projected_covariance) + 1, folds_per_repeat):
        next_design = Design(projected_covariance[:count, :count], design.look + 1)
        detectable_gains = _simulate_detectable_effect(next_design, icc, comparison_count, rng) * standard_deviations
        required_counts[np.isinf(required_counts) & (detectable_gains <= true_gain)] = count
        if np.isfinite(required_counts).all():
            break
    return required_counts
