"""The stages, called through their functions on the toy profile."""

import shutil
from functools import partial

import numpy as np
import pytest
from command import read_files, read_result_names
from pipeline_fixtures import SHORT_TRAINING, SYNTHETIC_ARM, generate_and_label

from weedrepro.dataset.image_io import _compose_image
from weedrepro.detector.options import TrainingSet
from weedrepro.errors import UserError
from weedrepro.stages import STAGES, arms, galleries
from weedrepro.stages.adapters import train_adapters
from weedrepro.stages.arms import build_training_set
from weedrepro.stages.autolabel import label_all
from weedrepro.stages.dataset import photos_of, weeds_of
from weedrepro.stages.detection import create_detector_job, train_all
from weedrepro.stages.embedding import embed_all
from weedrepro.stages.generation import generate_all, load_sites
from weedrepro.stages.insertion import insert_all
from weedrepro.stages.quality import measure_all
from weedrepro.stages.results import Results
from weedrepro.stages.run import run_all_stages
from weedrepro.stages.statistics import compare_all
from weedrepro.synthesis.pasting import copy_paste
from weedrepro.workflow.cleanup import collect_garbage
from weedrepro.workflow.record import Key


def test_only_scoring_reads_test_images(prepare_toy_run, tmp_path, executed_jobs):
    """With the test images deleted, every job that precedes the scoring still runs."""
    run = prepare_toy_run("arms+=copy_paste_1.0", "base.unet.epochs=1", SHORT_TRAINING, store=tmp_path / "store")
    shutil.rmtree(next(run.store.glob("write_field-*")))
    for image in photos_of(run, 1, "test"):
        image.file.path.unlink()
    _compose_image.cache_clear()

    instances = generate_and_label(run)
    embed_all(run)
    measure_all(run)
    assert {"tune_base", "fit_adapter", "paint_sites", "measure_quality", "fit_detector"} <= set(executed_jobs)
    assert {*instances.photo, *instances.reference_photo} <= {image.name for image in photos_of(run, 1, "train")}
    for arm in run.settings.arms:
        create_detector_job(run, 1, build_training_set(run, arm)).run()
    with pytest.raises(FileNotFoundError):
        train_all(run)
    assert executed_jobs[-1] == "detect"


@pytest.mark.parametrize(("threshold", "expected_source"), [(0, "colour"), (1, "replaced")])
def test_augmented_images_differ_only_inside_sites_and_keep_their_boxes(prepare_toy_run, threshold, expected_source):
    run = prepare_toy_run(f"labels.replace_below={threshold}", "labels.trust_above=1")
    instances = generate_and_label(run)
    sites = load_sites(run, 1)
    assert len(instances) == len(sites) > 20
    assert set(instances.label_source) == {expected_source}

    augmented_images = build_training_set(run, SYNTHETIC_ARM).photos
    for original, augmented in zip(photos_of(run, 1, "train"), augmented_images, strict=True):
        change_mask = (original.read() != augmented.read()).any(axis=2)
        image_sites = [site for site in sites if site.photo == original]
        for site in image_sites:
            assert site.square.cut(change_mask).any()
            site.square.cut(change_mask)[:] = False
        assert not change_mask.any()
        assert augmented.boxes[: len(original.boxes)] == original.boxes
        assert augmented.classes == original.classes + tuple(site.reference.class_name for site in image_sites)


def test_leave_out_excludes_a_class_from_generation(prepare_toy_run):
    def list_generated_classes(*overrides):
        run = prepare_toy_run(*overrides)
        train_adapters(run)
        return set(generate_all(run)["class"])

    assert "Paddlerose" in list_generated_classes()
    assert "Paddlerose" not in list_generated_classes("leave_out=paddle rose")
    with pytest.raises(UserError, match="Did you mean Paddlerose"):
        prepare_toy_run("leave_out=Padlerose")


def create_ellipse(side_px):
    coordinates = np.linspace(-1, 1, side_px)
    return coordinates**2 + (1.5 * coordinates[:, None]) ** 2 <= 1


