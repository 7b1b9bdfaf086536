"""Assign whole groups of images to the training, validation and test splits (paper §2.3).

Throughout, `counts` has a row per group: its image count, then its box count for each class.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeInt

from weedrepro.dataset.annotations import AnnotatedImage
from weedrepro.dataset.reading import join_truncated
from weedrepro.errors import UserError
from weedrepro.utils.options import Names, Options
from weedrepro.utils.seeds import derive_rng

MIN_GROUP_COUNT = 3  # one each for training, validation and test
MIN_TRAIN_FRACTION = 0.7  # of each class, with folds; enforced by a penalty, so a split can fall slightly short

# Penalties on a selection of groups. Its relative deviation from the target size has a weight of 1.
REMAINDER_SHORTFALL_PENALTY = 1000  # too little is left for the other splits
SELECTION_SHORTFALL_PENALTY = 100  # the selection has too few boxes
RETEST_PENALTY = 5  # an earlier replication tested the same groups

MAX_FOLD_PASSES = 4
REPEATED_FOLD_PENALTY = 0.02  # added to an assignment's imbalance for each fold that an earlier repeat had


class SplitOptions(Options):
    """The settings under `split`. `validation` and `test` are fractions of the images."""

    validation: float = Field(default=0.05, gt=0, lt=0.5)
    test: float = Field(default=0.20, gt=0, lt=0.5)
    folds: bool = False  # repeated cross-validation: every 1 / `test` replications test each group once
    min_boxes: NonNegativeInt = 15  # per class and split
    keep_groups: bool = True  # the paper splits individual images
    groups: str = ""  # user-defined groups: a CSV file of photo,group, or a regular expression
    own: bool = False  # use the data set's predefined split
    test_groups: Names = ()  # the test split of every replication
    validation_groups: Names = ()

    @property
    def folds_per_repeat(self) -> int:
        """The number of folds in one repeat of cross-validation."""
        return max(3, round(1 / self.test))


class FoldAssignment(NamedTuple):
    """The fold of each group, and the squared deviation of the folds from equal size."""

    fold_of_group: np.ndarray
    imbalance: float


def _assign_folds(fractions: np.ndarray, fold_count: int, rng: np.random.Generator) -> FoldAssignment:
    """Assign groups to `fold_count` folds greedily: each moves to the fold that has the least of what it contains.

    `fractions` is `counts` with each column normalized to sum to 1.
    """
    fold_of_group = np.full(len(fractions), -1)
    fold_loads = np.zeros((fold_count, fractions.shape[1]))
    for _ in range(MAX_FOLD_PASSES):
        previous_folds = fold_of_group.copy()
        for group in rng.permutation(len(fractions)):
            if fold_of_group[group] >= 0:
                fold_loads[fold_of_group[group]] -= fractions[group]
            fold_of_group[group] = (fold_loads @ fractions[group]).argmin()
            fold_loads[fold_of_group[group]] += fractions[group]
        if (fold_of_group == previous_folds).all():
            break
    imbalance = ((fold_loads - 1 / fold_count) ** 2).sum(axis=0).mean()
    return FoldAssignment(fold_of_group, float(imbalance))


def generate_test_folds(counts: np.ndarray, fold_count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield an endless sequence of test masks over the groups in `counts`, by repeated stratified group k-fold.

    Each repeat of `fold_count` masks tests every group once, and assigns the groups to folds anew.
    """
    fractions = counts / counts.sum(axis=0).clip(min=1)
    fold_count = min(fold_count, len(counts))
    # With a few large groups the greedy assignment can end in a poor local optimum. With many, one attempt is enough.
    attempt_count = max(1, 600 // len(counts))
    earlier_masks: set[bytes] = set()

    def compute_cost(assignment: FoldAssignment) -> float:
        masks = [(assignment.fold_of_group == fold).tobytes() for fold in range(fold_count)]
        return assignment.imbalance + REPEATED_FOLD_PENALTY * sum(mask in earlier_masks for mask in masks)

    for repeat in count(1):
        rng = derive_rng(seed, repeat, "folds")
        assignment = min((_assign_folds(fractions, fold_count, rng) for _ in range(attempt_count)), key=compute_cost)
        for fold in rng.permutation(fold_count):
            is_test = assignment.fold_of_group == fold
            earlier_masks.add(is_test.tobytes())
            yield is_test


def _select_groups(
    counts: np.ndarray,
    target_counts: np.ndarray,
    min_selected: np.ndarray,
    min_remaining: np.ndarray,
    group_penalties: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a mask over the groups whose summed counts are close to `target_counts`, found by local search.

    Args:
        counts: The image and box counts of each group.
        target_counts: The desired sum of each column of `counts`.
        min_selected: The sum of each column that the selected groups should reach.
        min_remaining: The sum of each column that the other groups should keep.
        group_penalties: The additional cost of selecting each group.
        rng: Decides the order in which groups are tried.
    """
    total_counts = counts.sum(0)
    target_counts = np.maximum(target_counts, min_selected)
    class_count = len(total_counts) - 1
    # The image count weighs as much as all classes together.
    weights = np.r_[1, np.full(class_count, 1 / class_count)] / target_counts

    def compute_cost(selected_counts: np.ndarray) -> float:
        remaining_counts = total_counts - selected_counts
        remainder_shortfall = np.maximum(min_remaining - remaining_counts, 0) @ (1 / np.maximum(min_remaining, 1))
        selection_shortfall = np.maximum(min_selected - selected_counts, 0) @ (1 / np.maximum(min_selected, 1))
        return (
            REMAINDER_SHORTFALL_PENALTY * remainder_shortfall
            + SELECTION_SHORTFALL_PENALTY * selection_shortfall
            + np.abs(selected_counts - target_counts) @ weights
        )

    def run_local_search() -> tuple[float, np.ndarray]:
        """Toggle groups in random order while that lowers the cost. Return the final cost and mask."""
        is_selected = np.zeros(len(counts), bool)
        selected_counts = np.zeros_like(total_counts)
        cost = compute_cost(selected_counts)
        has_improved = True
        while has_improved:
            has_improved = False
            for group in rng.permutation(len(counts)):
                sign = -1 if is_selected[group] else 1
                candidate_counts = selected_counts + sign * counts[group]
                candidate_cost = compute_cost(candidate_counts)
                if candidate_cost + sign * group_penalties[group] < cost - 1e-9:
                    is_selected[group] = sign > 0
                    selected_counts = candidate_counts
                    cost = candidate_cost
                    has_improved = True
        return cost + group_penalties @ is_selected, is_selected

    # With a few large groups the search can end in a poor local optimum. With many, one attempt is enough.
    attempts = [run_local_search() for _ in range(max(1, 300 // len(counts)))]
    _, best_mask = min(attempts, key=lambda attempt: attempt[0])
    return best_mask


def _select_validation_groups(
    counts: np.ndarray,
    total_counts: np.ndarray,
    min_counts: np.ndarray,
    options: SplitOptions,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return a validation mask over the non-test groups in `counts`. `total_counts` includes the test groups.

    With `options.folds`, keeping MIN_TRAIN_FRACTION for training is weighted above reaching `min_counts`.
    """
    if options.folds:
        min_train_counts = np.ceil(min(MIN_TRAIN_FRACTION, 1 - options.test - options.validation) * total_counts)
    else:
        min_train_counts = np.maximum(min_counts, 1)
    target_counts = options.validation * total_counts
    is_validation = _select_groups(counts, target_counts, min_counts, min_train_counts, np.zeros(len(counts)), rng)
    if options.folds and not is_validation.any():
        # Training needs every group, so take the one whose largest fraction of any column is smallest.
        max_fractions = (counts / counts.sum(axis=0).clip(min=1)).max(axis=1)
        is_validation[max_fractions.argmin()] = True
    return is_validation


def _resolve_fixed_splits(
    groups: Sequence[str], options: SplitOptions, predefined_splits: Sequence[str] | None
) -> np.ndarray | None:
    """Return each image's split as the groups named in `options` or `predefined_splits` fix it, or None for neither.

    If that leaves no test split, the validation split becomes the test split.
    """
    if options.test_groups or options.validation_groups:
        if not options.test_groups or options.own:
            raise UserError("split.validation_groups needs split.test_groups, and neither goes with split.own.")
        unknown_groups = {*options.test_groups, *options.validation_groups} - set(groups)
        if unknown_groups:
            known_groups = join_truncated(sorted(set(groups)), 20)
            raise UserError(f"The images have no group '{min(unknown_groups)}'. Their groups are {known_groups}.")
        split_by_group = dict.fromkeys(options.validation_groups, "validation")
        split_by_group |= dict.fromkeys(options.test_groups, "test")
        fixed_splits = np.array([split_by_group.get(group, "train") for group in groups])
    elif predefined_splits is not None:
        fixed_splits = np.array(predefined_splits)
    else:
        return None
    if "test" not in fixed_splits:
        fixed_splits[fixed_splits == "validation"] = "test"
    return fixed_splits


def _find_held_out_groups(fixed_splits: np.ndarray, group_of_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the groups with a test image in `fixed_splits`, and of the others with a validation image."""
    is_test = np.bincount(group_of_image, fixed_splits == "test") > 0
    if not is_test.any():
        raise UserError("split.own needs the images in directories, or COCO files, named train and val or test.")
    has_validation_image = np.bincount(group_of_image, fixed_splits == "validation") > 0
    return is_test, has_validation_image & ~is_test


def _count_by_group(
    images: Sequence[AnnotatedImage], group_of_image: np.ndarray, group_count: int, is_included: np.ndarray
) -> np.ndarray:
    """Return the `counts` of `group_count` groups, over those of `images` for which `is_included` is True."""
    box_counts = pd.DataFrame([Counter(image.classes) for image in images]).fillna(0).sort_index(axis=1)
    counts_per_image = np.c_[np.ones(len(images)), box_counts]
    counts = np.zeros((group_count, counts_per_image.shape[1]))
    np.add.at(counts, group_of_image[is_included], counts_per_image[is_included])
    return counts


def split_images(
    images: Sequence[AnnotatedImage],
    groups: Sequence[str],
    options: SplitOptions,
    replications: int,
    seed: int,
    is_duplicate: Sequence[bool] | None = None,
    predefined_splits: Sequence[str] | None = None,
) -> pd.DataFrame:
    """Split `images` once per replication, and return a table with the columns `replication, photo, group, split`.

    Args:
        images: The images to split.
        groups: The group of each image.
        options: The split sizes and the strategy.
        replications: The number of splits. A replication's split does not depend on how many follow it.
        seed: The run's seed.
        is_duplicate: Whether each image is a copy of another. A duplicate outside the training split is `unused`.
        predefined_splits: The split that the data set gives each image. An image whose group is held out in another
            split is `unused`. If there is no predefined test split, the validation split is used for testing.
    """
    image_names = [image.name for image in images]
    fixed_splits = _resolve_fixed_splits(groups, options, predefined_splits)
    group_names, group_of_image = np.unique(groups if options.keep_groups else image_names, return_inverse=True)
    group_count = len(group_names)
    if group_count < MIN_GROUP_COUNT:
        raise UserError(
            f"The {len(images)} images form only {group_count} group(s) ({', '.join(group_names)}): frames of one "
            "video and near-duplicates count as one. Training, validation and test need a group each. Add other images."
        )
    duplicate_mask = np.zeros(len(images), bool)
    if is_duplicate is not None and options.keep_groups:
        duplicate_mask = np.array(is_duplicate)
    counts = _count_by_group(images, group_of_image, group_count, ~duplicate_mask)
    total_counts = counts.sum(0).clip(min=1)
    min_counts = np.r_[1, np.minimum(options.min_boxes, total_counts[1:] // 3)]
    test_counts = options.test * total_counts

    test_folds = generate_test_folds(counts, options.folds_per_repeat, seed)
    was_tested = np.zeros(group_count, bool)
    tables = []
    for replication in range(1, replications + 1):
        rng = derive_rng(seed, replication, "split")
        is_validation = np.zeros(group_count, bool)
        if fixed_splits is not None:
            is_test, is_validation = _find_held_out_groups(fixed_splits, group_of_image)
        elif options.folds:
            is_test = next(test_folds)
        else:
            if counts[~was_tested, 0].sum() < test_counts[0] / 2:
                was_tested[:] = False  # too few untested images remain, so start a new cycle
            retest_penalties = RETEST_PENALTY * was_tested * counts[:, 0] / test_counts[0]
            min_remaining = np.maximum(2 * min_counts, 1)
            is_test = _select_groups(counts, test_counts, min_counts, min_remaining, retest_penalties, rng)
            was_tested |= is_test

        # Taken before validation groups are sampled below: their images are predefined as training, but are no leak.
        is_held_out = is_test | is_validation
        if not is_validation.any() and not is_test.all():
            is_validation[~is_test] = _select_validation_groups(
                counts[~is_test], total_counts, min_counts, options, rng
            )
        splits = np.select([is_test, is_validation], ["test", "validation"], "train")[group_of_image]
        is_unused = duplicate_mask & (splits != "train")
        if fixed_splits is not None:
            is_unused |= is_held_out[group_of_image] & (fixed_splits != splits)
        splits[is_unused] = "unused"

        if not {"train", "validation", "test"} <= set(splits):
            if fixed_splits is not None:
                raise UserError("The requested split leaves one subset empty. Unset split.own, or name fewer groups.")
            raise UserError(
                f"The {group_count} groups of images cannot be split so that training keeps every class. "
                "Add other images."
            )
        tables.append(
            pd.DataFrame({"replication": replication, "photo": image_names, "group": groups, "split": splits})
        )
    return pd.concat(tables, ignore_index=True)
