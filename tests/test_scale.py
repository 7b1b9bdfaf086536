"""Execution on several workers, several GPUs, and Slurm."""

import re
import subprocess
import sys

import pandas as pd
import pytest
from command import run_command
from one_node_slurm import cancel_job, run_slurm_command, start_slurm_cluster, wait_until

from weedrepro.errors import UserError
from weedrepro.workflow import machine
from weedrepro.workflow.machine import ComputeOptions, build_worker_environments, derive_cpu_only_options

# The starter detector, so that the compared scores are not all zero.
OVERRIDES = [
    "replications=1",
    "base.unet.epochs=0",
    "detector.start=starter",
    "detector.imgsz=128",
    "detector.epochs=4",
]


def list_worker_resources(options):
    """Return the GPU index and the thread count of each worker that the compute `options` start."""
    return [
        (environment.get("CUDA_VISIBLE_DEVICES"), environment["OMP_NUM_THREADS"])
        for environment in build_worker_environments(options)
    ]


def test_workers_divide_gpus_and_cores(monkeypatch):
    monkeypatch.setattr(machine, "get_gpu_names", lambda: {"2": "a", "5": "b"})
    monkeypatch.setattr(machine, "count_cores", lambda: 16)
    monkeypatch.setattr(machine, "get_memory_gb", lambda: 64)
    assert list_worker_resources(ComputeOptions()) == [("2", "8"), ("5", "8")]
    assert list_worker_resources(ComputeOptions(workers=3)) == [("2", "5"), ("5", "5"), ("2", "5")]
    assert list_worker_resources(derive_cpu_only_options(ComputeOptions(memory_gb=12))) == [(None, "1")] * 16


def test_cuda_device_without_a_gpu_raises(monkeypatch):
    monkeypatch.setattr(machine, "get_gpu_names", dict)
    with pytest.raises(UserError, match="compute.device is cuda, but there is none"):
        list_worker_resources(ComputeOptions(device="cuda"))


def wait_for_running_job(store, function_name):
    """Return the Slurm job ID of a job of `function_name` once it has a staging directory in `store`."""

    def find_job_id():
        for line in run_slurm_command("squeue", "-h", "-t", "R", "-o", "%A %j").splitlines():
            job_id, job_name = line.split(maxsplit=1)
            if job_name.startswith(f"{function_name}-") and (store / "drafts" / job_name).exists():
                return job_id
        return None

    return wait_until(find_job_id)


@pytest.mark.slurm
def test_results_match_on_one_worker_two_workers_and_interrupted_slurm(toy, tmp_path, monkeypatch):
    def build_arguments(name, *overrides):
        flags = [argument for override in (*OVERRIDES, *overrides) for argument in ("--set", override)]
        return ["run", "--profile", str(toy / "toy.yaml"), "--out", name, "--store", f"{name} store", *flags]

    store = tmp_path / "slurm store"
    slurm_arguments = build_arguments("slurm", "compute.scheduler=slurm", "compute.partition=toy")
    slurm_command = [sys.executable, "-m", "weedrepro", *slurm_arguments]
    with start_slurm_cluster(monkeypatch):
        driver = subprocess.Popen(slurm_command, cwd=tmp_path)
        timed_out_id = wait_for_running_job(store, "fit_adapter")
        run_slurm_command("scancel", "--signal=USR2", timed_out_id)  # Slurm's warning of the time limit
        canceled_id = wait_for_running_job(store, "paint_sites")
        cancel_job(canceled_id)
        suspended_id = wait_for_running_job(store, "fit_detector")
        run_slurm_command("scancel", "--signal=STOP", suspended_id)
        driver.kill()
        driver.wait()

        # A second driver must attach to the suspended job instead of submitting it again.
        driver = subprocess.Popen(slurm_command, cwd=tmp_path, stderr=subprocess.PIPE)
        assert any(b"real-only detectors" in chunk for chunk in iter(driver.stderr.read1, b""))
        run_slurm_command("scancel", "--signal=CONT", suspended_id)
        driver.communicate()
        assert driver.returncode == 0

        assert b"Requeued job" in (store / "slurm" / f"{timed_out_id}_0_log.out").read_bytes()
        recorded_ids = {path.read_text(encoding="utf-8") for path in store.glob("slurm/*.id")}
        assert {timed_out_id, suspended_id} <= recorded_ids
        assert canceled_id not in recorded_ids
        scripts = [path.read_text(encoding="utf-8") for path in store.glob("slurm/*.sh")]
        assert scripts
        assert all(re.search("^srun .*--cpus-per-task=1", script, re.MULTILINE) for script in scripts)

        invalid_arguments = build_arguments("invalid", "compute.scheduler=slurm", "compute.partition=missing")
        assert "Slurm refused" in run_command(tmp_path, *invalid_arguments, exits=2)

    for worker_count in (1, 2):
        run_command(tmp_path, *build_arguments(str(worker_count), f"compute.workers={worker_count}"))
    assert pd.read_csv(tmp_path / "slurm" / "scores.csv")["ap50"].max() > 0
    for file_name in ("scores.csv", "instances.csv", "quality.csv"):
        contents = {(tmp_path / run_name / file_name).read_bytes() for run_name in ("slurm", "1", "2")}
        assert len(contents) == 1