def test_custom_mask_retrains_neither_adapter_nor_baseline_detector(prepare_toy_run, executed_jobs):
    run = prepare_toy_run()
    generate_and_label(run)
    executed_jobs.clear()
    generate_and_label(run, mask_shape=create_ellipse)
    # The figures' example sites have one `paint_sites` and one `blend_sites` job.
    assert executed_jobs == ["paint_sites", "paint_sites", "blend_sites", "blend_sites", "detect", "label_sites"]
    assert run.folder.name == "toy-simulated-create_ellipse"


def test_setting_changed_in_place_reruns_its_stage_and_deletes_stale_files(prepare_toy_run, executed_jobs):
    run = prepare_toy_run(out="named")
    generate_and_label(run)
    train_all(run)
    assert (run.folder / "scores.csv").exists()

    changed_run = prepare_toy_run("labels.replace_below=0.2", out="named")
    assert not (run.folder / "scores.csv").exists()
    with pytest.raises(UserError, match="from 05_autolabel on"):
        train_all(changed_run)
    executed_jobs.clear()
    generate_and_label(changed_run)
    assert executed_jobs == ["label_sites"]


def test_gallery_figures_start_no_job(prepare_toy_run, executed_jobs):
    run = prepare_toy_run(f"arms=real,copy_paste_1.0,{SYNTHETIC_ARM},fresh_paste")
    run_all_stages(run)
    executed_jobs.clear()
    run.requested_jobs.clear()
    plots = [getattr(galleries, name)(run) for stage in STAGES.values() for name in stage.pictures.values()]
    assert sum(plot is not None for plot in plots) == 14
    assert not executed_jobs
    assert not any(job.function.__name__.startswith(("paint", "blend")) for job in run.requested_jobs)


def create_flat_mask(side_px):
    return np.ones(side_px)


def sample_one_class(site_count, boxes_per_class, rng):
    return "Paddlerose"


def truncate_patch(background, patch, mask, padding_px):
    return patch[:-1]


def return_detected_boxes(image_rgb, region, detected_xyxy, confidences, options):
    return detected_xyxy


def list_training_images(run, replication, _argument):
    return photos_of(run, replication, "train")


def drop_annotations(sample, _rng):
    return sample[0]


def build_set_with_invalid_transform(run, replication, _argument):
    return TrainingSet(photos_of(run, replication, "train"), drop_annotations)


def raise_key_error(*_arguments):
    return {}["soil"]


KEY_ERROR_PATTERN = r"Your function raise_key_error raised KeyError in line \d+: 'soil'\n +return {}"
INVALID_STEPS = [
    (generate_all, "mask_shape", create_flat_mask, r"booleans with the shape \((\d+), \1\)"),
    (generate_all, "draw_classes", sample_one_class, r"a list of \d class names"),
    (insert_all, "blend", truncate_patch, "an array of uint8 with the shape of the background"),
    (label_all, "rule", return_detected_boxes, r"Label\(source"),
    (train_all, "custom", list_training_images, "a TrainingSet"),
    (train_all, "custom", build_set_with_invalid_transform, "RGB .* as uint8"),
    (generate_all, "mask_shape", raise_key_error, KEY_ERROR_PATTERN),
    (insert_all, "blend", raise_key_error, KEY_ERROR_PATTERN),
    (label_all, "rule", raise_key_error, KEY_ERROR_PATTERN),
    (train_all, "custom", raise_key_error, KEY_ERROR_PATTERN),
]


def test_invalid_step_raises_a_short_error_before_any_long_job(prepare_toy_run, executed_jobs, subtests):
    run = prepare_toy_run()
    generate_and_label(run)
    for run_stage, keyword, function, pattern in INVALID_STEPS:
        with subtests.test(keyword=keyword, function=function.__name__):
            executed_jobs.clear()
            with pytest.raises(UserError, match=pattern) as error_info:
                run_stage(run, **{keyword: function})
            assert len(str(error_info.value).splitlines()) <= 2
            assert set(executed_jobs) <= {"plan_sites"}
            assert [path.name for path in run.folder.parent.iterdir()] == ["toy-simulated"]


def build_half_set(run, replication, _argument):
    return TrainingSet(photos_of(run, replication, "train")[::2])


def build_third_set(run, replication, _argument):
    return TrainingSet(photos_of(run, replication, "train")[::3])


