"""Grouping related images, and splitting the groups."""

from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import imagehash
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageOps

from weedrepro.dataset.annotations import AnnotatedImage
from weedrepro.dataset.groups import (
    find_groups,
    find_near_duplicate_pairs,
    find_overlapping_pairs,
    flag_duplicates,
    load_custom_groups,
    parse_video_id,
)
from weedrepro.dataset.image_io import ImageFile, compute_perceptual_hashes
from weedrepro.dataset.simulated.field import FIELD_SPECIES, render_field_image
from weedrepro.dataset.splits import SplitOptions, split_images
from weedrepro.errors import UserError


def build_image(name, classes):
    """Return an AnnotatedImage without a file, with one box for each of `classes`."""
    return AnnotatedImage(name, ImageFile("", Path()), (9, 9), ((0, 0, 1, 1),) * len(classes), tuple(classes))


def sample_images(count, seed, class_probabilities=(0.7, 0.2, 0.1)):
    """Return `count` images with three boxes each, of the classes a, b and c with `class_probabilities`."""
    rng = np.random.default_rng(seed)
    return [build_image(f"{index}.jpg", rng.choice(list("abc"), 3, p=class_probabilities)) for index in range(count)]


def build_groups(image_count, group_size=1):
    return [f"g{index // group_size}" for index in range(image_count)]


def sample_hashes(image_count):
    """Return the perceptual hashes of `image_count` unrelated images."""
    return np.random.default_rng(0).integers(0, 2**64, (image_count, 8), np.uint64)


@cache
def render_image(seed, species_count=5):
    species = list(FIELD_SPECIES.values())[:species_count]
    image_rgb, _ = render_field_image(species, np.random.default_rng(seed))
    return Image.fromarray(image_rgb)


def join_boxes(splits, images):
    """Return `splits` with a row for each box of `images`, and its class."""
    boxes = pd.DataFrame({"photo": image.name, "class": class_name} for image in images for class_name in image.classes)
    return splits.merge(boxes)


@given(st.integers(0, 999), st.sampled_from([1, 4, 10]))
def test_split_images_keeps_groups_intact_and_reaches_min_boxes(seed, group_size):
    images = sample_images(400, seed)
    splits = split_images(images, build_groups(400, group_size), SplitOptions(), 2, seed)
    assert splits.groupby(["replication", "group"]).split.nunique().max() == 1
    boxes = join_boxes(splits, images)
    assert pd.crosstab([boxes.replication, boxes.split], boxes["class"]).min().min() >= 15
    assert splits[splits.split == "test"].photo.is_unique


