"""The `check` command with its label error detection, and the setting `classes`."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from command import read_files
from hypothesis import given
from hypothesis import strategies as st

from weedrepro.analysis.probe import find_box_issues, score_label_errors
from weedrepro.cli import app
from weedrepro.commands.preflight import run_rehearsal
from weedrepro.dataset.annotations import AnnotatedImage, list_class_names
from weedrepro.dataset.audit import find_rare_classes
from weedrepro.dataset.reading import DataSet, rename_dataset_classes
from weedrepro.dataset.simulated.field import write_field
from weedrepro.errors import UserError
from weedrepro.settings import load_settings
from weedrepro.stages.dataset import all_photos, read_and_prepare
from weedrepro.stages.run import open_run
from weedrepro.utils.io import read_csv

REPORT_HEADINGS = ["Classes", "Crops of each class", "Boxes on images", "Sizes", "Groups", "Labels to review"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A synthetic data set with VOC labels, which tests must not modify."""
    directory = tmp_path_factory.mktemp("check") / "field"
    write_field(directory, image_count=20, seed=0)
    return directory


def build_image(*classes, boxes=None):
    """Return an annotated image with `classes`. The default `boxes` are disjoint squares of equal size."""
    boxes = boxes or [(30 * index, 0, 30 * index + 20, 20) for index in range(len(classes))]
    return AnnotatedImage("a.jpg", None, (1000, 1000), tuple(boxes), classes)


def rename_example_classes(*overrides):
    """Return an image of four classes after the `classes.*` settings in `overrides` are applied."""
    dataset = DataSet("YOLO", [build_image("Dock", "rye", "Amaranthus sp.", "stone")], [], {})
    return rename_dataset_classes(dataset, load_settings("cpu", overrides=overrides).classes).photos[0]


def run_check(*arguments):
    """Run `weedrepro check` with `arguments` in this process."""
    app(["check", *map(str, arguments)], standalone_mode=False)


def test_classes_setting_renames_merges_and_drops_classes():
    image = rename_example_classes("classes.Amaranthus sp.=pigweed", "classes.STONE=", "classes.rye=dock")
    assert image.classes == ("dock", "dock", "pigweed")
    assert image.boxes_xyxy[:, 0].tolist() == [0, 30, 60]


def test_classes_setting_swaps_classes():
    assert rename_example_classes("classes.dock=rye", "classes.rye=Dock").classes[:2] == ("rye", "Dock")


def test_profile_keeps_class_names_as_strings_and_reads_null_as_empty(tmp_path):
    profile_path = tmp_path / "custom.yaml"
    profile_path.write_text("extends: cpu\nclasses:\n  no: 1.10\n  stone:\n  a: null\n  b: ~", "utf-8")
    assert load_settings(str(profile_path)).classes == {"no": "1.10", "stone": "", "a": "", "b": ""}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["classes.dok=rye"], "no class 'dok'. Did you mean Dock"),
        (["classes.dock=All"], "cannot be named 'all'"),
        (["classes.dock=a", "classes.DOCK=b"], "names 'Dock' twice"),
        ([f"classes.{name}=" for name in ("dock", "rye", "amaranthus sp.", "stone")], "drops every class"),
    ],
)
def test_invalid_classes_setting_raises(overrides, message):
    with pytest.raises(UserError, match=message):
        rename_example_classes(*overrides)


def test_run_and_smoke_test_use_renamed_classes_without_modifying_the_data(
    toy, executed_jobs, data_directory, tmp_path
):
    original_files = read_files(data_directory)
    overrides = ["replications=1", "arms=real", "base.unet.epochs=0", "crops=maize"]
    overrides += ["classes.Paddlerose=Crosslance", "classes.Sawstar=", "classes.Trifan=maize"]
    run = open_run(str(toy / "toy.yaml"), str(data_directory), tmp_path / "run", tmp_path / "store", overrides)
    read_and_prepare(run)
    class_names = set(list_class_names(all_photos(run)))
    assert {"Crosslance", "maize"} <= class_names
    assert class_names.isdisjoint({"Paddlerose", "Sawstar", "Trifan"})
    assert run_rehearsal(run).startswith("Every stage ran")
    assert read_files(data_directory) == original_files


