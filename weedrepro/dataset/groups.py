"""Group images that show the same plants, so that no split separates them.

Images are linked by their file names, by perceptual hashes, by overlapping views, and by the setting `split.groups`.
A group is a connected component of those links.
"""

import csv
import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
from PIL import ExifTags, Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from weedrepro.dataset.image_io import HASHES_PER_IMAGE, load_image
from weedrepro.dataset.readers.listing import SPLIT_NAME_PATTERN
from weedrepro.errors import UserError

NO_PAIRS = np.zeros((0, 2), int)
ROBOFLOW_SUFFIX_PATTERN = re.compile(r"(_(jpe?g|png|bmp|tiff?))?\.rf\.\w+$", re.IGNORECASE)
VIDEO_FRAME_PATTERN = re.compile(r"(.*?)[-_. ]*(?:frame|(?<=[-_.])(?:mp4|mov|avi|mkv))[-_. ]*\d+", re.IGNORECASE)

MAX_HAMMING_DISTANCE = 6  # bits of 64; the hashes of unrelated images differ in about 32
HASH_QUERY_BATCH_SIZE = 2048

MAX_CAPTURE_INTERVAL_SECONDS = 60
OVERLAP_WINDOW_SIZE = 4  # earlier images that each is compared with, which keeps the cost linear in the image count
OVERLAP_LONG_SIDE_PX = 320
MIN_INLIER_COUNT = 12  # matches that agree on one similarity transform; unrelated images have about 4


class OrbFeatures(NamedTuple):
    """The ORB keypoints of an image, and a descriptor for each."""

    points_xy: np.ndarray
    descriptors: np.ndarray


def parse_source_image_id(name: str) -> str:
    """Return the stem of the image from which Roboflow derived the image `name`, or `name` itself if it did not."""
    stem = PurePosixPath(name).stem
    return ROBOFLOW_SUFFIX_PATTERN.sub("", stem) if ROBOFLOW_SUFFIX_PATTERN.search(stem) else name


def parse_video_id(name: str) -> str:
    """Return the id of the video of which the image `name` is a frame, or its source image id if it is no frame."""
    path = PurePosixPath(name)
    match = VIDEO_FRAME_PATTERN.match(ROBOFLOW_SUFFIX_PATTERN.sub("", path.stem))
    if not match:
        return parse_source_image_id(name)
    if match[1]:
        return match[1]
    # The directory identifies frames without a prefix. One video may be spread over train/, valid/ and test/.
    directory = "/".join(part for part in path.parent.parts if not SPLIT_NAME_PATTERN.fullmatch(part.lower()))
    return f"{directory or '.'}/"


def find_near_duplicate_pairs(hashes: np.ndarray) -> np.ndarray:
    """Return enough index pairs to connect all images whose hashes are within MAX_HAMMING_DISTANCE.

    `hashes` has a row per image, from `compute_perceptual_hashes`. This is multi-index hashing: two hashes that differ
    in at most 7 bits have a 16-bit chunk that differs in at most one, so lookups by chunk avoid comparing all pairs.
    """
    unique_hashes, first_indices, inverse = np.unique(hashes.ravel(), return_index=True, return_inverse=True)
    image_of_hash = first_indices // HASHES_PER_IMAGE
    exact_pairs = np.c_[np.arange(hashes.size) // HASHES_PER_IMAGE, image_of_hash[inverse]]
    pair_arrays = [exact_pairs]
    queries = np.unique(inverse[::HASHES_PER_IMAGE])  # only the untransformed hash of each image is looked up
    query_batches = np.array_split(queries, math.ceil(len(queries) / HASH_QUERY_BATCH_SIZE))
    for shift in range(0, 64, 16):
        chunks = (unique_hashes >> np.uint64(shift)).astype(np.uint16).astype(int)
        order = np.argsort(chunks)
        bucket_starts = np.searchsorted(chunks[order], np.arange(2**16 + 1))
        for batch in query_batches:
            for flipped_bit in (0, *2 ** np.arange(16)):
                buckets = chunks[batch] ^ flipped_bit
                bucket_ends = bucket_starts[buckets + 1]
                bucket_sizes = bucket_ends - bucket_starts[buckets]
                # Pair each query with every hash in its bucket, by concatenating the buckets' index ranges.
                query_indices = np.repeat(batch, bucket_sizes)
                offsets = np.repeat(bucket_ends - bucket_sizes.cumsum(), bucket_sizes)
                candidate_indices = order[offsets + np.arange(bucket_sizes.sum())]
                distances = np.bitwise_count(unique_hashes[query_indices] ^ unique_hashes[candidate_indices])
                is_near = distances <= MAX_HAMMING_DISTANCE
                pair_arrays.append(image_of_hash[np.c_[query_indices[is_near], candidate_indices[is_near]]])
    pairs = np.concatenate(pair_arrays)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _read_capture_time(path: Path) -> float | None:
    """Return the EXIF capture time of `path` in seconds by the camera's clock, or None if it has no valid one."""
    with suppress(OSError, ValueError), Image.open(path) as image:
        timestamp = str(image.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal))
        return (datetime.strptime(timestamp[:19], "%Y:%m:%d %H:%M:%S") - datetime.min).total_seconds()
    return None


