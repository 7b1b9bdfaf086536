"""Which classes are inserted, which sites get a label, and which sites `matched_paste` uses."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from pipeline_fixtures import SYNTHETIC_ARM, edit_annotations, generate_and_label

from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage, list_instances
from weedrepro.dataset.audit import describe
from weedrepro.dataset.image_io import ImageFile
from weedrepro.settings import load_settings, update_settings
from weedrepro.stages.arms import build_training_set, find_arm
from weedrepro.stages.autolabel import label_all, label_sites, resolve_label_options
from weedrepro.stages.dataset import read_data, resolve_excluded_classes
from weedrepro.stages.detection import get_results_by_arm, train_all
from weedrepro.stages.painting import Site
from weedrepro.stages.run_state import Run
from weedrepro.synthesis.labelling import Label, label_site
from weedrepro.synthesis.sites import SiteRegion, disc
from weedrepro.utils.io import read_csv

SOY_CLASSES = ("caruru_weed", "grassy_weed", "soy_plant")
SOIL_RGB = (120, 90, 70)
MOSS_RGB = (70, 110, 50)
GREEN_RGB = (60, 170, 50)
PURPLE_RGB = (120, 40, 130)
PLANT_SIDE_PX = 64
REAL_PLANT_XYXY = (40, 40, 104, 104)
SITE_REGION = SiteRegion(150, 150, PLANT_SIDE_PX, 3)


def list_excluded_classes(directory, settings, class_names):
    """Return the classes that `settings` exclude from a data set with one box of each of `class_names`."""
    image = AnnotatedImage("a", None, (9, 9), ((0, 0, 1, 1),) * len(class_names), class_names)
    return resolve_excluded_classes(Run(settings, directory, directory), [image])


@pytest.mark.parametrize("profile", ["demo", "cpu", "gpu", "paper"])
def test_published_crop_class_is_excluded_by_default(tmp_path, profile):
    assert list_excluded_classes(tmp_path, load_settings(profile, "my_copy"), SOY_CLASSES) == ["soy_plant"]


@pytest.mark.parametrize(
    ("overrides", "class_names", "expected"),
    [
        (["leave_out="], SOY_CLASSES, []),
        (["leave_out=grassy_weed"], SOY_CLASSES, ["grassy_weed"]),
        (["leave_out+=grassy_weed"], SOY_CLASSES, ["grassy_weed", "soy_plant"]),
        (["classes.soy_plant=soy"], ("caruru_weed", "grassy_weed", "soy"), ["soy"]),
        (["classes.caruru_weed=weed", "classes.grassy_weed=weed"], ("soy_plant", "weed"), ["soy_plant"]),
        (["classes.soy_plant=grassy_weed"], SOY_CLASSES[:2], []),
        (["classes.soy_plant="], SOY_CLASSES[:2], []),
        (["classes.caruru_weed=", "classes.grassy_weed="], ("soy_plant",), []),
        ([], (*SOY_CLASSES, "dock"), ["soy_plant"]),
        ([], ("dock", "rye"), []),
    ],
)
def test_leave_out_follows_overrides_and_renames(tmp_path, overrides, class_names, expected):
    assert list_excluded_classes(tmp_path, load_settings("cpu", overrides=overrides), class_names) == expected


def test_stored_empty_leave_out_excludes_no_class(tmp_path):
    stored_settings = update_settings(load_settings("paper"), {"leave_out": []})
    assert stored_settings.is_papers_method
    assert list_excluded_classes(tmp_path, stored_settings, SOY_CLASSES) == []


def test_majority_class_is_reported_unless_excluded(field_directory, open_field_run):
    assert "leave_out+=" not in describe(read_data(open_field_run()))
    edit_annotations(field_directory, "<name>(?!Paddlerose).*?</name>", "<name>maize</name>")
    assert "leave_out+=maize" in describe(read_data(open_field_run()))
    assert "leave_out+=" not in describe(read_data(open_field_run("leave_out+=maize")))


def reject_odd_columns(image_rgb, region, detected_xyxy, confidences, options):
    return Label("replaced" if region.x % 2 else "colour", region.inner_xyxy, 0.0)


def count_boxes(run, arm):
    """Return the number of training boxes of `arm`, by image and class."""
    return Counter((image.name, name) for image in build_training_set(run, arm).photos for name in image.classes)


def test_matched_paste_uses_the_kept_sites_and_includes_their_cost(prepare_toy_run):
    run = prepare_toy_run(f"arms=matched_paste,{SYNTHETIC_ARM}", "labels.rejected=dropped")
    generate_and_label(run)
    instances = label_all(run, rule=reject_odd_columns)
    kept_instances = instances[instances.label_source != "dropped"]
    assert 0 < len(kept_instances) < len(instances)
    assert count_boxes(run, "matched_paste") == count_boxes(run, SYNTHETIC_ARM)
    paste_sites = find_arm("matched_paste").arm.get_paste_sites(run, 1)
    assert [site.name for site in paste_sites] == kept_instances.site.tolist()

    train_all(run)
    assert list(get_results_by_arm(run, "matched_sites")) == [(1, SYNTHETIC_ARM)]
    total_seconds = read_csv(run.folder / "costs.csv").set_index("arm").seconds
    upstream_seconds = {
        arm: total_seconds[arm] - detector.read_manifest()["seconds"]
        for (_, arm), detector in get_results_by_arm(run, "detector").items()
    }
    assert upstream_seconds["matched_paste"] == pytest.approx(upstream_seconds[SYNTHETIC_ARM], abs=0.2)
    assert upstream_seconds["matched_paste"] > 0.2


class ClassAppearance(NamedTuple):
    """How the real plants of a class look, and the profile that labels the inserted ones."""

    profile: str
    background_rgb: tuple[int, int, int]
    plant_rgb: tuple[int, int, int]
    shape: str


CLASS_APPEARANCES = [
    ClassAppearance("cpu", SOIL_RGB, GREEN_RGB, "rosette"),
    ClassAppearance("cpu", SOIL_RGB, GREEN_RGB, "grass"),
    ClassAppearance("cpu", SOIL_RGB, PURPLE_RGB, "rosette"),
    ClassAppearance("cpu", MOSS_RGB, PURPLE_RGB, "rosette"),
    ClassAppearance("paper", SOIL_RGB, PURPLE_RGB, "rosette"),
]


def create_plant_mask(shape):
    """Return a square boolean mask of `shape`. It is empty for the shape "nothing"."""
    mask = np.zeros((PLANT_SIDE_PX, PLANT_SIDE_PX), bool)
    if shape in ("rosette", "rosette and speck"):
        mask[8:56, 8:56] = disc(48)
    if shape == "rosette and speck":
        mask[:2, :2] = True
    if shape == "grass":  # covers under 5% of its box
        mask[2:62, 32] = mask[32, 2:62] = mask[2:28, 33] = True
    if shape == "specks":
        mask[4::14, 4::14] = mask[5::14, 4::14] = True
    return mask


@pytest.fixture
def label_one_site(tmp_path, monkeypatch, executed_jobs):
    """A function that labels one site in an image with one real plant, and returns its row of `instances.csv`."""

    def save_image(image_rgb, file_name):
        Image.fromarray(image_rgb).save(tmp_path / file_name)
        return AnnotatedImage("a", ImageFile.from_path(tmp_path / file_name), (256, 256), (REAL_PLANT_XYXY,), ("weed",))

    def label_inserted_shape(appearance, inserted_shape):
        noise = np.random.default_rng(0).integers(-6, 7, (256, 256, 3))
        image_rgb = (np.array(appearance.background_rgb) + noise).astype(np.uint8)
        x0, y0, x1, y1 = REAL_PLANT_XYXY
        image_rgb[y0:y1, x0:x1][create_plant_mask(appearance.shape)] = appearance.plant_rgb
        real_image = save_image(image_rgb, "real.png")
        x0, y0, x1, y1 = SITE_REGION.inner_xyxy
        image_rgb[y0:y1, x0:x1][create_plant_mask(inserted_shape)] = appearance.plant_rgb
        blended_image = save_image(image_rgb, "blended.png")

        for module in ("autolabel", "adapters", "dataset"):
            monkeypatch.setattr(f"weedrepro.stages.{module}.photos_of", lambda *_: [real_image])
        monkeypatch.setattr("weedrepro.stages.dataset.all_photos", lambda _: [real_image])
        settings = load_settings(appearance.profile, overrides=["labels.replace_below=0"])
        run = Run(settings, tmp_path / "run", tmp_path / "store")
        (tmp_path / "detections.csv").write_text("photo,class,confidence,x0,y0,x1,y1\n", encoding="utf-8")
        label_sites(
            tmp_path,
            images={"a": blended_image},
            sites=[Site("site", real_image, SITE_REGION, list_instances([real_image])[0], 0)],
            failed_site_ids=set(),
            detections=tmp_path,
            rule=label_site,
            options=resolve_label_options(run, 1),
        )
        return read_csv(tmp_path / "instances.csv").iloc[0]

    return label_inserted_shape


@pytest.mark.parametrize("inserted_shape", ["nothing", "specks"])
@pytest.mark.parametrize("appearance", CLASS_APPEARANCES)
def test_site_without_a_plant_is_rejected(label_one_site, appearance, inserted_shape):
    assert label_one_site(appearance, inserted_shape).label_source in ("dropped", "replaced")


@pytest.mark.parametrize("appearance", CLASS_APPEARANCES)
def test_color_box_fits_the_plant(label_one_site, appearance):
    is_grass = appearance.shape == "grass"
    row = label_one_site(appearance, "grass" if is_grass else "rosette and speck")
    expected_xyxy = [152, 152, 212, 212] if is_grass else [158, 158, 206, 206]
    assert row.label_source == "colour"
    assert row[BOX_COLUMNS].tolist() == pytest.approx(expected_xyxy, abs=1)


def test_paper_rule_boxes_all_green_pixels(label_one_site):
    row = label_one_site(ClassAppearance("paper", SOIL_RGB, GREEN_RGB, "rosette"), "rosette and speck")
    assert row.label_source == "colour"
    assert row[BOX_COLUMNS].tolist() == [150, 150, 207, 207]