@pytest.mark.parametrize(
    ("seed", "group_size"),
    [
        *product(range(5), [1, 3]),
        pytest.param(123, 3, marks=pytest.mark.xfail(reason="MIN_TRAIN_FRACTION is a soft constraint: 69.75% remain")),
    ],
)
def test_folds_test_every_group_once_per_repeat_and_are_stratified(seed, group_size):
    images = sample_images(180, seed, (0.75, 0.2, 0.05))
    groups = build_groups(180, group_size)
    options = SplitOptions(folds=True)
    splits = split_images(images, groups, options, 10, seed)
    test_rows = splits[splits.split == "test"]
    for _, repeat_rows in test_rows.groupby((test_rows.replication - 1) // 5):
        assert sorted(repeat_rows.photo) == sorted(image.name for image in images)
    assert test_rows.groupby("replication").photo.agg(frozenset).nunique() == 10
    assert splits.groupby(["replication", "group"]).split.nunique().max() == 1
    boxes = join_boxes(splits, images)
    fractions = pd.crosstab([boxes.replication, boxes["class"]], boxes.split, normalize="index")
    assert fractions.train.min() >= 0.7
    assert fractions.test.between(0.12, 0.28).all()
    assert splits[splits.replication <= 3].equals(split_images(images, groups, options, 3, seed))


@pytest.mark.parametrize("group_count", [3, 4, 6, 11])
def test_folds_test_each_of_a_few_unequal_groups_and_leave_no_split_empty(group_count):
    groups = [f"g{group}" for group in range(group_count) for _ in range(2 + group**2)]
    splits = split_images(sample_images(len(groups), 0), groups, SplitOptions(folds=True), 5, 0)
    first_repeat = splits[(splits.split == "test") & (splits.replication <= group_count)]
    assert len(first_repeat) == first_repeat.photo.nunique() == len(groups)
    assert (splits.groupby("replication").split.nunique() == 3).all()


def test_test_groups_take_precedence_over_folds():
    groups = [f"g{index % 8}" for index in range(80)]
    splits = split_images(sample_images(80, 0), groups, SplitOptions(folds=True, test_groups=("g1", "g2")), 3, 0)
    assert splits[splits.split == "test"].groupby("replication").group.agg(set).tolist() == [{"g1", "g2"}] * 3


def test_split_images_matches_the_requested_fractions_on_a_large_dataset():
    splits = split_images(sample_images(2000, 0), build_groups(2000), SplitOptions(), 3, 0)
    fractions = pd.crosstab(splits.replication, splits.split, normalize="index")[["train", "validation", "test"]]
    assert np.abs(fractions - [0.75, 0.05, 0.20]).max().max() < 0.01


def test_adding_replications_does_not_change_earlier_splits():
    images = sample_images(100, 1)
    groups = [str(index) for index in range(100)]
    options = SplitOptions(min_boxes=3)
    splits = split_images(images, groups, options, 7, 0)
    assert splits[splits.replication <= 2].equals(split_images(images, groups, options, 2, 0))
    assert splits[splits.split == "test"].groupby("replication").size().between(15, 25).all()


def test_split_images_keeps_a_class_with_one_box_in_training():
    images = [*sample_images(30, 0, (0.5, 0.5, 0)), build_image("rare.jpg", ["c"])]
    splits = split_images(images, [image.name for image in images], SplitOptions(), 5, 0)
    assert set(splits.split[splits.photo == "rare.jpg"]) == {"train"}


def test_split_images_rejects_fewer_than_three_groups():
    with pytest.raises(UserError, match="only 2 group"):
        split_images(sample_images(20, 0), ["x", "y"] * 10, SplitOptions(), 1, 0)


def test_held_out_splits_keep_one_image_of_each_set_of_duplicates():
    names = [f"IMG{index // 3}_jpg.rf.{index:03}.jpg" for index in range(120)]
    images = [replace(image, name=name) for image, name in zip(sample_images(120, 0), names, strict=True)]
    hashes = sample_hashes(120)
    groups = find_groups(names, hashes)
    splits = split_images(images, groups, SplitOptions(min_boxes=2), 1, 0, flag_duplicates(names, hashes))
    expected = {("train",) * 3, ("test", "unused", "unused"), ("validation", "unused", "unused")}
    assert set(splits.groupby("group").split.agg(tuple)) == expected


@pytest.mark.parametrize(
    ("predefined", "expected"),
    [
        ("train train train train validation validation test", "train train unused unused validation unused test"),
        ("train train train train train validation validation", "validation train train unused train test test"),
    ],
)
def test_predefined_splits_mark_leaked_images_as_unused(predefined, expected):
    images = [build_image(f"{index}.jpg", ["a"] * 3) for index in range(7)]
    splits = split_images(
        images, list("abcdcdd"), SplitOptions(min_boxes=1), 1, 0, predefined_splits=predefined.split()
    )
    assert splits.split.tolist()[2:] == expected.split()[2:]
    # The first two images are interchangeable.
    assert sorted(splits.split[:2]) == sorted(expected.split()[:2])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train/2023-GX01_frame160_jpg.rf.14bb7a.jpg", "2023-GX01"),
        ("row3_mp4-0012_jpg.rf.ab12.jpg", "row3"),
        ("north/frame_000012.PNG", "north/"),
        ("train/images/frame_000012_jpg.rf.ab12.jpg", "images/"),
        ("valid/images/frame_000013_jpg.rf.cd34.jpg", "images/"),
        ("valid/IMG_0042_JPG.rf.ab12.jpg", "IMG_0042"),
        ("a/IMG_0042.jpg", "a/IMG_0042.jpg"),
        ("a/remove12.jpg", "a/remove12.jpg"),
    ],
)
def test_parse_video_id(name, expected):
    assert parse_video_id(name) == expected


def test_find_groups_joins_resized_rotated_and_flipped_copies_only():
    images = [render_image(seed) for seed in range(20)]
    images += [images[0].resize((150, 150)), images[1].rotate(90), ImageOps.mirror(images[2])]
    names = [f"{index:02}.jpg" for index in range(len(images))]
    hashes = np.array([compute_perceptual_hashes(image) for image in images])
    assert find_groups(names, hashes) == names[:20] + names[:3]


