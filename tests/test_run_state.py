"""Garbage collection, notebook state and validation lose no work. Jobs are trivial and run in this process."""

import gc
import json
import os
import re
import shutil
from typing import NamedTuple

import nbformat
import pandas as pd
import pytest
from command import read_files
from typer.testing import CliRunner

from weedrepro.cli import app
from weedrepro.commands import preflight
from weedrepro.dataset.annotations import AnnotatedImage
from weedrepro.dataset.image_io import ImageFile
from weedrepro.errors import UserError
from weedrepro.stages import STAGES, galleries
from weedrepro.stages.results import Results
from weedrepro.stages.run import open_run, resolve_run
from weedrepro.utils.io import NOTEBOOKS_DIRECTORY
from weedrepro.workflow.cleanup import LEASE_VARIABLE, collect_garbage
from weedrepro.workflow.notebooks import NOTEBOOK_STATE_VARIABLE
from weedrepro.workflow.record import Key
from weedrepro.workflow.store import Job
from weedrepro.workflow.variants import Request

RED_BLEND = {"blend": ("red", "0123")}  # a replaced step: the function's name and fingerprint
ADAPTER_LOSSES = pd.DataFrame({"replication": 1, "arm": "real", "step": [1, 2], "loss": [1.0, 0.5]})


class InterruptedStage(NamedTuple):
    """The jobs of a stage that was interrupted before it was recorded."""

    finished_job: Job
    interrupted_job: Job


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(NOTEBOOK_STATE_VARIABLE, raising=False)


@pytest.fixture
def store(tmp_path):
    """The default store of the workspace."""
    return tmp_path / "store"


@pytest.fixture
def in_kernel(monkeypatch):
    """Make `open_run` save and inherit notebook state, as it does in a kernel."""
    monkeypatch.setattr("weedrepro.workflow.variants.is_in_kernel", lambda: True)


def write_text(output_directory, *, text):
    (output_directory / "text").write_text(text, encoding="utf-8")


def interrupt_training(output_directory):
    (output_directory / "state.checkpoint").touch()
    raise KeyboardInterrupt


def compute_text_job(run, text):
    """Compute and return the job of `run` that writes `text`."""
    text_job = run.create_job(write_text, text=text)
    run.compute([text_job])
    return text_job


def record_stages(run, *stages, suffix=""):
    """Record each of `stages` with one result, whose text is its name and `suffix`. Return the run directory."""
    for stage in stages:
        run.record_stage(stage, {Key("result"): compute_text_job(run, stage + suffix)})
    return run.folder


def interrupt_stage(run):
    """Finish one job of `run` and interrupt a second one, without recording either."""
    finished_job = compute_text_job(run, "detector")
    interrupted_job = run.create_job(interrupt_training)
    with pytest.raises(KeyboardInterrupt):
        run.compute([interrupted_job])
    return InterruptedStage(finished_job, interrupted_job)