def _extract_orb_features(path: Path) -> OrbFeatures:
    """Return the ORB features of the image at `path`, downscaled to OVERLAP_LONG_SIDE_PX."""
    grayscale = np.array(load_image(path, OVERLAP_LONG_SIDE_PX).convert("L"))
    orb = cv2.ORB.create(700, edgeThreshold=15, patchSize=21, fastThreshold=5)
    keypoints, descriptors = orb.detectAndCompute(grayscale, None)
    return OrbFeatures(np.array([keypoint.pt for keypoint in keypoints], np.float32), descriptors)


def _has_overlap(first: OrbFeatures, second: OrbFeatures) -> bool:
    """Return whether one similarity transform maps at least MIN_INLIER_COUNT keypoints of `first` onto `second`."""
    if min(len(first.points_xy), len(second.points_xy)) < MIN_INLIER_COUNT:
        return False
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(first.descriptors, second.descriptors)
    first_xy = first.points_xy[[match.queryIdx for match in matches]]
    second_xy = second.points_xy[[match.trainIdx for match in matches]]
    # Static keypoints, such as those of a date stamp or a camera rig, are no evidence that the scenes overlap.
    has_moved = np.abs(first_xy - second_xy).max(axis=1) > 3
    if has_moved.sum() < MIN_INLIER_COUNT:
        return False
    transform, inliers = cv2.estimateAffinePartial2D(first_xy[has_moved], second_xy[has_moved], ransacReprojThreshold=3)
    if transform is None:
        return False
    scale_factor = np.hypot(*transform[0, :2])
    return 0.4 < scale_factor < 2.5 and inliers.sum() >= MIN_INLIER_COUNT


def find_overlapping_pairs(original_paths: Sequence[Path], resized_paths: Sequence[Path]) -> np.ndarray:
    """Return index pairs of images that were captured within MAX_CAPTURE_INTERVAL_SECONDS and whose views overlap.

    Capture times are read from `original_paths`, and pixels from the corresponding `resized_paths`.
    """
    capture_times = map(_read_capture_time, original_paths)
    timeline = sorted((time, index) for index, time in enumerate(capture_times) if time is not None)
    candidate_indices = set()
    for (earlier_time, earlier_index), (later_time, later_index) in pairwise(timeline):
        if later_time - earlier_time <= MAX_CAPTURE_INTERVAL_SECONDS:
            candidate_indices |= {earlier_index, later_index}

    window: deque[tuple[float, int, OrbFeatures]] = deque(maxlen=OVERLAP_WINDOW_SIZE)
    pairs = []
    for time, index in timeline:
        if index not in candidate_indices:
            continue
        features = _extract_orb_features(resized_paths[index])
        for earlier_time, earlier_index, earlier_features in window:
            if time - earlier_time <= MAX_CAPTURE_INTERVAL_SECONDS and _has_overlap(features, earlier_features):
                pairs.append((index, earlier_index))
        window.append((time, index, features))
    return np.array(pairs, int).reshape(-1, 2)


def _link_equal_keys(keys: Sequence[str]) -> np.ndarray:
    """Return, for each index of `keys`, the pair of that index and the first index with the same key."""
    first_index_by_key: dict[str, int] = {}
    return np.array([(index, first_index_by_key.setdefault(key, index)) for index, key in enumerate(keys)])


