"""The significance test with its calibration and power, the paper's claims, and the score tables."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from simulated_runs import (
    SCENARIOS,
    UNEQUAL_GROUP_SIZES,
    Scenario,
    compute_intervals_by_look,
    estimate_false_futility_rate,
    estimate_false_verdict_rate,
    simulate_gains,
)
from statsmodels.stats.multitest import multipletests

from weedrepro.analysis.claims import NOT_TESTED, evaluate_claims
from weedrepro.analysis.comparisons import build_design, compare_arms, compare_runs, estimate_gains
from weedrepro.analysis.inference import Design, estimate_required_replications
from weedrepro.report.tables import tabulate_scores
from weedrepro.utils.io import PUBLISHED_SCORES_PATH, read_csv, write_csv

ARMS = ["real", "copy_paste_0.5", "copy_paste_1.0", "synthetic_clip", "synthetic_bioclip"]
MIN_EFFECT_SIZE = 1.26
RUN_COUNT = 4000
MAX_ERROR_RATE = 0.05 + 2 * np.sqrt(0.05 * 0.95 / RUN_COUNT)  # allows for two Monte Carlo standard errors


def build_scores(values):
    """Return a scores table from `values`, which has a row per replication and a column for each of the first ARMS."""
    rows = [
        (replication, arm, "all", value, value)
        for replication, arm_values in enumerate(values, 1)
        for arm, value in zip(ARMS, arm_values, strict=False)
    ]
    return pd.DataFrame(rows, columns=["replication", "arm", "class", "ap50", "ap50_95"])


def compare_independent_replications(values, look=1):
    return compare_arms(build_scores(values), Design(np.eye(len(values)), look), MIN_EFFECT_SIZE)


@settings(max_examples=8)
@given(st.integers(0, 9999), st.integers(2, 8))
def test_p_values_and_intervals_equal_scipy_and_statsmodels(seed, replication_count):
    values = np.random.default_rng(seed).normal(50, 2, (replication_count, 5))
    table = compare_independent_replications(values)
    assert len(table) == 2 * 10  # metrics times pairs of arms
    for row in table.itertuples():
        expected = stats.ttest_rel(values[:, ARMS.index(row.arm)], values[:, ARMS.index(row.baseline)])
        assert (row.p, row.ci_low, row.ci_high) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    planned = table[table.verdict != "exploratory"]
    assert planned.arm.tolist() == ARMS[1:]
    assert planned.p_holm.tolist() == pytest.approx(multipletests(planned.p, method="holm")[1])


@given(st.integers(0, 9999), st.integers(2, 8), st.integers(2, 5), st.integers(1, 3))
def test_interval_p_value_and_verdict_agree(seed, replication_count, arm_count, look):
    rng = np.random.default_rng(seed)
    values = rng.normal(rng.normal(50, 1.5, arm_count), rng.uniform(0.1, 1), (replication_count, arm_count))
    table = compare_independent_replications(values, look)
    for row in table[table.verdict != "exploratory"].itertuples():
        is_significant = row.p_corrected < 0.05
        assert is_significant == (abs(row.gain) > row.smallest_gain)
        assert is_significant == (row.verdict in ("better", "worse"))
        assert (row.verdict == "better") == (row.ci_low_corrected > 0)
        assert (row.verdict == "undecided") == (row.ci_low_corrected <= 0 and row.ci_high_corrected >= MIN_EFFECT_SIZE)


@pytest.mark.parametrize(("look", "alpha"), [(1, 0.04), (2, 0.008)])
def test_single_comparison_without_overlap_equals_t_test_at_alpha_of_look(look, alpha):
    gains = [1.0, 2, 3, 1, 4]
    estimate = estimate_gains(pd.DataFrame({"a": gains}, range(1, 6)), Design(np.eye(5), look)).iloc[0]
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval(1 - alpha))


def test_fixed_test_split_has_identity_overlap_covariance():
    rows = [(replication, image_id, image_id, "test") for replication in (1, 2, 3) for image_id in "ab"]
    splits = pd.DataFrame(rows, columns=["replication", "photo", "group", "split"])
    assert (build_design(splits).overlap_covariance == np.eye(3)).all()


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([0.5, 0.6, 0.55], "better"),  # although it is also below MIN_EFFECT_SIZE
        ([-0.5, -0.6, -0.55], "worse"),
        ([0.1, -0.1, 0], "no gain as large as 1.26"),
        ([3, -1, 0], "undecided"),
    ],
)
def test_compare_arms_and_compare_runs_give_the_same_verdict(gains, expected):
    assert compare_independent_replications([[50, 50 + gain] for gain in gains]).verdict[0] == expected
    first_scores = build_scores([[50, 7]] * 3)
    second_scores = build_scores([[50 + gain, 7] for gain in gains])
    table = compare_runs(first_scores, second_scores, Design(np.eye(3)), MIN_EFFECT_SIZE)
    assert table.verdict.tolist() == [expected, "identical"]


@pytest.mark.parametrize("values", [[[50, 51]], [[50, 51], [60, 61], [70, 71]]], ids=["one replication", "no variance"])
def test_gain_without_variance_is_not_testable(values):
    comparison = compare_independent_replications(values).iloc[0]
    assert comparison.gain == 1
    assert comparison.verdict == "not testable"


@pytest.mark.parametrize("looks", [[3], [5], [20], [5, 10], [5, 20, 50]], ids=str)
@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_false_verdict_rates_are_at_most_five_percent(scenario, looks):
    assert estimate_false_verdict_rate(scenario, looks, RUN_COUNT) <= MAX_ERROR_RATE
    assert estimate_false_futility_rate(scenario, looks, MIN_EFFECT_SIZE, RUN_COUNT) <= MAX_ERROR_RATE


def test_ignoring_test_overlap_inflates_the_false_verdict_rate():
    gains, _ = simulate_gains(SCENARIOS["11 unequal groups whose effects persist"], 20, 0, RUN_COUNT)
    (lower,), (upper,) = compute_intervals_by_look(gains, np.eye(20), [20])
    assert ((lower > 0) | (upper < 0)).any(axis=1).mean() > 0.2


def test_five_replications_usually_detect_a_gain_of_2_5_standard_deviations():
    (lower,), _ = compute_intervals_by_look(*simulate_gains(Scenario(), 5, 2.5, RUN_COUNT), [5])
    assert (lower[:, 0] > 0).mean() > 0.68


def test_required_replications_reach_target_power_and_one_repeat_fewer_does_not():
    scenario = Scenario(noise_stds=(0.7,))

    def estimate_power_at_second_look(replication_count):
        simulation = simulate_gains(scenario, replication_count, MIN_EFFECT_SIZE, RUN_COUNT)
        lower, _ = compute_intervals_by_look(*simulation, [5, replication_count])
        return (lower[1, :, 0] > 0).mean()

    gains, covariance = simulate_gains(scenario, 50, 0, 1)
    observed_gains = gains[0, :5]
    # Make the sample standard deviation equal to the true one.
    observed_gains = observed_gains / observed_gains.std(axis=0, ddof=1) * 0.7 * np.sqrt(2)
    counts = estimate_required_replications(observed_gains, Design(covariance[:5, :5]), covariance, 5, MIN_EFFECT_SIZE)
    (required_count,) = set(counts.astype(int))
    assert estimate_power_at_second_look(required_count - 5) < 0.8
    assert estimate_power_at_second_look(required_count) > 0.78


def test_required_replications_are_infinite_with_few_groups():
    scenario = Scenario(noise_stds=(0.3,), group_sizes=UNEQUAL_GROUP_SIZES, test_effect_std=1.5)
    gains, covariance = simulate_gains(scenario, 50, 0, 1)
    design = Design(covariance[:15, :15], look=2)
    assert np.isinf(estimate_required_replications(gains[0, :15], design, covariance, 5, MIN_EFFECT_SIZE)).all()


@pytest.mark.parametrize(
    ("gains", "is_comparable", "expected"),
    [
        ([1.2, 1.3, 1.25], True, ["yes", "yes", "supported"]),
        ([0.0, 0.1, -0.1], True, ["no", "no", "contradicted"]),
        ([0.0, 2.0, 1.0], True, ["no", "yes", "undecided"]),
        ([1.2, 1.3, 1.25], False, ["yes", "yes", NOT_TESTED]),
    ],
)
def test_evaluate_claims_decides_the_clip_claim_and_skips_the_missing_arm(gains, is_comparable, expected):
    scores = build_scores([[80, 80, 80, 80 + gain] for gain in gains])
    claims = evaluate_claims(scores, read_csv(PUBLISHED_SCORES_PATH), Design(np.eye(3)), is_comparable)
    assert claims.paper[0] == "+1.26"
    assert claims.iloc[0, 3:].tolist() == expected
    assert claims.ours[1] == "not run"
    assert claims.verdict[1] == NOT_TESTED


def test_score_table_marks_best_and_missing_scores_and_escapes_class_names():
    base_scores = [("a", "<b>50%_|", 1), ("b", "<b>50%_|", 3), ("a", "rye", np.nan), ("b", "rye", np.nan)]
    rows = [(replication, arm, name, ap + replication) for replication in (1, 2) for arm, name, ap in base_scores]
    scores = pd.DataFrame(rows, columns=["replication", "arm", "class", "ap50"])
    table = tabulate_scores(scores, "ap50", {"a": "A", "b": "B"}, "T")
    assert r"| \<b\>50%\_\| | 2.5 ± 0.7 | **4.5 ± 0.7** |" in table.markdown()
    assert "| rye | missing | missing |" in table.markdown()
    assert r"\textless{}b\textgreater{}50\%\_\textbar{} & 2.5 $\pm$ 0.7 & \textbf{4.5 $\pm$ 0.7} \\" in table.latex()
    assert "&lt;b&gt;50%_|" in table._repr_html_()


def test_score_table_marks_rare_classes_and_bolds_neither_them_nor_zeros():
    rows = [(1, "a", "rye", 9), (1, "b", "rye", 70), (1, "a", "dock", 0), (1, "b", "dock", 0)]
    scores = pd.DataFrame(rows, columns=["replication", "arm", "class", "ap50"])
    table = tabulate_scores(scores, "ap50", {"a": "A", "b": "B"}, "T", rare_classes={"rye"})
    assert "| rye † | 9.0 | 70.0 |" in table.markdown()
    assert "**" not in table.markdown()
    assert r"rye \dag{} & 9.0" in table.latex()


def test_csv_escapes_formulas_and_round_trips_class_names(tmp_path):
    table = pd.DataFrame({"class": ["=1+1", "-x", "'quoted", "NA", "007", "é"], "gain": -1.5})
    path = tmp_path / "table.csv"
    write_csv(table, path)
    assert path.read_text(encoding="utf-8").splitlines()[1:3] == ["'=1+1,-1.5", "'-x,-1.5"]
    assert read_csv(path).equals(table)