def invoke_keep_only(store, run_directory):
    """Run `weedrepro store --keep-only` for `run_directory`, and return its output."""
    gc.collect()  # releases the leases of runs that are no longer referenced
    result = CliRunner().invoke(app, ["store", str(store), "--keep-only", str(run_directory)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def count_text_results(store):
    return len(list(store.glob("write_text-*")))


def delete_journals(store):
    """Leave `store` as version 0.4.0 would have, which wrote no journals."""
    gc.collect()
    shutil.rmtree(store / "drafts" / "journals")


@pytest.mark.parametrize("scenario", ["journal", "scratch", "no journal", "no journal, reopened", "moved"])
def test_keep_only_keeps_an_interrupted_stage_and_names_runs_that_lose_results(store, tmp_path, monkeypatch, scenario):
    work_directory = tmp_path / "scratch" if scenario == "scratch" else store / "drafts"
    monkeypatch.setenv("WEEDREPRO_SCRATCH", str(work_directory) if scenario == "scratch" else "")
    run_directory = record_stages(open_run(), "dataset")
    other_directory = record_stages(open_run(overrides=["seed=1"]), "dataset", suffix=" other")
    finished_job, interrupted_job = interrupt_stage(open_run())
    if scenario.startswith("no journal"):
        delete_journals(store)
    if scenario.endswith("reopened"):
        record_stages(open_run(), "dataset")
    if scenario == "moved":
        run_directory = run_directory.rename(run_directory.with_name("renamed"))

    output = invoke_keep_only(store, run_directory)
    assert finished_job.is_intact()
    assert (work_directory / interrupted_job.name / "state.checkpoint").exists()
    assert count_text_results(store) == 2
    assert f"{other_directory} lost 1 stored result" in output


def test_keep_only_keeps_an_interrupted_extension_of_a_run_without_journal(store):
    abandoned_job = compute_text_job(open_run(), "abandoned")
    os.utime(abandoned_job.location / "result.json", (0, 0))
    run_directory = record_stages(open_run(), *STAGES)
    finished_job, interrupted_job = interrupt_stage(open_run(overrides=["arms+=copy_paste_0.25"]))
    delete_journals(store)

    invoke_keep_only(store, run_directory)
    assert finished_job.is_intact()
    assert (store / "drafts" / interrupted_job.name).exists()
    assert not abandoned_job.location.exists()


def test_keep_only_keeps_the_results_of_another_run_only_while_it_is_open(store):
    kept_directory = record_stages(open_run(out="named"), "dataset", suffix=" named")
    record_stages(open_run(), "dataset", "adapters")
    variant_run = open_run(overrides=["seed=1"])
    finished_job, interrupted_job = interrupt_stage(variant_run)
    assert f"{variant_run.folder} keeps its results" in invoke_keep_only(store, kept_directory)
    assert finished_job.is_intact()
    assert count_text_results(store) == 4

    del variant_run
    assert "seed=1 lost 2 stored result" in invoke_keep_only(store, kept_directory)
    assert count_text_results(store) == 1
    assert not (store / "drafts" / interrupted_job.name).exists()


def test_keep_only_keeps_a_variant_of_a_running_command_after_its_kernel_exits(store, monkeypatch):
    command_run = open_run()
    run_directory = record_stages(command_run, "dataset")
    monkeypatch.setenv(LEASE_VARIABLE, command_run.lease.id)
    finished_job = compute_text_job(open_run(overrides=["seed=1"]), "variant")
    invoke_keep_only(store, run_directory)
    assert finished_job.is_intact()


def test_keep_only_keeps_rehearsal_results_and_deletes_replaced_ones(store, tmp_path, monkeypatch):
    images = [
        AnnotatedImage(str(index), ImageFile("", tmp_path), (8, 8), ((0, 0, 4, 4),), ("dock",)) for index in range(8)
    ]
    mocks = {
        "all_photos": lambda _: images,
        "photos_of": lambda *_: images,
        "resolve_excluded_classes": lambda *_: [],
        "write_dataset": lambda *_: None,
        "_build_rehearsal_settings": lambda run, *_: run.settings,
        "run_all_stages": lambda run: record_stages(run, "dataset", suffix=" rehearsal"),
        "_estimate_wall_seconds": lambda *_: {},
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(preflight, name, mock)
    record_stages(open_run(), "dataset", suffix=" replaced")
    preflight.run_rehearsal(open_run())
    run_directory = record_stages(open_run(), "dataset")

    collect_garbage(store, [run_directory])
    texts = {path.read_text(encoding="utf-8") for path in store.glob("write_text-*/text")}
    assert texts == {"dataset", "dataset rehearsal"}


def test_export_jobs_and_dry_run_leave_the_run_directory_unchanged(store, tmp_path):
    run_directory = record_stages(open_run(), "dataset")
    run_files = read_files(run_directory)
    export_job = compute_text_job(open_run(out=run_directory), "final detector")
    invoke_keep_only(store, run_directory)
    assert export_job.is_intact()
    assert read_files(run_directory) == run_files

    workspace_files = read_files(tmp_path)
    list(preflight.describe_work(resolve_run(Request())))
    assert read_files(tmp_path) == workspace_files


@pytest.mark.usefixtures("in_kernel")
def test_reopening_a_notebook_keeps_its_function_until_the_change_is_undone():
    record_stages(open_run(at="dataset"), "dataset")
    open_run(at="insertion").use_steps("insertion", RED_BLEND)
    reopened_run = open_run(at="insertion")
    assert reopened_run.folder.name == open_run(at="autolabel").folder.name == "demo-simulated-red"
    reopened_run.use_steps("insertion", {})
    assert reopened_run.folder.name == open_run(at="autolabel").folder.name == "demo-simulated"


@pytest.mark.usefixtures("in_kernel")
def test_undoing_a_function_does_not_extend_the_original_to_its_variants_size(capsys):
    record_stages(open_run(at="dataset"), "dataset")
    variant_run = open_run(overrides=["replications=7"], at="insertion")
    variant_run.use_steps("insertion", RED_BLEND)
    record_stages(variant_run, "dataset")
    reopened_run = open_run(at="insertion")
    assert open_run(at="autolabel").folder.name == "demo-simulated-red"
    assert "Your function red" in capsys.readouterr().out

    reopened_run.use_steps("insertion", {})
    assert reopened_run.settings.replications < 7
    assert open_run(at="autolabel").folder.name == "demo-simulated"


def test_gallery_figure_is_saved_into_the_variant_through_stale_results(monkeypatch):
    monkeypatch.setattr(galleries, "read_adapter_losses", lambda _: ADAPTER_LOSSES)
    run = open_run()
    original_directory = record_stages(run, "dataset", "adapters")
    original_results = Results.of(original_directory)
    original_files = read_files(original_directory)
    run.use_steps("adapters", {"loss": ("absolute_error", "0123")})
    variant_directory = record_stages(run, "adapters", suffix=" variant")

    original_results.save("adapter_loss", galleries.adapter_loss(run))
    assert read_files(original_directory) == original_files
    assert (variant_directory / "figures" / "adapter_loss.png").exists()


@pytest.mark.parametrize("path", sorted(NOTEBOOKS_DIRECTORY.glob("0[2-6]_*.ipynb")), ids=lambda path: path.stem)
def test_notebook_cells_do_not_reuse_results_of_an_earlier_cell(path):
    sources = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    for source in sources:
        code = re.sub(r'"[^"\n]*"|#.*|^from .*', "", source, flags=re.MULTILINE)  # strings, comments and imports
        for name in set(re.findall(r"(?<![.\w])(results|instances|scores|quality|failures)\b", code)):
            assert re.search(rf"^{name} = ", code, re.MULTILINE), source


@pytest.mark.usefixtures("in_kernel")
@pytest.mark.parametrize("override", ["arms+=copypaste_0.25", "keep=write_txet", "crops=dcok"])
def test_open_run_rejects_a_misspelled_name_before_writing(tmp_path, override):
    run_directory = record_stages(open_run(at="dataset"), "dataset")
    (run_directory / "classes.csv").write_text("class\ndock\n", encoding="utf-8")
    workspace_files = read_files(tmp_path)
    with pytest.raises(UserError, match="Did you mean|Choose from"):
        open_run(overrides=[override], at="autolabel")
    assert read_files(tmp_path) == workspace_files


@pytest.mark.parametrize("has_valid_arms", [True, False])
def test_run_with_a_recorded_misspelled_arm_recovers(has_valid_arms):
    run_directory = record_stages(open_run(), "dataset")
    expected_arms = set(open_run().settings.arms)
    record_path = run_directory / "run.json"
    record = json.loads(record_path.read_bytes())
    valid_arms = record["settings"]["arms"] if has_valid_arms else []
    record["settings"]["arms"] = [*valid_arms, "copypaste_0.25"]
    record_path.write_text(json.dumps(record), encoding="utf-8")

    assert set(open_run().settings.arms) == expected_arms
    assert "copypaste_0.25" not in open_run(out=run_directory).settings.arms
    assert record_stages(open_run(), "dataset") == run_directory
    assert b"copypaste" not in record_path.read_bytes()


@pytest.mark.parametrize("override", ["encoders.dinov2.label=Renamed", "sampler.batch_size=3"])
def test_result_neutral_setting_invalidates_no_stage(override):
    run_directory = record_stages(open_run(), "dataset", "adapters", "generation", "insertion")
    run = open_run(overrides=[override])
    assert run.folder == run_directory
    assert run.has_stage("insertion")

    record_stages(run, "dataset")
    reopened_run = open_run()
    assert run.has_stage("insertion")
    assert reopened_run.has_stage("insertion")