def test_compute_perceptual_hashes_matches_imagehash():
    image = render_image(0, species_count=3).resize((32, 32))
    variants = [image, *map(image.transpose, Image.Transpose)]
    expected = [int(str(imagehash.phash(variant)), 16) for variant in variants]
    actual = compute_perceptual_hashes(image).tolist()
    assert actual[0] == expected[0]
    assert set(actual) == set(expected)


@given(st.integers(0, 9999), st.integers(0, 9))
def test_find_near_duplicate_pairs_finds_exactly_the_pairs_within_6_bits(seed, distance):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(0, 2**64, (50, 8), np.uint64)
    flipped_bits = sum(1 << int(bit) for bit in rng.choice(64, distance, replace=False))
    hashes[40, 0] = hashes[3, 5] ^ np.uint64(flipped_bits)
    expected = {frozenset((3, 40))} if distance <= 6 else set()
    assert {frozenset(pair) for pair in find_near_duplicate_pairs(hashes).tolist()} == expected


def test_flag_duplicates_ignores_similar_frames_of_one_video():
    names = ["v_frame1.jpg", "v_frame2.jpg", "a.jpg", "b.jpg"]
    assert flag_duplicates(names, sample_hashes(2)[[0, 0, 1, 1]]) == [False, False, False, True]


def test_custom_groups_are_merged_with_detected_groups(tmp_path):
    names = ["a/p1_x.jpg", "b/p1_y.jpg", "b/p2_x.jpg", "copy.jpg", "other.jpg"]
    hashes = sample_hashes(4)[[0, 1, 2, 2, 3]]
    csv_path = tmp_path / "groups.csv"
    csv_path.write_bytes("\ufeffPhoto;Group\r\na\\p1_x.jpg;P1\xa0\r\np1_y.jpg;p1\r\nb/p2_x.jpg;p2\r\n".encode())
    for source in (str(csv_path), r"(p\d)_"):
        groups = find_groups(names, hashes, load_custom_groups(names, source))
        assert groups == ["p1", "p1", "copy.jpg", "copy.jpg", "other.jpg"]
    with pytest.raises(UserError, match="lists a/p1_x.jpg, which is not a labeled image"):
        load_custom_groups(names[1:], str(csv_path))
    with pytest.raises(UserError, match="matches no image"):
        load_custom_groups(names, "plot")


@pytest.mark.parametrize("color", ["black", "white", "gray"])
def test_uniform_borders_neither_create_nor_hide_duplicates(color):
    letterboxed = [ImageOps.pad(render_image(seed).resize((96, 54)), (400, 400), color=color) for seed in range(8)]
    framed = [ImageOps.expand(render_image(seed).resize((96, 96)), 100, color) for seed in range(8, 16)]
    hashes = np.array([compute_perceptual_hashes(image) for image in (*letterboxed, *framed, render_image(8))])
    groups = find_groups([str(index) for index in range(17)], hashes)
    assert len(set(groups)) == 16
    assert groups[8] == groups[16]


def test_find_overlapping_pairs_requires_close_capture_times_and_a_common_scene(tmp_path):
    def write_view(scene_seed, offset_px, seconds):
        """Write a date-stamped view of a scene, shifted by `offset_px` and captured at `seconds`. Return its path."""
        exif = Image.Exif()
        timestamp = f"2024:06:01 10:{seconds // 60:02}:{seconds % 60:02}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = timestamp
        scene = render_image(scene_seed).resize((400, 400)).rotate(offset_px / 5)
        view = scene.crop((offset_px, offset_px, offset_px + 300, offset_px + 300))
        ImageDraw.Draw(view).text((20, 260), "2024-06-01 plot A", "orange", font_size=24)
        path = tmp_path / f"{seconds}.jpg"
        view.save(path, exif=exif)
        return path

    views = [(0, 0, 0), (1, 0, 5), (0, 70, 12), (2, 0, 20), (3, 0, 25), (3, 60, 31), (2, 60, 600), (4, 0, 605)]
    paths = [write_view(*view) for view in views]
    assert find_overlapping_pairs(paths, paths).tolist() == [[2, 0], [5, 4]]
