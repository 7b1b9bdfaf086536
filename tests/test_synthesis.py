"""Site planning, class balance, blending and labeling."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from weedrepro.analysis.image_quality import list_site_size_warnings
from weedrepro.dataset.annotations import AnnotatedImage, compute_box_areas, compute_intersection_areas
from weedrepro.dataset.image_io import ImageFile
from weedrepro.dataset.sources import PAPER_CLASS_NAMES
from weedrepro.errors import UserError
from weedrepro.settings import load_settings
from weedrepro.stages.generation import plan_sites
from weedrepro.synthesis.balance import favour_rare
from weedrepro.synthesis.blending import edge_weights, gaussian_blend
from weedrepro.synthesis.labelling import colour_box, label_site
from weedrepro.synthesis.options import LabelOptions, SiteOptions
from weedrepro.synthesis.sites import SiteRegion, disc, list_site_sizes, place_sites, sample_free_position
from weedrepro.utils.io import read_csv

SOIL_RGB = (130, 100, 80)
LEAF_RGB = (60, 150, 50)
REGION = SiteRegion(100, 100, 128, 10)
WEED_XYXY = [120, 130, 210, 200]
COLOR_XYXY = [119, 129, 211, 201]  # the weed's box, dilated by one pixel
REGION_XYXY = [100, 100, 228, 228]


def assert_disjoint_and_inside(boxes_xyxy, image_wh):
    intersection_areas = compute_intersection_areas(boxes_xyxy, boxes_xyxy)
    assert (intersection_areas == np.diag(compute_box_areas(boxes_xyxy))).all()
    assert (boxes_xyxy >= 0).all()
    assert (boxes_xyxy[:, 2:] <= image_wh).all()


def create_mixed_images(sides_by_class, image_count=60, image_wh=(320, 240)):
    """Return images with one box each: maize at even indices, and the weeds of `sides_by_class` in turn at odd ones."""
    rng = np.random.default_rng(0)
    weeds = list(sides_by_class.items())
    images = []
    for index in range(image_count):
        class_name, side_px = weeds[index // 2 % len(weeds)] if index % 2 else ("maize", 30)
        x, y = rng.integers(np.subtract(image_wh, side_px) + 1)
        box = (x, y, x + side_px, y + side_px)
        images.append(AnnotatedImage(str(index), ImageFile("", Path()), image_wh, (box,), (class_name,)))
    return images


def run_plan_sites(directory, images, profile, *overrides):
    """Plan the sites of `images` into `directory`, with maize as the crop, and return the site table."""
    options = load_settings(profile, overrides=overrides).sites
    plan_sites(
        directory, images=images, excluded_classes=["maize"], options=options, sample_classes=favour_rare, seed=0
    )
    return read_csv(directory / "sites.csv")


def read_size_warnings(directory):
    return list_site_size_warnings(read_csv(directory / "site_sizes.csv"))


def render_weed_image(weed_xyxy):
    """Return an image of soil with a green rectangle at `weed_xyxy`, and one green speck inside `REGION`."""
    x0, y0, x1, y1 = weed_xyxy
    image_rgb = np.full((1024, 1024, 3), SOIL_RGB, np.uint8)
    image_rgb[y0:y1, x0:x1] = LEAF_RGB
    image_rgb[105, 105] = LEAF_RGB
    return image_rgb


@given(st.integers(0, 9999), st.integers(0, 12), st.sampled_from([(1024, 768), (256, 256), (240, 320)]))
def test_place_sites_avoids_plants_edges_and_other_sites(seed, plant_count, image_wh):
    rng = np.random.default_rng(seed)
    corners_xy = rng.uniform(0, 0.8, (plant_count, 2)) * image_wh
    plants_xyxy = np.hstack([corners_xy, corners_xy + rng.uniform(0.03, 0.2, (plant_count, 2)) * image_wh])
    regions = place_sites(plants_xyxy, plants_xyxy, image_wh, SiteOptions(), rng)
    sites_xyxy = np.array([region.padded_xyxy for region in regions])
    assert 1 <= len(regions) <= min(4, max(1, plant_count))
    assert not compute_intersection_areas(sites_xyxy, plants_xyxy).any()
    assert_disjoint_and_inside(sites_xyxy, image_wh)


@pytest.mark.parametrize(
    ("weed_sides", "expected_sides"), [([], [64]), ([20], [64]), ([120, 130, 400], [128, 256, 512]), ([900], [512])]
)
def test_list_site_sizes_follows_weed_sizes(weed_sides, expected_sides):
    weeds_xyxy = np.array([[0, 0, side, side] for side in weed_sides])
    assert list_site_sizes(weeds_xyxy, 64, 512) == expected_sides


@given(st.integers(0, 9999), st.integers(0, 8), st.integers(1, 30), st.integers(1, 20))
def test_sample_free_position_finds_a_position_if_any_exists(seed, plant_count, width, height):
    rng = np.random.default_rng(seed)
    corners_xy = rng.uniform(0, 25, (plant_count, 2))
    occupied_xyxy = np.hstack([corners_xy, corners_xy + rng.uniform(1, 12, (plant_count, 2))])
    all_xyxy = np.array([(x, y, x + width, y + height) for x in range(31 - width) for y in range(25 - height)])
    is_free = ~compute_intersection_areas(all_xyxy, occupied_xyxy).any(axis=1)
    free_positions = {(x, y) for x, y in all_xyxy[is_free, :2].tolist()}
    assert sample_free_position((width, height), (30, 24), occupied_xyxy, rng) in (free_positions or {None})


@pytest.mark.parametrize("profile", ["demo", "cpu", "gpu", "paper"])
def test_image_without_weeds_gets_sites_of_real_weed_size(tmp_path, profile):
    sites = run_plan_sites(tmp_path, create_mixed_images({"dock": 100}), profile)
    is_in_maize_image = sites["photo"].astype(int) % 2 == 0
    assert sites.loc[is_in_maize_image, "side_px"].median() == 100
    assert not read_size_warnings(tmp_path)


def test_sites_sized_by_reference_keep_class_sizes_and_none_is_dropped(tmp_path):
    sides_by_class = {"dock": 175, "rye": 60, "spurge": 12}
    images = create_mixed_images(sides_by_class, 300)
    sites = run_plan_sites(tmp_path, images, "cpu")
    assert sites.groupby("class")["side_px"].median().to_dict() == sides_by_class
    assert not read_size_warnings(tmp_path)
    assert len(sites) == len(images)  # each image requests one site
    for image_name, image_sites in sites.groupby("photo"):
        regions = [SiteRegion(*row) for row in image_sites[["x", "y", "side_px", "padding_px"]].to_numpy()]
        boxes_xyxy = np.array([*images[int(image_name)].boxes, *(region.padded_xyxy for region in regions)])
        assert len(regions) <= 4
        assert_disjoint_and_inside(boxes_xyxy, (320, 240))


@pytest.mark.parametrize(
    ("dock_side_px", "override", "expected_warning"),
    [
        (175, "sites.largest_px=128", "The sites of dock are 0.2 times the size of its real weeds"),
        (240, "sites.shrink=false", "No site was planned for dock"),
    ],
)
def test_class_with_small_or_no_sites_gets_a_warning(tmp_path, dock_side_px, override, expected_warning):
    run_plan_sites(tmp_path, create_mixed_images({"dock": dock_side_px, "rye": 20}), "cpu", override)
    (warning,) = read_size_warnings(tmp_path)
    assert warning.startswith(expected_warning)


def test_site_sized_by_reference_covers_a_plant_only_if_allowed(tmp_path):
    close_ups = create_mixed_images({"dock": 240}, image_wh=(240, 240))[1::2]
    with pytest.raises(UserError, match="sites.most_cover=0.5"):
        run_plan_sites(tmp_path, close_ups, "cpu", "sites.repaint=false")
    assert run_plan_sites(tmp_path, close_ups, "cpu")["repaints"].tolist() == [True] * 30
    assert run_plan_sites(tmp_path, close_ups, "cpu", "sites.most_cover=0.5")["side_px"].tolist() == [120] * 30


def test_place_sites_scales_lengths_with_the_image():
    weeds_xyxy = np.array([[0.0, 0, 8, 8]])
    (region,) = place_sites(weeds_xyxy, weeds_xyxy, (256, 256), SiteOptions(), np.random.default_rng(0))
    assert region.side_px == 16
    assert region.padding_px == 3


@pytest.mark.parametrize(("max_cover", "expected_sides"), [(0, []), (0.25, [256])])
def test_place_sites_covers_a_plant_only_if_allowed(max_cover, expected_sides):
    canopy_xyxy = np.array([[0.0, 0, 1024, 1024]])
    options = SiteOptions(most_cover=max_cover)
    regions = place_sites(canopy_xyxy, canopy_xyxy, (1024, 1024), options, np.random.default_rng(0))
    assert [region.side_px for region in regions] == expected_sides


@pytest.mark.parametrize(("site_count", "expected_fraction"), [(1, 0.9), (2, 0.7), (3, 2.3 / 3), (4, 0.7)])
def test_favour_rare_samples_half_of_the_sites_by_inverse_frequency(site_count, expected_fraction):
    rng = np.random.default_rng(0)
    class_counts = Counter()
    for _ in range(3000):
        class_counts.update(favour_rare(site_count, {"rare": 10, "common": 90}, rng))
    assert class_counts["rare"] / class_counts.total() == pytest.approx(expected_fraction, abs=0.02)


@given(st.integers(8, 90), st.integers(1, 10))
def test_gaussian_blend_mixes_only_near_the_mask_edge(side_px, padding_px):
    mask = np.pad(disc(side_px), padding_px)
    background, patch = np.random.default_rng(side_px).integers(0, 256, (2, *mask.shape, 3), np.uint8)
    blended = gaussian_blend(background, patch, mask, padding_px)
    radii_px = np.hypot(*(np.indices(mask.shape) - (len(mask) - 1) / 2))
    assert (blended == background)[radii_px > side_px / 2 + padding_px].all()
    assert (blended == patch)[radii_px < side_px / 2 - padding_px - 1].all()


def test_edge_weights_rise_gradually_across_the_padding():
    mask = np.pad(np.ones((64, 64), bool), 10)
    increments = np.diff(edge_weights(mask, 10)[42, :14])
    assert increments.min() > 0
    assert increments.max() < 0.11


def test_colour_box_ignores_specks_and_dilates_by_one_pixel():
    assert colour_box(render_weed_image(WEED_XYXY), REGION, LabelOptions()).tolist() == COLOR_XYXY


@pytest.mark.parametrize(
    ("weed_xyxy", "detected_boxes", "confidences", "expected_source", "expected_xyxy"),
    [
        (WEED_XYXY, [[122, 128, 208, 204]], [0.25], "detector", [122, 128, 208, 204]),
        (WEED_XYXY, [[122, 128, 208, 204]], [0.24], "colour", COLOR_XYXY),
        (WEED_XYXY, [[122, 128, 208, 204]], [0.10], "colour", COLOR_XYXY),
        (WEED_XYXY, [[122, 128, 208, 204]], [0.09], "replaced", REGION_XYXY),
        (WEED_XYXY, [[122, 132, 150, 160]], [0.90], "colour", COLOR_XYXY),  # confident, but of one leaf only
        (WEED_XYXY, [[122, 128, 300, 204]], [0.90], "replaced", REGION_XYXY),  # extends outside the site
        (WEED_XYXY, [], [], "replaced", REGION_XYXY),
        ([120, 130, 160, 170], [[120, 130, 160, 170]], [0.90], "replaced", REGION_XYXY),  # too few plant pixels
    ],
)
def test_label_site_selects_source_and_box(weed_xyxy, detected_boxes, confidences, expected_source, expected_xyxy):
    detected_xyxy = np.array(detected_boxes, float).reshape(-1, 4)
    label = label_site(render_weed_image(weed_xyxy), REGION, detected_xyxy, np.array(confidences), LabelOptions())
    assert label.source == expected_source
    assert label.box_xyxy.tolist() == expected_xyxy


@pytest.mark.parametrize("plant_px", [150, 350])  # the paper does not state the plant size
def test_paper_profile_plans_about_the_authors_site_counts(tmp_path, plant_px):
    """The authors have 12,164 sites: 3,303 Eclipta and 541 Lambsquarters. They publish three classes' box counts."""
    rng = np.random.default_rng(0)
    box_counts = dict.fromkeys(PAPER_CLASS_NAMES, 1507) | {"Eclipta": 223, "Goosegrass": 453, "Lambsquarters": 9777}
    shuffled_classes = iter(rng.permutation(list(Counter(box_counts).elements())).tolist())
    # The published means are 1.7 boxes per image in the first two seasons, and 9.4 in the last, whose plants are small.
    seasons = [(4968, 8352, plant_px), (1332, 12650, 110)]
    image_wh = (768, 1024)
    images = []
    for image_count, season_box_count, typical_px in seasons:
        image_weights = rng.dirichlet(np.full(image_count, 1.0))
        for box_count in 1 + rng.multinomial(season_box_count - image_count, image_weights):
            sizes_wh = (typical_px * rng.lognormal(0, 0.4, (box_count, 2)) / box_count**0.25).clip(10, 700)
            corners_xy = rng.uniform(0, image_wh - sizes_wh)
            boxes = np.hstack([corners_xy, corners_xy + sizes_wh]).tolist()
            classes = [next(shuffled_classes) for _ in range(box_count)]
            images.append(AnnotatedImage(str(len(images)), ImageFile("", tmp_path), image_wh, boxes, classes))

    site_counts = run_plan_sites(tmp_path, images, "paper")["class"].value_counts()
    assert site_counts.sum() == pytest.approx(12_000, rel=0.1)
    assert 4 < site_counts["Eclipta"] / site_counts["Lambsquarters"] < 9
