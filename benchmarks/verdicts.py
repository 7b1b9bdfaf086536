"""Simulate the false-verdict rate and the power of weedrepro's significance test and of two alternatives, in percent.

python benchmarks/verdicts.py
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_runs import (  # noqa: E402
    SCENARIOS,
    Scenario,
    compute_intervals_by_look,
    estimate_false_futility_rate,
    estimate_false_verdict_rate,
    simulate_gains,
)

RUN_COUNT = 20_000
PAPER_GAIN = 1.26  # mAP points
ALPHA = 0.05

# Each test takes gains of shape (runs, replications, arms - 1), and returns a sign for each run and arm:
# 1 for better than the baseline, -1 for worse, and 0 for not significant.


def apply_weedrepro_test(gains: np.ndarray, overlap_covariance: np.ndarray) -> np.ndarray:
    """Return the signs of weedrepro's test of `gains`, with a single look."""
    lower, upper = compute_intervals_by_look(gains, overlap_covariance, [gains.shape[1]])
    return (lower[0] > 0).astype(int) - (upper[0] < 0)


def apply_paired_t_test(gains: np.ndarray) -> np.ndarray:
    """Return the signs of paired t-tests of `gains`, with Holm's correction."""
    comparison_count = gains.shape[2]
    p_values = stats.ttest_1samp(gains, 0, axis=1).pvalue
    is_below_threshold = np.sort(p_values) * np.arange(comparison_count, 0, -1) < ALPHA
    is_rejected_by_rank = np.minimum.accumulate(is_below_threshold, axis=1)
    ranks = p_values.argsort().argsort()
    return np.sign(gains.mean(axis=1)) * np.take_along_axis(is_rejected_by_rank, ranks, axis=1)


def apply_dunnett_test(gains: np.ndarray) -> np.ndarray:
    """Return the signs of Dunnett's test of `gains`, with replications as blocks and a pooled variance."""
    _, replication_count, comparison_count = gains.shape
    degrees_of_freedom = (replication_count - 1) * comparison_count
    scores = np.pad(gains, [(0, 0), (0, 0), (1, 0)])  # the baseline's gain is 0
    centered = scores - scores.mean(axis=1, keepdims=True)
    residuals = centered - centered.mean(axis=2, keepdims=True)
    gain_variance = 2 * (residuals**2).sum(axis=(1, 2))[:, None] / degrees_of_freedom

    correlation = (np.eye(comparison_count) + 1) / 2
    null_samples = stats.multivariate_t(shape=correlation, df=degrees_of_freedom, seed=0).rvs(200_000)
    critical_value = np.quantile(np.abs(null_samples).reshape(-1, comparison_count).max(axis=1), 1 - ALPHA)
    mean_gains = gains.mean(axis=1)
    return np.sign(mean_gains) * (np.abs(mean_gains) > critical_value * np.sqrt(gain_variance / replication_count))


def apply_all_tests(gains: np.ndarray, overlap_covariance: np.ndarray) -> dict[str, np.ndarray]:
    """Return the signs of every test of `gains`, by test name."""
    return {
        "weedrepro": apply_weedrepro_test(gains, overlap_covariance),
        "paired t, Holm": apply_paired_t_test(gains),
        "blocks, Dunnett": apply_dunnett_test(gains),
    }


def estimate_error_rates(scenario: Scenario) -> dict[str, float]:
    """Return the false-verdict rates in `scenario`, keyed by the replications at each look and the test."""
    signs_by_test = apply_all_tests(*simulate_gains(scenario, 5, 0, RUN_COUNT))
    rates = {f"5: {test_name}": signs.any(axis=1).mean() for test_name, signs in signs_by_test.items()}
    rates["3: weedrepro"] = estimate_false_verdict_rate(scenario, [3], RUN_COUNT)
    gains, _ = simulate_gains(scenario, 20, 0, RUN_COUNT)
    rates["20: paired t, Holm"] = apply_paired_t_test(gains).any(axis=1).mean()
    for looks in ([10], [20], [5, 10], [5, 20], [5, 10, 20, 50]):
        rates[f"{', '.join(map(str, looks))}: weedrepro"] = estimate_false_verdict_rate(scenario, looks, RUN_COUNT)
    rates["5, 20: no gain as large"] = estimate_false_futility_rate(scenario, [5, 20], PAPER_GAIN, RUN_COUNT)
    return rates


def estimate_power(replication_count: int, true_gain: float) -> dict[str, float]:
    """Return, by test name, the fraction of runs in which an arm with `true_gain` is significantly better."""
    signs_by_test = apply_all_tests(*simulate_gains(Scenario(), replication_count, true_gain, RUN_COUNT))
    return {test_name: (signs[:, 0] == 1).mean() for test_name, signs in signs_by_test.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    print("False verdicts, by the replications at each look and the test")
    error_rates = pd.DataFrame({name: estimate_error_rates(scenario) for name, scenario in SCENARIOS.items()})
    print((100 * error_rates).T.round(1).to_csv(sep="|"))

    print("Power with four arms and a noise standard deviation of 1, by replications and true gain")
    cases = [(3, 2.5), (5, PAPER_GAIN), (5, 2.5), (10, PAPER_GAIN), (20, PAPER_GAIN)]
    power = pd.DataFrame({case: estimate_power(*case) for case in cases})
    print((100 * power).T.round().to_string())


if __name__ == "__main__":
    main()
