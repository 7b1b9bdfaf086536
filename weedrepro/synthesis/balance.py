"""Class-balanced sampling: the species of each site (paper §3.1), and image weights for oversampling."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

# (site_count, boxes_per_class, rng) -> one class name per site
ClassSampler = Callable[[int, Mapping[str, int], np.random.Generator], list[str]]


def favour_rare(site_count: int, boxes_per_class: Mapping[str, int], rng: np.random.Generator) -> list[str]:
    """Sample a class name for each of an image's `site_count` sites.

    Half of the sites, rounded up, are sampled by inverse frequency in `boxes_per_class`, and the others uniformly.
    """
    class_names = sorted(boxes_per_class)
    inverse_counts = 1 / np.array([boxes_per_class[class_name] for class_name in class_names])
    weighted_count = (site_count + 1) // 2
    weighted_indices = rng.choice(len(class_names), weighted_count, p=inverse_counts / inverse_counts.sum())
    uniform_indices = rng.choice(len(class_names), site_count - weighted_count)
    return [class_names[index] for index in (*weighted_indices, *uniform_indices)]


def compute_image_probabilities(classes_by_image: Sequence[Sequence[str]]) -> np.ndarray:
    """Return a sampling probability for each image, given the class names of its boxes in `classes_by_image`.

    The weight is 1 / sqrt(box count of the image's rarest class), as in LVIS's repeat factor sampling. An image with
    no box is weighted like the most frequent class.
    """
    box_counts = Counter(class_name for classes in classes_by_image for class_name in classes)
    max_count = max(box_counts.values(), default=1)
    rarest_counts = [
        min((box_counts[class_name] for class_name in classes), default=max_count) for classes in classes_by_image
    ]
    weights = np.array(rarest_counts) ** -0.5
    return weights / weights.sum()
