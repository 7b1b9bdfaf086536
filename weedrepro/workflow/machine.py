"""Detect this machine's cores, memory and GPUs, and divide them among workers."""

import os
import platform
from functools import cache
from typing import Literal

import psutil
from joblib import cpu_count
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from weedrepro.nvidia import create_unusable_gpu_error, list_usable_gpu_names, query_gpus
from weedrepro.utils.options import Options

CPU_ONLY_JOB_MEMORY_GB = 1.0


class ComputeOptions(Options):
    """The `compute` settings: where jobs run, and with which resources."""

    workers: NonNegativeInt = 0  # 0 means one per GPU, or as many as the cores and the memory allow
    threads: PositiveInt = 1  # per CPU worker; GPU workers divide all cores among them
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    memory_gb: PositiveFloat = 2.5  # RAM that one worker needs
    least_gpu_gb: NonNegativeFloat = 0  # minimum GPU memory that --dry-run checks for
    gpu_memory_gb: NonNegativeFloat = 0  # if above 0, the maximum GPU memory of one worker
    scheduler: Literal["local", "slurm"] = "local"
    partition: str = ""
    account: str = ""
    minutes: PositiveInt = 240  # Slurm's time limit, after which a job is requeued
    gpus: NonNegativeInt = 1  # per Slurm job

    def build_environment(self, thread_count: int) -> dict[str, str]:
        """Return the environment variables that give a worker its device, GPU memory limit and `thread_count`."""
        return {
            "WEEDREPRO_DEVICE": self.device,
            "WEEDREPRO_GPU_GB": str(self.gpu_memory_gb),
            "OMP_NUM_THREADS": str(thread_count),
            "MKL_NUM_THREADS": str(thread_count),
        }


def has_gpu() -> bool:
    """Return whether an NVIDIA GPU is installed or was requested from Slurm. If so, failing to use it is an error."""
    return bool(query_gpus() or os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS"))


@cache
def get_gpu_names() -> dict[str, str]:
    """Return the name of each usable CUDA device by its id. torch is not imported if there is no GPU."""
    if not has_gpu():
        return {}
    names = list_usable_gpu_names()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    device_ids = visible_devices.split(",") if visible_devices else map(str, range(len(names)))
    return dict(zip(device_ids, names, strict=False))


def get_gpu_memory_gb() -> float:
    """Return the memory of the smallest GPU in GiB, or 0 if there is none."""
    gpu_count = len(get_gpu_names())
    if not gpu_count:
        return 0
    import torch

    return min(torch.cuda.get_device_properties(index).total_memory for index in range(gpu_count)) / 2**30


def count_cores() -> int:
    """Return the number of physical cores, within the limits of the container if there is one."""
    return cpu_count(only_physical_cores=True)


def get_memory_gb() -> float:
    """Return the total RAM in GiB."""
    return psutil.virtual_memory().total / 2**30


def build_worker_environments(options: ComputeOptions) -> list[dict[str, str]]:
    """Choose the number of local workers for `options`, and return the environment variables of each."""
    if options.device == "cuda" and not get_gpu_names():
        raise create_unusable_gpu_error("compute.device is cuda, but there is none.")
    gpu_ids = list(get_gpu_names()) if options.device in ("auto", "cuda") else []
    uses_mps = options.device == "mps" or (options.device == "auto" and platform.platform().startswith("macOS"))
    max_by_device = len(gpu_ids) or (1 if uses_mps else count_cores() // options.threads)
    max_by_memory = int(get_memory_gb() / options.memory_gb)
    worker_count = options.workers or max(1, min(max_by_device, max_by_memory))

    # The workers divide all cores among them. The thread count affects rounding, so `device=cpu` keeps it fixed.
    thread_count = options.threads if options.device == "cpu" else max(options.threads, count_cores() // worker_count)
    environment = options.build_environment(thread_count)
    if not gpu_ids:
        return [environment] * worker_count
    return [
        environment | {"WEEDREPRO_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": gpu_ids[index % len(gpu_ids)]}
        for index in range(worker_count)
    ]


def derive_cpu_only_options(options: ComputeOptions) -> ComputeOptions:
    """Return options for jobs that load no network. They run locally, on every core unless `options` limits them."""
    worker_count = options.workers if options.device == "cpu" and options.scheduler == "local" else 0
    return ComputeOptions(device="cpu", workers=worker_count, memory_gb=CPU_ONLY_JOB_MEMORY_GB)
