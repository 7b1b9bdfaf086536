"""The decisions of the commands that need no trained model: an export's arm, the workload, and the hashed sources."""

from types import SimpleNamespace

import pytest

from weedrepro.cli import app
from weedrepro.commands import preflight
from weedrepro.commands import run as run_command
from weedrepro.commands.export import select_augmentation_arm
from weedrepro.dataset.annotations import Instance
from weedrepro.dataset.image_io import ImageFile
from weedrepro.settings import load_settings
from weedrepro.stages.run_state import RunHandle


@pytest.mark.parametrize(
    ("detector_arm", "copies", "expected_arm"),
    [
        ("real", None, None),
        ("fresh_paste", None, "fresh_paste"),
        ("fresh_paste", 0, None),
        ("real", 1, "matched_paste"),
        ("arm_from_a_notebook", 1, "matched_paste"),
        ("fresh_paste", 1, "fresh_paste"),
        ("matched_paste", 2, "fresh_paste"),
    ],
)
def test_select_augmentation_arm_depends_on_copies(detector_arm, copies, expected_arm):
    ranked_arms = ["real", "oversample", "matched_paste", "fresh_paste"]
    assert select_augmentation_arm(detector_arm, ranked_arms, copies) == expected_arm


def test_one_copy_is_real_if_no_arm_inserts_weeds():
    assert select_augmentation_arm("real", ["real", "oversample"], 1) is None


@pytest.mark.parametrize(("options", "expected_copies"), [([], None), (["--copies", "1"], 1)])
def test_export_command_distinguishes_one_copy_from_the_default(monkeypatch, options, expected_copies):
    calls = []
    monkeypatch.setattr("weedrepro.stages.results.Results.of", lambda directory: None)
    monkeypatch.setattr("weedrepro.stages.run.open_run", lambda **_: RunHandle(None))
    monkeypatch.setattr("weedrepro.commands.export.export_run", lambda *arguments: calls.append(arguments))
    app(["export", "run", "out", *options], standalone_mode=False)
    [(*_, copies, _long_side_px)] = calls
    assert copies == expected_copies


@pytest.mark.parametrize(("min_crop_px", "max_crops", "expected_count"), [(0, 0, 100), (128, 0, 30), (128, 20, 20)])
def test_workload_counts_the_crops_that_the_adapter_trains_on(
    tmp_path, monkeypatch, min_crop_px, max_crops, expected_count
):
    overrides = [f"adapter.min_crop_px={min_crop_px}", f"adapter.most_crops={max_crops}", "adapter.epochs=3"]
    settings = load_settings("gpu", overrides=overrides)
    box_sides_px = [200] * 30 + [20] * 70
    instances = [Instance("a", ImageFile("", tmp_path), (0, 0, side, side), "dock") for side in box_sides_px]
    monkeypatch.setattr(preflight, "weeds_of", lambda *_: instances)
    monkeypatch.setattr(preflight, "photos_of", lambda *_: [])
    monkeypatch.setattr(preflight, "all_photos", lambda *_: [])
    monkeypatch.setattr(preflight, "count_sites", lambda *_: [0])
    monkeypatch.setattr(preflight, "hyperparameters", lambda *_: SimpleNamespace(tile=0))
    size = preflight.DatasetSize.from_split(preflight.DryRun(settings, tmp_path, tmp_path))
    workload = preflight.estimate_workloads(settings, size)["adapter"]
    assert workload.unit_count == workload.job_count * expected_count * 3


def test_state_hash_covers_report_templates_of_any_suffix(tmp_path, monkeypatch):
    hashed_names = ["cli.py", "report/page.html", "report/templates/card.md.jinja", "report/text.py"]
    for name in [*hashed_names, "report/__pycache__/text.pyc", "report/.DS_Store"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setattr(run_command, "PACKAGE_DIRECTORY", tmp_path)
    assert run_command._list_package_sources() == [tmp_path / name for name in hashed_names]
