"""The control arms, the arm `fresh_paste`, label error and the recommendation."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pipeline_fixtures import generate_and_label

from weedrepro.analysis.comparisons import choose_arm, decompose_gains
from weedrepro.analysis.detection_errors import measure_labels
from weedrepro.analysis.inference import Design
from weedrepro.dataset.annotations import AnnotatedImage, Sample, compute_box_areas, list_instances
from weedrepro.dataset.image_io import ImageFile, resize_image
from weedrepro.errors import UserError
from weedrepro.stages.arms import build_training_set, resolve_arms
from weedrepro.stages.dataset import all_photos, photos_of, splits
from weedrepro.stages.generation import load_sites
from weedrepro.synthesis.options import LabelOptions, OnlinePasteOptions
from weedrepro.synthesis.pasting import InstanceBank, paste_instances

BACKGROUND_RGB = (90, 90, 90)
CLASS_COLORS = {"green": (20, 200, 20), "red": (200, 20, 20)}


@pytest.fixture(scope="module")
def triangle_images(tmp_path_factory):
    """For each class in `CLASS_COLORS`, an image of 128 by 96 px with one triangle of 24 px in that color."""
    directory = tmp_path_factory.mktemp("triangles")
    images = {}
    for class_name, color in CLASS_COLORS.items():
        image_rgb = np.full((96, 128, 3), BACKGROUND_RGB, np.uint8)
        image_rgb[30:54, 40:64][np.tri(24, dtype=bool)] = color
        path = directory / f"{class_name}.png"
        Image.fromarray(image_rgb).save(path)
        file = ImageFile.from_path(path)
        images[class_name] = AnnotatedImage(path.name, file, (128, 96), ((40, 30, 64, 54),), (class_name,))
    return images


def create_black_sample(boxes_xyxy=()):
    """Return a black image of 128 by 96 px with `boxes_xyxy` of the class "soy"."""
    boxes = np.array(boxes_xyxy, float).reshape(-1, 4)
    return Sample(np.zeros((96, 128, 3), np.uint8), boxes, ("soy",) * len(boxes))


def paste_on_black(bank, seed, existing_xyxy=()):
    """Paste instances of `bank` into a black sample with the boxes `existing_xyxy`. Assert that it is not mutated."""
    sample = create_black_sample(existing_xyxy)
    pasted_sample = paste_instances(sample, np.random.default_rng(seed), bank=bank, options=OnlinePasteOptions())
    assert not sample.image.any()
    return Sample(*pasted_sample)


@given(st.integers(0, 2**31), st.integers(1, 128), st.integers(1, 96))
def test_pasted_instance_keeps_its_pixels_and_class_and_occludes_nothing(triangle_images, seed, width, height):
    bank = InstanceBank({class_name: list_instances([image]) for class_name, image in triangle_images.items()})
    image_rgb, boxes_xyxy, classes = paste_on_black(bank, seed, [[0, 0, width, height]])
    assert boxes_xyxy[0].tolist() == [0, 0, width, height]
    assert not image_rgb[:height, :width].any()

    pasted_xyxy = boxes_xyxy[1:]
    for (x0, y0, x1, y1), class_name in zip(pasted_xyxy.astype(int), classes[1:], strict=True):
        assert 12 <= x1 - x0 == y1 - y0 <= 24
        expected_crop = resize_image(bank.instances_by_class[class_name][0].crop(), (x1 - x0, y1 - y0))
        assert np.array_equal(image_rgb[y0:y1, x0:x1], expected_crop)
    pasted_areas = compute_box_areas(pasted_xyxy)
    assert image_rgb.any(axis=2).sum() == pasted_areas.sum()
    if max(128 - width, 96 - height) >= 24 and len(pasted_areas):
        assert pasted_areas[0] == 24 * 24  # an instance that fits is not downscaled


def test_rare_class_is_pasted_as_often_as_a_common_class(triangle_images):
    common_instances = list_instances([triangle_images["green"]] * 50)
    bank = InstanceBank({"green": common_instances, "red": list_instances([triangle_images["red"]])})
    class_counts = Counter(name for seed in range(100) for name in paste_on_black(bank, seed).classes)
    assert class_counts.total() > 300
    assert class_counts["red"] / class_counts.total() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("occupied_side_px", [30, 60, 75])
def test_large_class_is_pasted_as_often_as_a_small_class(triangle_images, occupied_side_px):
    """The larger the box that an image already has, the less often a large instance fits."""
    large_image = replace(triangle_images["green"], boxes=((0, 0, 80, 80),))
    small_image = replace(triangle_images["red"], boxes=((0, 0, 12, 12),))
    corners = np.random.default_rng(0).integers([128 - occupied_side_px, 96 - occupied_side_px], size=(40, 2))
    images = [replace(large_image, boxes=((*corner, *(corner + occupied_side_px)),)) for corner in corners]
    bank = InstanceBank({"green": list_instances([large_image]), "red": list_instances([small_image])}, images)

    samples = [paste_on_black(bank, seed, images[seed % len(images)].boxes) for seed in range(600)]
    classes = np.concatenate([sample.classes for sample in samples])
    areas = np.concatenate([compute_box_areas(sample.boxes_xyxy) for sample in samples])
    assert 2 / 3 < (classes == "green").sum() / (classes == "red").sum() < 3 / 2
    assert areas[classes == "green"].min() >= 40 * 40


def test_final_epochs_paste_at_most_class_count_instances(prepare_toy_run, triangle_images):
    def count_max_pasted(transform):
        return max(len(transform(create_black_sample(), np.random.default_rng(seed))[2]) for seed in range(50))

    images = [replace(image, boxes=((40, 30, 48, 38),)) for image in triangle_images.values()]
    training_set = build_training_set(prepare_toy_run("arms=fresh_paste"), "fresh_paste", 1, images)
    assert count_max_pasted(training_set.each_step) == 8
    assert count_max_pasted(training_set.last_steps) == len(CLASS_COLORS)


@pytest.mark.parametrize("arm", ["real", "oversample", "matched_paste", "fresh_paste"])
def test_final_training_set_includes_held_out_images(prepare_toy_run, arm):
    run = prepare_toy_run(f"arms={arm}")
    training_set = build_training_set(run, arm, 1, all_photos(run))
    loaded_boxes = set()
    for seed, image in enumerate(training_set.photos * 20):
        _, boxes_xyxy, _ = training_set.load(image, seed)
        loaded_boxes.update(map(tuple, boxes_xyxy.tolist()))
    assert {box for image in photos_of(run, 1, "test") for box in image.boxes} <= loaded_boxes


def test_matched_paste_uses_the_planned_sites_with_or_without_a_synthetic_arm(prepare_toy_run):
    run = prepare_toy_run()
    generate_and_label(run)
    images = build_training_set(run, "matched_paste").photos
    pasted_instances = [
        instance for image in images for instance in list_instances([image])[len(image.boxes) - len(image.overlays) :]
    ]
    for instance, site in zip(pasted_instances, load_sites(run, 1), strict=True):
        assert instance.photo == site.photo.name
        assert instance.class_name == site.reference.class_name
        margins_px = np.subtract(instance.box, site.square.inner_xyxy) * [1, 1, -1, -1]
        assert (margins_px >= 0).all()
    assert build_training_set(prepare_toy_run("arms=matched_paste"), "matched_paste").photos == images


def test_oversampling_favors_the_rarest_class_in_the_same_number_of_steps(prepare_toy_run):
    run = prepare_toy_run("arms=oversample")
    images = photos_of(run, 1, "train")
    training_set = build_training_set(run, "oversample")
    assert training_set.photos == images

    real_classes = pd.Series([name for image in images for name in image.classes])
    sampled_classes = pd.Series([name for seed in range(2000) for name in training_set.load(images[0], seed)[2]])
    rarest_class = real_classes.value_counts().index[-1]
    assert (sampled_classes == rarest_class).mean() > 1.2 * (real_classes == rarest_class).mean()


def test_fresh_paste_samples_only_training_instances(prepare_toy_run):
    run = prepare_toy_run("arms=fresh_paste")
    bank = build_training_set(run, "fresh_paste").each_step.keywords["bank"]
    source_ids = {instance.photo for instances in bank.instances_by_class.values() for instance in instances}
    assert source_ids
    assert source_ids <= {image.name for image in photos_of(run, 1, "train")}


def test_extra_backgrounds_are_used_unless_they_duplicate_the_data(prepare_toy_run, tmp_path):
    backgrounds_directory = tmp_path / "backgrounds"
    backgrounds_directory.mkdir()
    run = prepare_toy_run("arms=fresh_paste", "fresh_paste.backgrounds=backgrounds", "fresh_paste.background_share=1")
    with pytest.raises(UserError, match="contains no image"):
        build_training_set(run, "fresh_paste")

    Image.new("RGB", (400, 300), (0, 0, 250)).save(backgrounds_directory / "blue.png")
    training_set = build_training_set(run, "fresh_paste")
    samples = [Sample(*training_set.load(training_set.photos[0], seed)) for seed in range(3)]
    sample = max(samples, key=lambda sample: len(sample.classes))
    assert sample.image.shape == (96, 128, 3)
    assert np.median(sample.image[..., 2]) > 240
    assert len(sample.boxes_xyxy) > 0

    flipped_test_rgb = photos_of(run, 1, "test")[0].read()[::-1]
    Image.fromarray(flipped_test_rgb).save(backgrounds_directory / "leak.png")
    with pytest.raises(UserError, match="leak.png is a near-duplicate"):
        build_training_set(run, "fresh_paste")


def test_named_groups_are_held_out_in_every_replication(prepare_toy_run):
    groups = splits(prepare_toy_run()).group.unique()
    run = prepare_toy_run(
        "replications=2", f"split.test_groups={groups[0]},{groups[1]}", f"split.validation_groups={groups[2]}"
    )
    assert splits(run).query("split != 'train'").split.tolist() == ["test", "test", "validation"] * 2
    with pytest.raises(UserError, match="no group 'nowhere'"):
        prepare_toy_run("split.test_groups=nowhere")


def test_measure_labels_on_a_known_detection(triangle_images, tmp_path):
    detections_csv = "photo,class,confidence,x0,y0,x1,y1\ngreen.png,red,0.3,40,30,64,48"
    (tmp_path / "detections.csv").write_text(detections_csv, encoding="utf-8")
    options = {"green": LabelOptions(least_saturation=40)}
    images = [triangle_images["green"]]
    measure_labels(tmp_path, images=images, detections_directory=tmp_path, options=options, padding_px=10)
    table = pd.read_csv(tmp_path / "label_error.csv", index_col=["trust_above", "replace_below"])
    assert table.loc[0.25, 0.1].tolist() == [85.2, 75, 75, 0, 100, 1]  # the color box is dilated by 1 px
    assert table.final_iou[0.5, 0.1] == 85.2
    assert table.replaced[0.5, 0.5] == 100


def create_score_table(**scores_by_arm):
    """Return a table of mAP@50:95 from each arm's list of scores, which has one entry per replication."""
    rows = [
        (replication, arm, "all", score)
        for arm, scores in scores_by_arm.items()
        for replication, score in enumerate(scores, 1)
    ]
    return pd.DataFrame(rows, columns=["replication", "arm", "class", "ap50_95"])