def get_mean_ap50(scores, arm):
    """Return the mAP@50 of `arm` in `scores`, a table of one replication."""
    return scores.set_index(["arm", "class"]).ap50[arm, "all"]


def test_custom_arm_extends_the_run_and_redefining_it_creates_a_variant(prepare_toy_run):
    run = prepare_toy_run("arms=real")
    scores = train_all(run, half=build_half_set)
    assert scores.arm.unique().tolist() == ["real", "half"]
    assert train_all(run).equals(scores)
    assert run.folder.name == "toy-simulated"

    original_directory = run.folder
    original_files = read_files(original_directory)
    variant_scores = train_all(run, half=build_third_set)
    assert run.folder.name == "toy-simulated-half"
    assert read_files(original_directory) == original_files
    key = Key("detector", 1, "half")
    assert read_result_names(run.folder, "detection")[key] != read_result_names(original_directory, "detection")[key]
    assert get_mean_ap50(variant_scores, "real") == get_mean_ap50(scores, "real") > 0
    assert get_mean_ap50(variant_scores, "half") != get_mean_ap50(scores, "half")

    extended_run = prepare_toy_run("arms=real", "replications=2")
    train_all(extended_run)
    replication_counts = compare_all(extended_run).scores.groupby("arm").replication.nunique()
    assert replication_counts.to_dict() == {"real": 2, "half": 1}


def train_on_test_images(run, replication, _argument):
    return TrainingSet(photos_of(run, replication, "test"))


def paste_test_instances(run, replication, _argument):
    transform = partial(copy_paste, plants=weeds_of(run, replication, "test"), probability=1e-9)
    return TrainingSet(photos_of(run, replication, "train"), None, transform)


def substitute_validation_image(run, replication, _argument):
    image_rgb = photos_of(run, replication, "validation")[0].read()
    return TrainingSet(photos_of(run, replication, "train"), lambda sample, _rng: (image_rgb, *sample[1:]))


def write_image_count(output_directory, *, images):
    (output_directory / "count").write_text(str(len(images)), encoding="utf-8")


def run_job_on_test_images(run, replication, _argument):
    run.compute([run.create_job(write_image_count, images=photos_of(run, replication, "test"))])
    return TrainingSet(photos_of(run, replication, "train"))


@pytest.mark.parametrize(
    "build_leaky_set", [train_on_test_images, paste_test_instances, substitute_validation_image, run_job_on_test_images]
)
def test_train_all_rejects_an_arm_that_uses_held_out_images(prepare_toy_run, build_leaky_set):
    with pytest.raises(UserError, match="The arm leaky uses .* not a training image"):
        train_all(prepare_toy_run("arms=real"), leaky=build_leaky_set)


def test_arm_with_a_preparation_job_needs_only_an_entry_in_arms(prepare_toy_run, tmp_path, monkeypatch):
    def build_halved_set(run, replication, images, _argument):
        count_job = run.create_job(write_image_count, images=images)
        run.compute([count_job])
        image_count = int((count_job.location / "count").read_bytes())
        return TrainingSet(images[: image_count // 2])

    halved_arm = arms.Arm("halved", "Half of the images", build_halved_set, ("#123456",))
    monkeypatch.setattr(arms, "ARMS", [*arms.ARMS, halved_arm])
    run = prepare_toy_run("arms=real,halved", SHORT_TRAINING, store=tmp_path / "separate store")
    train_all(run)
    results = compare_all(run)
    assert "Half of the images: " in results.summary()
    assert results.labels.colours["halved"] == "#123456"

    collect_garbage(run.store, [run.folder])
    assert list(run.store.glob("write_image_count-*"))
    assert list(run.store.glob("write_field-*/*/*.jpg"))


def test_only_the_papers_experiment_is_compared_with_published_scores(prepare_toy_run, monkeypatch):
    run = prepare_toy_run("arms=real")
    mean_ap = train_all(run).set_index("class").ap50_95["all"]
    assert compare_all(run).beside_published() is None

    monkeypatch.setattr(Results, "is_papers_experiment", True)
    row = compare_all(run).beside_published().loc["Real only", "ap50_95"]
    assert len(row) == 3
    assert row["the paper's"] == 86.77
    assert row["ours"] == pytest.approx(mean_ap, abs=0.01)
    assert (row > 0).all()