@given(st.integers(0, 999))
def test_score_label_errors_ranks_wrong_labels_in_top_decile_and_predicts_true_class(seed):
    rng = np.random.default_rng(seed)
    true_labels = np.arange(120) % 3
    features = rng.normal(size=(3, 30))[true_labels] + rng.normal(0, 0.4, (120, 30))
    mislabeled_indices = rng.choice(120, 4, replace=False)
    noisy_labels = true_labels.copy()
    noisy_labels[mislabeled_indices] += 1
    groups = [str(index) for index in range(120)]
    scores = score_label_errors(features, [f"s{label % 3}" for label in noisy_labels], groups)
    assert set(mislabeled_indices) <= set(scores.doubt.nlargest(12).index)
    assert scores.looks_like[mislabeled_indices].tolist() == [f"s{label}" for label in true_labels[mislabeled_indices]]


def test_score_label_errors_is_nan_for_a_class_in_a_single_group():
    classes = ["a", "b"] * 20 + ["rare"] * 4
    groups = [str(index // 4) for index in range(44)]
    scores = score_label_errors(np.random.default_rng(0).normal(size=(44, 5)), classes, groups)
    assert scores.doubt.isna().tolist() == [False] * 40 + [True] * 4


def test_find_box_issues_reports_duplicates_slivers_and_size_outliers():
    boxes = [(0, 0, 20, 20), (0, 0, 20, 21), (50, 0, 70, 1), (100, 0, 400, 300), (500, 0, 502, 2), (600, 0, 620, 20)]
    images = [build_image(), build_image("a", "b", "a", "a", "a", "a", boxes=boxes), build_image(*["a"] * 9)]
    assert find_box_issues(images)[:6] == [
        "boxed twice, also as b",
        "boxed twice, also as a",
        "a sliver",
        "far larger than the others of its class",
        "far smaller than the others of its class",
        "",
    ]


def test_find_rare_classes_requires_enough_boxes_and_groups():
    classes = ["common"] * 20 + ["scarce"]
    images = [build_image(*classes, *["local"] * 60), build_image(*classes), build_image(*classes)]
    assert find_rare_classes(images, "abc") == {"local": "in only 1 group(s)", "scarce": "only 3 boxes"}


def test_check_report_has_every_section_and_escapes_class_names(toy, data_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WEEDREPRO_DEVICE", "cpu")  # or `check` would set it for the later tests
    monkeypatch.chdir(tmp_path)
    edited_directory = shutil.copytree(data_directory, tmp_path / "field")
    for path in edited_directory.glob("*/*.xml"):
        path.write_bytes(path.read_bytes().replace(b"Paddlerose", b"&lt;script>x"))
    for path in sorted(edited_directory.glob("*/plot_00003.*")):
        shutil.copyfile(path, path.with_stem("duplicate"))
    original_files = read_files(edited_directory)

    options = ["--profile", toy / "toy.yaml", "--set", "classes.Trifan=clover"]
    run_check(edited_directory, "--report", "out/report.html", "--suspects", "suspects.csv", *options)

    output = capsys.readouterr().out
    assert "is read as clover" in output
    assert read_files(edited_directory) == original_files
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert re.findall("<h2[^>]*>(.*?)</h2>", page) == REPORT_HEADINGS
    assert "2 images: they are near-duplicates." in page
    assert "no: only" in page
    assert page.count("<img") > 60
    assert "<h3>&lt;script&gt;x</h3>" in page
    assert "<script" not in page
    suspects = read_csv(tmp_path / "suspects.csv")
    assert suspects.doubt.dropna().is_monotonic_decreasing
    assert f"with {len(suspects)} boxes" in output


def test_check_rejects_a_report_inside_the_data_directory(data_directory):
    with pytest.raises(UserError, match="inside the data directory"):
        run_check(data_directory, "--report", data_directory / "report.html")


def test_check_without_report_imports_no_model_library(data_directory):
    script = "import sys; from weedrepro import cli; cli.app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "check", data_directory], encoding="utf-8")
    module_names = set(output.split())
    assert "weedrepro.commands.check" in module_names
    assert module_names.isdisjoint({"torch", "sklearn", "huggingface_hub", "matplotlib"})