def _label_components(node_count: int, *edge_arrays: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `node_count` nodes. `edge_arrays` hold undirected index pairs."""
    rows, columns = np.concatenate(edge_arrays).T
    adjacency = coo_array((np.ones(len(rows), bool), (rows, columns)), (node_count, node_count))
    _, labels = connected_components(adjacency, directed=False)
    return labels


def find_links(
    names: Sequence[str],
    hashes: np.ndarray,
    custom_groups: Sequence[str] | None = None,
    overlapping_pairs: np.ndarray = NO_PAIRS,
) -> dict[str, np.ndarray]:
    """Return the index pairs of images that belong to one group, keyed by the reason as the user reads it.

    Args:
        names: The name of each image.
        hashes: The perceptual hashes of each image.
        custom_groups: The user-defined group of each image, from `load_custom_groups`.
        overlapping_pairs: The result of `find_overlapping_pairs`.
    """
    video_pairs = _link_equal_keys([parse_video_id(name) for name in names])
    return {
        "their file names identify them as frames of one video, or as derived from one image": video_pairs,
        "they are near-duplicates": find_near_duplicate_pairs(hashes),
        "they were captured moments apart, and their views overlap": overlapping_pairs,
        "split.groups joins them": _link_equal_keys(custom_groups) if custom_groups else NO_PAIRS,
    }


def assign_groups(
    links: Mapping[str, np.ndarray], names: Sequence[str], custom_groups: Sequence[str] | None = None
) -> list[str]:
    """Return the group of each image in `names`: its connected component in `links`, the result of `find_links`.

    A group is named after the alphabetically first of its `custom_groups`, or else of its video ids.
    """
    components = _label_components(len(names), *links.values())
    candidate_names = custom_groups or [parse_video_id(name) for name in names]
    group_names: dict[int, str] = {}
    for component, candidate_name in sorted(zip(components, candidate_names, strict=True)):
        group_names.setdefault(component, candidate_name)
    return [group_names[component] for component in components]


def find_groups(
    names: Sequence[str],
    hashes: np.ndarray,
    custom_groups: Sequence[str] | None = None,
    overlapping_pairs: np.ndarray = NO_PAIRS,
) -> list[str]:
    """Return the group of each image in `names`. The parameters are those of `find_links`."""
    return assign_groups(find_links(names, hashes, custom_groups, overlapping_pairs), names, custom_groups)


def explain_groups(links: Mapping[str, np.ndarray], groups: Sequence[str]) -> dict[str, str]:
    """Return the reasons in `links` that hold each multi-image group together. `groups` has each image's group."""
    reasons_by_group = defaultdict(list)
    for reason, pairs in links.items():
        for group in {groups[first] for first, second in pairs if first != second}:
            reasons_by_group[group].append(reason)
    return {group: "; ".join(reasons) for group, reasons in reasons_by_group.items()}


def flag_duplicates(names: Sequence[str], hashes: np.ndarray, splits: Sequence[str] | None = None) -> list[bool]:
    """Return, for each image in `names`, whether it is a plain or augmented copy of an earlier image.

    With `splits`, only an earlier image of the same split counts. Two frames of one video are not duplicates,
    however similar their `hashes`.
    """
    video_ids = np.array([parse_video_id(name) for name in names])
    similar_pairs = find_near_duplicate_pairs(hashes)
    is_across_videos = video_ids[similar_pairs[:, 0]] != video_ids[similar_pairs[:, 1]]
    same_source_pairs = _link_equal_keys([parse_source_image_id(name) for name in names])
    components = _label_components(len(names), similar_pairs[is_across_videos], same_source_pairs)
    keys = [f"{component} {split}" for component, split in zip(components, splits or [""] * len(names), strict=True)]
    return [bool(index != first_index) for index, first_index in _link_equal_keys(keys)]


def load_custom_groups(names: Sequence[str], source: str) -> list[str] | None:
    """Return the user-defined group of each image in `names`, or None if `source` is empty.

    `source` is the setting `split.groups`: the path of a CSV file with the columns `photo,group`, or a regular
    expression whose first capture group names the group. An image that it does not cover is a group by itself.
    """
    if not source:
        return None
    if not source.lower().endswith(".csv"):
        return _match_group_pattern(names, source)
    group_by_image = _read_group_csv(source)
    unknown_names = group_by_image.keys() - {*names, *(PurePosixPath(name).name for name in names)}
    if unknown_names:
        raise UserError(
            f"{source} lists {min(unknown_names)}, which is not a labeled image. Image names look like {names[0]}."
        )
    return [group_by_image.get(name) or group_by_image.get(PurePosixPath(name).name, name) for name in names]


def _match_group_pattern(names: Sequence[str], pattern: str) -> list[str]:
    """Return what `pattern` captures in each of `names`: its first group, else the whole match, else the name."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise UserError(f"split.groups is neither a .csv file nor a regular expression: {error}.") from error
    matches = [regex.search(name) for name in names]
    if not any(matches):
        raise UserError(f"split.groups: the pattern {pattern} matches no image. Image names look like {names[0]}.")
    capture_index = 1 if regex.groups else 0
    captures = [match[capture_index] if match else None for match in matches]
    return [capture or name for capture, name in zip(captures, names, strict=True)]


def _read_group_csv(path: str) -> dict[str, str]:
    """Return the normalized group name of each image that the CSV file `path` lists. The delimiter is detected."""
    try:
        table = pd.read_csv(path, sep=None, engine="python", dtype=str, keep_default_na=False, encoding="utf-8-sig")
        table = table.rename(columns=lambda name: name.strip().lower())[["photo", "group"]].fillna("")
    except KeyError:
        raise UserError(f"The first row of {path} must name the columns photo and group.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise UserError(f"Cannot read {path} ({error}). It must be a UTF-8 CSV with the header photo,group.") from error
    group_by_image: dict[str, str] = {}
    for raw_name, raw_group in table.itertuples(index=False):
        name = raw_name.strip().replace("\\", "/")
        group = " ".join(raw_group.split()).casefold()
        if name and group and group_by_image.setdefault(name, group) != group:
            raise UserError(f"{path} puts {name} in two groups. Keep one row for it.")
    if not group_by_image:
        raise UserError(f"{path} assigns no image to a group.")
    return group_by_image
