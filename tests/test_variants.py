"""Which directory a run gets, and what a variant inherits. These tests need only the dataset stage."""

from pathlib import Path

import pytest
from command import read_files

from weedrepro.dataset.simulated.field import write_field
from weedrepro.errors import UserError
from weedrepro.stages.dataset import read_and_prepare
from weedrepro.stages.run import open_run
from weedrepro.workflow.variants import NotebookState, Request

IMAGE_COUNT = 12


@pytest.fixture(autouse=True)
def empty_workspace(tmp_path, monkeypatch, executed_jobs):
    """Make an empty directory the working directory, and run jobs in the test process."""
    monkeypatch.chdir(tmp_path)


def open_small_run(*overrides, data="simulated"):
    return open_run("demo", data, overrides=[f"photos.simulated={IMAGE_COUNT}", *overrides])


def prepare_run(*overrides, data="simulated"):
    """Run the dataset stage with `overrides` on `data`, and return the name of the run directory."""
    run = open_small_run(*overrides, data=data)
    read_and_prepare(run)
    return run.folder.name


def test_each_run_definition_has_one_directory():
    expected_names = [
        ([], "demo-simulated"),
        (["compute.workers=1", "rehearse=true"], "demo-simulated"),
        (["replications=4"], "demo-simulated"),
        ([], "demo-simulated"),
        (["replications=1"], "demo-simulated-replications=1"),
        (["replications=2"], "demo-simulated-replications=2"),
        (["arms=real"], "demo-simulated-arms=real"),
        (["seed=1"], "demo-simulated-seed=1"),
        (["seed=1", "replications=5"], "demo-simulated-seed=1"),
        (["seed=0"], "demo-simulated"),
        (["sampler.negative_prompt=a/b:*"], "demo-simulated-sampler.negative_prompt=a_b_"),
        (["sampler.negative_prompt=a b?"], "demo-simulated-sampler.negative_prompt=a_b_-2"),
        (["sampler.negative_prompt=a/b:*"], "demo-simulated-sampler.negative_prompt=a_b_"),
        (["replications=1"], "demo-simulated-replications=1"),
    ]
    for overrides, expected_name in expected_names:  # in order, because each name depends on the existing runs
        assert prepare_run(*overrides) == expected_name, overrides
    assert open_small_run().settings.replications == 4


def test_stale_handle_does_not_shrink_a_run_that_was_extended():
    prepare_run()
    stale_run = open_small_run()
    prepare_run("replications=5")
    files = read_files(stale_run.folder)
    with pytest.raises(UserError, match="has changed since it was opened"):
        read_and_prepare(stale_run)
    assert read_files(stale_run.folder) == files


def test_data_directories_with_the_same_name_get_separate_runs(tmp_path):
    write_field(tmp_path / "north" / "field", image_count=IMAGE_COUNT, seed=0)
    write_field(tmp_path / "south" / "field", image_count=IMAGE_COUNT, seed=1)
    assert prepare_run(data="north/field") == "demo-field"
    assert prepare_run(data="south/field") == "demo-field-2"
    assert prepare_run(data=str(tmp_path / "north" / "field")) == "demo-field"
    assert prepare_run("seed=1", data="south/field") == "demo-field-2-seed=1"


def test_new_variant_inherits_nothing_from_a_variant_with_outdated_labels(tmp_path):
    write_field(tmp_path / "field", image_count=IMAGE_COUNT, seed=0)
    prepare_run(data="field")
    prepare_run("sampler.steps=3", data="field")
    open_small_run("sampler.steps=3", data="field").record_stage("adapters", {})
    assert open_small_run("sampler.steps=4", data="field").has_stage("adapters")

    next(tmp_path.glob("field/*/*.xml")).write_text("<annotation/>", encoding="utf-8")
    assert prepare_run(data="field") == "demo-field"
    new_variant = open_small_run("sampler.steps=4", data="field")
    assert new_variant.has_stage("dataset")
    assert not new_variant.has_stage("adapters")


def test_notebook_inherits_earlier_changes_unless_it_names_another_run():
    state_path = Path("state.json")
    NotebookState(state_path, "00").save_request(Request(data=["field"]))
    NotebookState(state_path, "03").save_request(Request(overrides=["seed=1"]))
    NotebookState(state_path, "06").save_request(Request(overrides=["seed=2"]))

    state = NotebookState(state_path, "05")
    assert state.inherit_changes(Request()) == Request(data=["field"], overrides=["seed=1"])
    assert state.list_changed_notebooks() == ["00", "03"]
    assert state.inherit_changes(Request(data=["other"])) == Request(data=["other"])
