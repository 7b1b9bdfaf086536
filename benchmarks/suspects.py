"""Measure how well `weedrepro check` finds label errors: corrupt 5% of the labels, and report recall in its top 10%.

python benchmarks/suspects.py DATA_DIRECTORY
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from weedrepro.analysis.probe import score_label_errors
from weedrepro.commands.check import compute_crop_features, get_box_groups
from weedrepro.dataset.audit import audit_dataset, box_table
from weedrepro.dataset.reading import read_dataset
from weedrepro.settings import load_settings

SEEDS = range(10, 20)  # the probe's hyperparameters were tuned on seeds 0 to 2
CORRUPTED_FRACTION = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    audit_result = audit_dataset(read_dataset(parser.parse_args().data_directory))
    images = audit_result.data.photos
    with tempfile.TemporaryDirectory() as working_directory:
        features = compute_crop_features(images, load_settings("cpu"), Path(working_directory))
    groups = get_box_groups(audit_result)
    class_names, true_labels = np.unique(box_table(images)["class"], return_inverse=True)
    label_count = len(true_labels)
    corrupted_count = round(CORRUPTED_FRACTION * label_count)

    recalls = []
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        corrupted_indices = rng.choice(label_count, corrupted_count, replace=False)
        class_offsets = rng.integers(1, len(class_names), corrupted_count)  # nonzero, so that each label changes
        labels = true_labels.copy()
        labels[corrupted_indices] = (true_labels[corrupted_indices] + class_offsets) % len(class_names)
        label_error_scores = score_label_errors(features, list(class_names[labels]), groups).doubt
        top_indices = label_error_scores.nlargest(label_count // 10).index
        recalls.append(np.isin(corrupted_indices, top_indices).mean())
    print(
        f"{np.mean(recalls):.1%} of {corrupted_count} corrupted labels; "
        f"from {min(recalls):.1%} to {max(recalls):.1%} by seed"
    )


if __name__ == "__main__":
    main()