@pytest.mark.parametrize(
    ("real_scores", "costly_scores", "costly_seconds", "expected_arm"),
    [
        ([60], [5], 100, "real"),
        ([5], [60], 900, "costly"),
        ([50, 52, 48], [51, 52, 49], 110, "costly"),  # a higher mean at a similar cost
        ([50, 52, 48], [51, 52, 49], 900, "real"),  # non-inferior, and much cheaper
        ([50, 52, 48], [51, 53.01, 49], 900, "costly"),  # a small but significant gain
        ([50, 52, 48], [58, 50, 49], 900, "costly"),  # not significant, but above the minimum effect size
        ([50, 10, 10], [45], 100, "real"),  # `costly` lacks the replications with low scores
    ],
)
def test_choose_arm_ranks_by_score_and_then_by_cost(real_scores, costly_scores, costly_seconds, expected_arm):
    scores = create_score_table(real=real_scores, costly=costly_scores)
    costs = pd.Series({"real": 100, "costly": costly_seconds})
    assert choose_arm(scores, costs, Design(np.eye(len(real_scores))), 1.26) == expected_arm


def test_choose_arm_never_prefers_an_arm_below_real_for_its_timing():
    scores = create_score_table(real=[27.1], generated=[27.3], pasted=[26.2])
    costs = pd.Series({"real": 900, "generated": 4000, "pasted": 500})
    assert choose_arm(scores, costs, Design(np.eye(1)), 1.26) == "real"


def test_ablation_steps_sum_to_the_gain_of_the_synthetic_arm():
    scores = create_score_table(real=[1, 2], oversample=[2, 4], matched_paste=[5, 5], synthetic_a=[4, 5])
    components_by_arm = {name: arm.adds for name, (arm, _) in resolve_arms(scores.arm).items()}
    steps = decompose_gains(scores, components_by_arm, Design(np.eye(2)))
    assert steps.set_index("step").gain.to_dict() == {"rebalancing": 1.5, "placement": 2, "generation": -0.5}
