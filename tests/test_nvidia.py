"""GPU detection: a run uses the GPU, or stops with a remedy. nvidia-smi is a mock; torch is real, and has no GPU."""

import os
import sys

import pytest
import torch

from weedrepro import nvidia
from weedrepro.cli import main
from weedrepro.errors import UserError
from weedrepro.nvidia import Gpu, list_usable_gpu_names, query_gpus, select_cuda_build
from weedrepro.settings import select_default_profile
from weedrepro.utils.device import get_compute_dtype, get_device, needs_loss_scaling
from weedrepro.workflow.executors import SlurmExecutor
from weedrepro.workflow.machine import ComputeOptions, build_worker_environments, get_gpu_names
from weedrepro.workflow.store import create_job

pytestmark = pytest.mark.skipif(os.name == "nt" or torch.cuda.is_available(), reason="needs a shell, and no real GPU")


def write_shell_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n", encoding="utf-8")
    path.chmod(0o755)


@pytest.fixture
def install_mock_driver(tmp_path, monkeypatch):
    """Yield a function that puts a mock `nvidia-smi` on PATH.

    Without a `capability`, the mock rejects that query, as drivers before 510 do.
    """

    def write_nvidia_smi(name, version="", capability="", exit_status=0):
        capability_case = f'echo "{capability}"; exit 0' if capability else 'echo "not a valid field"; exit 2'
        name_case = f'echo "{name}, {version}"; exit {exit_status}'
        body = f'case "$1" in *compute_cap*) {capability_case};; *) {name_case};; esac'
        write_shell_script(tmp_path / "nvidia-smi", body)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    get_gpu_names.cache_clear()
    yield write_nvidia_smi
    get_gpu_names.cache_clear()


@pytest.mark.parametrize(
    ("drivers_and_capabilities", "expected_name"),
    [
        ([(580, 7.5)], "cu132"),
        ([(590, 12.0)], "cu132"),
        ([(550, 8.6)], "cu126"),
        ([(580, 7.0)], "cu126"),
        ([(580, 9.0), (580, 6.1)], "cu126"),
        ([(570, 12.0)], None),
        ([(470, 0)], None),
        ([], None),
    ],
)
def test_select_cuda_build_supports_the_driver_and_every_gpu(drivers_and_capabilities, expected_name):
    cuda_build = select_cuda_build([Gpu("", driver, capability) for driver, capability in drivers_and_capabilities])
    assert (cuda_build and cuda_build.name) == expected_name


def test_run_with_an_old_driver_prints_the_install_command_and_writes_nothing(
    install_mock_driver, tmp_path, monkeypatch, capsys
):
    install_mock_driver("NVIDIA GeForce RTX 3060", "550.54.15", "8.6")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["weedrepro", "run", "--data", "growingsoy"])
    monkeypatch.setattr("weedrepro.commands.run.fetch_models", lambda run: pytest.fail("the run was not stopped"))
    with pytest.raises(SystemExit) as raised:
        main()
    assert raised.value.code == 2
    stderr = capsys.readouterr().err
    assert "-m uv pip install torch==2.14.1+cu126 torchvision==0.29.1+cu126" in stderr
    assert "RTX 3060 (driver 550)" in stderr
    assert [path.name for path in tmp_path.iterdir()] == ["nvidia-smi"]
    assert build_worker_environments(ComputeOptions(device="cpu"))[0]["WEEDREPRO_DEVICE"] == "cpu"


@pytest.mark.parametrize(
    ("driver_arguments", "expected_remedy"),
    [
        (("Tesla T4", "470.82"), "Update the NVIDIA driver to 580"),
        (("NVIDIA GeForce RTX 5090", "570.1", "12.0"), "Update the NVIDIA driver to 580"),
        (("Tesla K80", "535.1", "3.7"), "a GPU is too old"),
        (("Failed to initialize NVML: Driver/library version mismatch", "", "", 18), "mismatch.*\nRestart"),
    ],
)
def test_gpu_without_a_cuda_build_raises_with_the_remedy(install_mock_driver, driver_arguments, expected_remedy):
    install_mock_driver(*driver_arguments)
    with pytest.raises(UserError, match=expected_remedy):
        build_worker_environments(ComputeOptions())


