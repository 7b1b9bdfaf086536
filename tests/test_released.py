"""Run directories that earlier releases wrote can still be opened and reported."""

import json
import shutil

import pytest

from weedrepro.stages.report import rebuild_report
from weedrepro.stages.results import Results
from weedrepro.stages.run import open_run
from weedrepro.utils.io import ROOT_DIRECTORY, read_csv
from weedrepro.workflow.cleanup import collect_garbage
from weedrepro.workflow.record import RECORD_FORMAT, Key, get_result_names, read_record, write_record
from weedrepro.workflow.store import StoredResult

RELEASED_DIRECTORY = ROOT_DIRECTORY / "tests" / "released"


def test_new_setting_does_not_invalidate_an_older_run(tmp_path):
    record = json.loads((RELEASED_DIRECTORY / "format-1" / "run.json").read_bytes())
    assert "fast" not in record["settings"]
    write_record(tmp_path, record)

    run = open_run(out=tmp_path)

    assert run.has_stage("statistics")
    assert not run.has_stage("beyond")
    assert not open_run("cpu", out=tmp_path, overrides=["detector.epochs=3"]).has_stage("detection")


def test_format_1_migration_keeps_the_retired_settings_of_arm_best(tmp_path):
    run_directory = shutil.copytree(RELEASED_DIRECTORY / "format-1-best", tmp_path / "run")
    original_content = (run_directory / "run.json").read_bytes()
    original = json.loads(original_content)
    migrated = read_record(run_directory)
    assert original["format"] == 1
    assert migrated["format"] == RECORD_FORMAT
    retired_settings = migrated["stages"]["detection"]["retired_settings"]
    assert retired_settings == {"best.most_decoys": 8, "best.candidates": 8, "best.outlines": True}
    assert migrated["settings"]["fresh_paste"].items() <= original["settings"]["best"].items()

    assert open_run(out=run_directory).has_stage("beyond")
    assert (run_directory / "run.json").read_bytes() == original_content

    write_record(run_directory, migrated)
    assert "earlier recipe of version 0.2.0 (best.most_decoys=8," in Results.of(run_directory).summary()
    assert not Results.of(RELEASED_DIRECTORY / "format-1").earlier_recipe


@pytest.fixture
def format_2_directory(tmp_path):
    """A copy of the record and tables that version 0.3.0 wrote for the demo, at the default output path."""
    return shutil.copytree(RELEASED_DIRECTORY / "format-2", tmp_path / "runs" / "demo-simulated")


def test_format_2_migration_keeps_every_result_under_a_typed_key(format_2_directory):
    original_stages = json.loads((format_2_directory / "run.json").read_bytes())["stages"]
    migrated_stages = read_record(format_2_directory)["stages"]
    for stage, entry in original_stages.items():
        assert list(get_result_names(migrated_stages[stage]).values()) == list(entry["results"].values())
    for stage, string_key, typed_key in [
        ("dataset", "shard/3", Key("shard", part=3)),
        ("adapters", "2/synthetic_dinov2", Key("adapter", 2, "synthetic_dinov2")),
        ("adapters", "samples/synthetic_dinov2", Key("samples", 1, "synthetic_dinov2")),
        ("embedding", "synthetic_resnet18", Key("embedding", 1, "synthetic_resnet18")),
        ("generation", "3/synthetic_dinov2/1", Key("patches", 3, "synthetic_dinov2", 1)),
        ("autolabel", "detector/2", Key("detector", 2)),
        ("detection", "test_scores/1/best", Key("test_scores", 1, "fresh_paste")),
        ("beyond", "scores/0.25/3/best", Key("scores", 3, "fresh_paste", 0.25)),
    ]:
        assert get_result_names(migrated_stages[stage])[typed_key] == original_stages[stage]["results"][string_key]
    assert open_run(out=format_2_directory).has_stage("beyond")


def test_format_2_arm_best_is_reported_as_fresh_paste(format_2_directory, tmp_path, rendered_figures):
    report_directory = tmp_path / "report"
    rebuild_report(Results.of(format_2_directory, report_directory))
    table = read_csv(report_directory / "tables" / "table1_map50_95.csv").query("`class` == 'all'").set_index("arm")
    assert table["mean"]["fresh_paste"] == pytest.approx(95.2, abs=0.05)
    assert "best" not in table.index
    assert "<b>Fresh paste.</b> Trains on" in (report_directory / "report.html").read_text(encoding="utf-8")


def test_new_run_does_not_overwrite_a_format_2_run(format_2_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_run().folder.name == "demo-simulated-2"


def test_collect_garbage_keeps_the_images_of_a_format_2_run(format_2_directory, tmp_path):
    store = tmp_path / "store"
    index_name = get_result_names(read_record(format_2_directory)["stages"]["dataset"])[Key("index")]
    for result_name in (index_name, f"unpack-{'a' * 16}", f"detect-{'a' * 16}"):
        StoredResult(result_name, store).publish(lambda _: None, {})

    collect_garbage(store, [format_2_directory])

    assert {path.name.partition("-")[0] for path in store.iterdir()} == {"drafts", "index_photos", "unpack"}
