"""Simulate the scores of experiments whose true gains are known, for the tests and `benchmarks/verdicts.py`.

A look is an interim analysis, identified by its number of replications.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from weedrepro.analysis.inference import Design, compute_overlap_covariance, margins_and_p
from weedrepro.dataset.splits import generate_test_folds

FOLD_COUNT = 5
UNEQUAL_GROUP_SIZES = (7, 12, 15, 22, 28, 33, 35, 41, 48, 55, 69)  # images per group
CLASS_FAILURE_PENALTY = 8  # mAP points that a detector loses if it fails on one class


class Scenario(NamedTuple):
    """The sources of variation in an experiment. Standard deviations are in mAP points. Arm 0 is the baseline."""

    arm_count: int = 4
    noise_stds: tuple[float, ...] = (1,)  # training noise per arm; the last value applies to the remaining arms
    failure_rate: float = 0  # probability that a training fails on one class
    group_sizes: tuple[int, ...] = (1,) * 300
    test_effect_std: float = 0  # effect of a test group on an arm's score, constant across repeats
    training_effect_std: float = 0  # effect of a training group on an arm's score


SCENARIOS = {
    "equal noise": Scenario(),
    "two arms": Scenario(arm_count=2),
    "eight arms": Scenario(arm_count=8),
    "one arm three times as noisy": Scenario(noise_stds=(1, 3, 1)),
    "the baseline three times as noisy": Scenario(noise_stds=(3, 1)),
    "a class fails in 15% of trainings": Scenario(failure_rate=0.15),
    "11 unequal groups whose effects persist": Scenario(group_sizes=UNEQUAL_GROUP_SIZES, test_effect_std=1.5),
    "the same, and little other noise": Scenario(
        noise_stds=(0.3,), group_sizes=UNEQUAL_GROUP_SIZES, test_effect_std=1.5
    ),
    "overlapping training sets": Scenario(
        noise_stds=(0.5,), group_sizes=UNEQUAL_GROUP_SIZES, test_effect_std=0.7, training_effect_std=5
    ),
}


class SimulatedGains(NamedTuple):
    """Each arm's gains over the baseline, and the covariance that overlapping test sets induce."""

    gains: np.ndarray  # (runs, replications, arms - 1)
    overlap_covariance: np.ndarray  # (replications, replications)


def simulate_gains(scenario, replication_count, true_gain, run_count, seed=0):
    """Simulate `run_count` runs of `scenario` in which arm 1 has `true_gain` and the other arms have none."""
    rng = np.random.default_rng(seed)
    group_sizes = np.array(scenario.group_sizes, float)
    folds = generate_test_folds(group_sizes[:, None], FOLD_COUNT, seed)
    is_test = np.array(list(islice(folds, replication_count)))  # (replications, groups)
    test_weights = is_test * group_sizes / (is_test @ group_sizes)[:, None]
    train_weights = ~is_test * group_sizes / (~is_test @ group_sizes)[:, None]
    # Inference is conditional on this data set, so the mean effect of its training groups is not error.
    train_weights -= group_sizes / group_sizes.sum()

    shape = (run_count, replication_count, scenario.arm_count)
    noise_stds = np.pad(scenario.noise_stds, (0, scenario.arm_count), mode="edge")[: scenario.arm_count]
    scores = noise_stds * rng.normal(size=shape)
    scores -= CLASS_FAILURE_PENALTY * (rng.random(shape) < scenario.failure_rate)
    effect_shape = (run_count, len(group_sizes), scenario.arm_count)
    if scenario.test_effect_std:
        scores += test_weights @ rng.normal(0, scenario.test_effect_std, effect_shape)
    if scenario.training_effect_std:
        scores += train_weights @ rng.normal(0, scenario.training_effect_std, effect_shape)
    scores[..., 1] += true_gain

    replication_indices, group_indices = np.nonzero(is_test)
    test_groups = pd.DataFrame(
        {"replication": replication_indices + 1, "group": group_indices, "image_count": group_sizes[group_indices]}
    )
    return SimulatedGains(scores[..., 1:] - scores[..., :1], compute_overlap_covariance(test_groups))


def compute_intervals_by_look(gains, overlap_covariance, looks):
    """Return the lower and upper confidence bounds of the mean `gains`, each of shape (looks, runs, arms - 1)."""
    lower_bounds = []
    upper_bounds = []
    for look_number, replication_count in enumerate(looks, 1):
        observed_gains = gains[:, :replication_count]
        design = Design(overlap_covariance[:replication_count, :replication_count], look_number)
        half_widths, _ = margins_and_p(observed_gains, design)
        mean_gains = observed_gains.mean(axis=1)
        lower_bounds.append(mean_gains - half_widths)
        upper_bounds.append(mean_gains + half_widths)
    return np.array(lower_bounds), np.array(upper_bounds)


def estimate_false_verdict_rate(scenario, looks, run_count):
    """Return the fraction of runs without a true gain in which any arm is significant at any of `looks`."""
    lower, upper = compute_intervals_by_look(*simulate_gains(scenario, max(looks), 0, run_count), looks)
    return ((lower > 0) | (upper < 0)).any(axis=(0, 2)).mean()


def estimate_false_futility_rate(scenario, looks, true_gain, run_count):
    """Return the fraction of runs in which an arm with `true_gain` is judged to have no such gain, or to be worse."""
    lower, upper = compute_intervals_by_look(*simulate_gains(scenario, max(looks), true_gain, run_count), looks)
    return ((upper < true_gain) & (lower <= 0))[..., 0].any(axis=0).mean()