def test_absent_or_hidden_gpu_selects_the_cpu_profile(install_mock_driver, monkeypatch):
    install_mock_driver("No devices were found", exit_status=6)
    assert select_default_profile("field") == "cpu"

    install_mock_driver("Tesla T4", "580.82", "7.5")
    assert query_gpus() == [Gpu("Tesla T4", 580, 7.5)]
    assert select_default_profile("field") == "gpu"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_default_profile("field") == "cpu"
    assert get_gpu_names() == {}


def test_cpu_only_torch_on_windows_raises_with_the_cuda_install_command(install_mock_driver, monkeypatch):
    def raise_cuda_not_compiled():
        raise AssertionError("Torch not compiled with CUDA enabled")

    install_mock_driver("NVIDIA GeForce RTX 4060 Laptop GPU", "581.29", "8.9")
    detected_gpus = query_gpus()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "init", raise_cuda_not_compiled)
        patch.setattr(nvidia, "query_gpus", lambda: detected_gpus)
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "executable", r"C:\My Python.exe")
        with pytest.raises(UserError, match=r'"C:\\My Python.exe" -m uv pip .*whl/cu132'):
            list_usable_gpu_names()


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA kernels")
@pytest.mark.parametrize(
    ("capability", "is_usable"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((12, 0), True)]
)
def test_gpu_is_usable_only_if_torch_has_kernels_for_it(install_mock_driver, monkeypatch, capability, is_usable):
    install_mock_driver("Mock GPU", "580.82", "{}.{}".format(*capability))
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Mock GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    if is_usable:
        assert [environment["WEEDREPRO_DEVICE"] for environment in build_worker_environments(ComputeOptions())] == [
            "cuda"
        ]
    else:
        with pytest.raises(UserError, match=r"(?s)no kernels for the Mock GPU.*\+cu126"):
            build_worker_environments(ComputeOptions())


def record_device(output_directory):
    (output_directory / str(get_device())).touch()


def test_slurm_job_that_requested_a_gpu_never_runs_on_the_cpu(tmp_path, monkeypatch):
    """A mock sbatch accepts the job, which is then executed in this process, without a GPU."""
    write_shell_script(tmp_path / "sbatch", "echo Submitted batch job 7")
    write_shell_script(tmp_path / "squeue", "")
    write_shell_script(tmp_path / "srun", "")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    device_job = create_job(tmp_path, record_device)
    workers = SlurmExecutor(ComputeOptions(scheduler="slurm"), tmp_path)
    workers.submit_job(device_job)
    slurm_job = workers.running[device_job.name][1]
    script = slurm_job.paths.submission_file.read_text(encoding="utf-8")
    assert "--gpus-per-node=1" in script
    assert "--cpus-per-task=8" in script.partition("\nsrun ")[2]

    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert "cannot use a CUDA GPU" in str(slurm_job.submission().function())
    assert not device_job.location.exists()


def test_slurm_allocation_with_an_undetected_gpu_raises(install_mock_driver, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(UserError, match="nvidia-smi lists no GPU"):
        build_worker_environments(ComputeOptions())


@pytest.mark.parametrize(
    ("gpu_name", "expected_dtype"),
    [
        ("GeForce GTX 1650 Ti", torch.float32),
        ("GTX 1660 SUPER", torch.float32),
        ("NVIDIA T400 4GB", torch.float32),
        ("Quadro T2000", torch.float32),
        ("Tesla T4", torch.float16),
        ("Tesla V100-SXM2-16GB", torch.float16),
        ("NVIDIA RTX A2000", torch.float16),
        ("NVIDIA H100", torch.float16),
    ],
)
def test_compute_dtype_is_float32_on_gpus_that_fail_in_float16(monkeypatch, gpu_name, expected_dtype):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu_name)
    device = torch.device("cuda")
    assert get_compute_dtype(device) == expected_dtype
    assert needs_loss_scaling(device) == (expected_dtype == torch.float16)
