"""The profiles `paper` and `gpu`, from the download to the report, on a mock of the Hub, Zenodo and GitHub.

At toy size everything runs in the test process. `pytest -m full_size` runs the same tests with the real command,
architectures and image sizes, on a GPU if there is one.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import architectures
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from command import format_overrides, invoke_command, list_stored_results, read_result_names, run_command
from huggingface_hub import constants
from mock_kernel import write_colab_ipython_config
from mock_server import get_mirror_environment, serve_directory
from mock_zenodo import publish_record
from safetensors import safe_open

from weedrepro.stages.models import FID_WEIGHTS, ULTRALYTICS_RELEASE
from weedrepro.utils.io import ROOT_DIRECTORY
from weedrepro.workflow.record import Key

IMAGE_COUNT = 12
RUN_PATH = Path("runs", "paper-3seasonweeddet10")
SHORT_RUN_OVERRIDES = [
    "adapter.epochs=1",
    "sampler.steps=2",
    "detector.epochs=2",
    "detector.close_mosaic=1",
    "quality.per_class=2",
    "quality.examples=1",
    "fast.trial_sites=3",
    "fast.steps=2",
    "split.validation=0.1",
    "replications=1",
]
# 7.5 GB is what a GPU of 8 GB has free.
FULL_SIZE_OVERRIDES = ["compute.gpu_memory_gb=7.5", *os.environ.get("FULL_SIZE_SETTINGS", "").split()]
TOY_OVERRIDES = ["photos.long_side_px=128", "detector.imgsz=64", "quality.input_px=75", "compute.device=cpu"]


class Mirror(NamedTuple):
    """A `server` of the models and the data in `workspace / "site"`, and the command-line `options` that suit them."""

    workspace: Path
    server: Any
    options: list[str]
    is_full_size: bool


def save_models(site_directory, is_full_size):
    """Save every model that the profiles download under `site_directory`, with random weights."""
    torch.manual_seed(0)
    with architectures.get_fastest_device():
        base_directory = site_directory / "stable-diffusion-v1-5/stable-diffusion-v1-5"
        unet = architectures.save_stable_diffusion(base_directory, is_full_size)
        architectures.save_ip_adapter(site_directory / "h94/IP-Adapter", unet, is_full_size)
        architectures.save_bioclip(site_directory / "imageomics/bioclip", is_full_size)
        architectures.save_cmmd_clip(site_directory / "openai/clip-vit-large-patch14-336", is_full_size)
    architectures.save_fid_network(site_directory / FID_WEIGHTS)
    for file_name in ("yolo11l.pt", "yolo11s.pt"):
        architectures.save_yolo(site_directory / ULTRALYTICS_RELEASE / file_name, is_full_size)


def redirect_downloads(patch, url, cache_directory):
    """Send the downloads of this process and its subprocesses to `url`, and cache models in `cache_directory`."""
    for name, value in get_mirror_environment(url, cache_directory).items():
        patch.setenv(name, value)
    # huggingface_hub read the environment when this process imported it.
    patch.setattr(constants, "ENDPOINT", url)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    patch.setattr("huggingface_hub.hf_api.api.endpoint", url)


@pytest.fixture(scope="module", params=["toy", pytest.param("full", marks=pytest.mark.full_size)])
def mirror(request, tmp_path_factory):
    is_full_size = request.param == "full"
    workspace = tmp_path_factory.mktemp("paper")
    site_directory = workspace / "site"
    save_models(site_directory, is_full_size)
    options = format_overrides(*SHORT_RUN_OVERRIDES, *(FULL_SIZE_OVERRIDES if is_full_size else TOY_OVERRIDES))
    with serve_directory(site_directory) as server, pytest.MonkeyPatch.context() as patch:
        publish_record(site_directory, server.url, IMAGE_COUNT, downscale_factor=1 if is_full_size else 16)
        redirect_downloads(patch, server.url, workspace / "cache")
        yield Mirror(workspace, server, options, is_full_size)


def run_paper_profile(mirror, *arguments):
    """Run the profile `paper` with further `arguments`, and return its output. Only full size gets a subprocess."""
    execute_command = run_command if mirror.is_full_size else invoke_command
    return execute_command(mirror.workspace, "run", "--profile", "paper", *mirror.options, *arguments)


@pytest.mark.usefixtures("mock_kernels")
def test_dry_run_writes_nothing_and_one_arm_downloads_only_what_it_needs(mirror):
    plan = run_paper_profile(mirror, "--dry-run")
    for text in ("3seasonweeddet10 (", "imageomics/bioclip (", "5 x fit_detector", "caches, while", "Memory: 12 GB"):
        assert text in plan
    assert [path.name for path in mirror.workspace.iterdir()] == ["site"]

    mirror.server.request_log.clear()
    output = run_paper_profile(mirror, "--arms", "copy_paste_1.0", "--set", "rehearse=false")
    assert "Downloading 3seasonweeddet10 (" in output
    assert "THESE COUNTS DIFFER" in output
    assert {path.split("/")[0] for _, path, _ in mirror.server.request_log} == {"api", "records", "ultralytics"}
    table = (mirror.workspace / RUN_PATH / "tables" / "table1_map50_95.md").read_text(encoding="utf-8")
    assert table.splitlines()[-1].count("not run") == 4


@pytest.mark.usefixtures("mock_kernels")
def test_paper_profile_runs_the_whole_experiment(mirror):
    output = run_paper_profile(mirror)
    print(output)  # with `-s`, this shows the timings of a full-size run
    if "rehearse=false" not in mirror.options:
        assert output.index("expect roughly") < output.index("== 02_adapter")
    assert "of the test images have a near-duplicate in the training split" in output

    run_directory = mirror.workspace / RUN_PATH
    assert len(pd.read_csv(run_directory / "scores.csv").query("`class` == 'all'").dropna()) == 5
    assert {"fid", "cmmd"} <= set(pd.read_csv(run_directory / "quality.csv").metric)
    assert not pd.read_csv(run_directory / "instances.csv").failed.any()
    assert len(list(run_directory.glob("figures/fig*.png"))) == 10
    assert set(pd.read_csv(run_directory / "tables" / "claims.csv").verdict) == {"not tested by this run"}
    report = (run_directory / "report.html").read_text(encoding="utf-8")
    assert "of Real only failed to converge" in report  # its initial weights are random

    adapter_name = read_result_names(run_directory, "adapters")[Key("adapter", 1, "synthetic_bioclip")]
    adapter_directory = mirror.workspace / "store" / adapter_name
    published_path = mirror.workspace / "site/h94/IP-Adapter/models/ip-adapter-plus_sd15.safetensors"
    with (
        safe_open(published_path, "pt") as published,
        safe_open(adapter_directory / "before_adapter.safetensors", "pt") as initial,
    ):
        tensor_names = published.keys()
        changed_names = [
            name for name in tensor_names if not published.get_tensor(name).equal(initial.get_tensor(name))
        ]
        assert changed_names == ["image_proj.proj_in.weight"]
        assert initial.metadata().keys() == {"encoder", "encoder_digest", "base_digest"}
        assert initial.metadata()["encoder"] == "imageomics/bioclip (pooled)"
    assert np.isfinite(json.loads((adapter_directory / "training.json").read_bytes())["losses"]).all()


def mock_launcher_process(patch):
    """Make the next `subprocess.Popen`, which must start run_all.py, run the command in this process instead."""
    popen_class = subprocess.Popen

    def run_in_process(command, *, env, **_):
        patch.setattr(subprocess, "Popen", popen_class)
        _python, script_path, *arguments = command
        assert script_path == ROOT_DIRECTORY / "run_all.py"
        with mock.patch.dict(os.environ, env):
            output = invoke_command(Path.cwd(), "run", *arguments)
        return mock.Mock(stdout=output.splitlines(keepends=True), poll=lambda: 0, wait=lambda: 0)

    patch.setattr(subprocess, "Popen", run_in_process)


def run_colab_session(mirror, drive_directory, local_directory):
    """Execute colab.ipynb on a new machine, without the cells that set parameters and mount the Drive."""
    device = architectures.get_fastest_device() if mirror.is_full_size else "cpu"
    options = format_overrides(
        "split.min_boxes=0",
        "rehearse=false",
        "arms=synthetic_clip,fresh_paste",
        "fast.use=true",
        f"compute.device={device}",
    )
    drive = mock.Mock()
    namespace = {
        "drive": drive,
        "drive_folder": drive_directory,
        "local_folder": local_directory,
        "code_folder": ROOT_DIRECTORY,
        "python": [sys.executable],
        "data": "3seasonweeddet10",
        "options": [*mirror.options, *options],
    }
    cells = nbformat.read(ROOT_DIRECTORY / "colab.ipynb", as_version=4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code" and not cell.metadata.get("tags")]
    write_colab_ipython_config(local_directory / "ipython")
    with pytest.MonkeyPatch.context() as patch, mock.patch("IPython.display.display") as display:
        patch.chdir(local_directory)
        patch.setenv("IPYTHONDIR", str(local_directory / "ipython"))
        redirect_downloads(patch, mirror.server.url, local_directory / "cache")
        if not mirror.is_full_size:
            mock_launcher_process(patch)
        exec("\n".join(sources), namespace)
    drive.flush_and_unmount.assert_called_once()
    assert "Mean mAP@50:95 on the test split" in display.call_args.args[0]["text/html"]


@pytest.mark.usefixtures("mock_kernels")
def test_colab_notebook_resumes_from_the_store_alone(mirror):
    drive_directory = mirror.workspace / "drive"
    local_directory = mirror.workspace / "machine"
    run_directory = drive_directory / "run"
    run_colab_session(mirror, drive_directory, local_directory)
    assert not pd.read_csv(run_directory / "sampler_trial.csv").empty
    assert (run_directory / "figures" / "sampler_trial.png").exists()
    result_names = list_stored_results(drive_directory)
    scores = (run_directory / "scores.csv").read_bytes()

    shutil.rmtree(local_directory)
    shutil.rmtree(run_directory)
    mirror.server.commit = "b" * 40  # a model's repository has got a new commit since the first session
    run_colab_session(mirror, drive_directory, local_directory)
    assert list_stored_results(drive_directory) == result_names
    assert (run_directory / "scores.csv").read_bytes() == scores
