"""Detect this machine's NVIDIA GPUs, and select the CUDA build of torch that supports them.

The launcher imports this module before any dependency is installed, so its top-level imports are all from the
standard library.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from weedrepro.errors import UserError

NO_GPU_EXIT_CODES = (6, 9)  # nvidia-smi's "no devices were found" and "the driver is not loaded"
# Names of the GPUs on which float16 training gives NaN losses or a mAP of zero. The list is from Ultralytics.
FLOAT16_UNSAFE_GPU_PATTERN = re.compile(r"\b(16[356]0|T(400|550|600|1000|1200|2000)\b|K40m)", re.IGNORECASE)


class Gpu(NamedTuple):
    """A GPU as nvidia-smi reports it."""

    name: str
    driver: int  # the driver's major version
    capability: float  # the compute capability, or 0 if the driver is too old to report it


class CudaBuild(NamedTuple):
    """A wheel variant of torch, with the drivers and compute capabilities that it supports."""

    name: str
    min_driver: int
    min_capability: float
    max_capability: float
    last_versions: tuple[str, str] | None = None  # of torch and torchvision, if the pinned ones may lack this build

    def supports_gpu(self, gpu: Gpu) -> bool:
        """Return whether this build runs on `gpu` with its current driver."""
        return gpu.driver >= self.min_driver and self.min_capability <= gpu.capability <= self.max_capability


# From PyTorch's RELEASE.md, newest first. PyPI has the newest build for Linux, and no CUDA build for Windows.
CUDA_BUILDS = (CudaBuild("cu132", 580, 7.5, float("inf")), CudaBuild("cu126", 525, 5.0, 9.0, ("2.14.1", "0.29.1")))
NEWEST_CUDA_BUILD = CUDA_BUILDS[0]


def _query_nvidia_smi(fields: str) -> subprocess.CompletedProcess[str]:
    """Run nvidia-smi for the comma-separated `fields`. Its stdout has one CSV row per GPU."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")


def query_gpus() -> list[Gpu]:
    """Return the GPUs that the driver lists, whether or not torch can use them.

    The list is empty if `CUDA_VISIBLE_DEVICES` hides all GPUs. Raise `UserError` if the driver fails.
    """
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    name_query = _query_nvidia_smi("name,driver_version")
    if name_query.returncode in NO_GPU_EXIT_CODES:
        return []
    if name_query.returncode != 0:
        output = (name_query.stdout + name_query.stderr).strip()
        raise UserError(
            f"The NVIDIA driver does not work. nvidia-smi reports: {output}\n"
            "Restart the computer, or reinstall the driver. To run without a GPU, use --profile cpu."
        )
    rows = name_query.stdout.splitlines()
    capability_query = _query_nvidia_smi("compute_cap")  # drivers before 510 reject this field
    capabilities = re.findall(r"^\d+\.\d+$", capability_query.stdout, re.MULTILINE)
    if not capabilities:
        capabilities = ["0"] * len(rows)
    gpus = []
    for row, capability in zip(rows, capabilities, strict=False):
        name, driver_version = row.rsplit(", ", 1)
        driver_major_version = int(driver_version.partition(".")[0])
        gpus.append(Gpu(name, driver_major_version, float(capability)))
    return gpus


def select_cuda_build(gpus: Sequence[Gpu]) -> CudaBuild | None:
    """Return the newest build that supports all of `gpus`, or None if there is no such build or `gpus` is empty."""
    if not gpus:
        return None
    for cuda_build in CUDA_BUILDS:
        if all(cuda_build.supports_gpu(gpu) for gpu in gpus):
            return cuda_build
    return None


def is_on_pypi(cuda_build: CudaBuild) -> bool:
    """Return whether `cuda_build` is the one that PyPI serves for this operating system."""
    return cuda_build == NEWEST_CUDA_BUILD and sys.platform == "linux"


def get_uv_install_arguments(
    python: str, cuda_build: CudaBuild, torch_version: str, torchvision_version: str
) -> list[str]:
    """Return the uv arguments that install `cuda_build` of torch and torchvision for the interpreter `python`.

    `cuda_build.last_versions`, if set, overrides `torch_version` and `torchvision_version`.
    """
    if cuda_build.last_versions:
        torch_version, torchvision_version = cuda_build.last_versions
    # The local version label makes uv replace another build of the same release.
    requirements = [
        f"torch=={torch_version}+{cuda_build.name}",
        f"torchvision=={torchvision_version}+{cuda_build.name}",
    ]
    index_url = f"https://download.pytorch.org/whl/{cuda_build.name}"
    return ["pip", "install", *requirements, "--python", python, "--compile-bytecode", "--index", index_url]


def _format_install_command(cuda_build: CudaBuild) -> str:
    """Return the shell command that installs `cuda_build` into the running interpreter, which may have no pip."""
    from importlib.metadata import version

    torch_version = version("torch").partition("+")[0]
    torchvision_version = version("torchvision").partition("+")[0]
    arguments = get_uv_install_arguments(sys.executable, cuda_build, torch_version, torchvision_version)
    command = [sys.executable, "-m", "uv", *arguments]
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)


def _simulate_driver_update(gpu: Gpu) -> Gpu:
    """Return `gpu` with the driver that the newest build needs. An unknown capability is assumed to suffice."""
    return Gpu(gpu.name, NEWEST_CUDA_BUILD.min_driver, gpu.capability or NEWEST_CUDA_BUILD.min_capability)


def _describe_remedy(gpus: Sequence[Gpu]) -> str:
    """Return the instruction that makes `gpus` usable by torch, or the reason why none does."""
    if not gpus:
        return "nvidia-smi lists no GPU. Check the driver, CUDA_VISIBLE_DEVICES and, on Slurm, compute.partition."
    unique_descriptions = dict.fromkeys(f"{gpu.name} (driver {gpu.driver})" for gpu in gpus)
    description = ", ".join(unique_descriptions)
    if cuda_build := select_cuda_build(gpus):
        return f"Install the CUDA build for {description}, and run again:\n  {_format_install_command(cuda_build)}"
    if select_cuda_build([_simulate_driver_update(gpu) for gpu in gpus]):
        min_driver = NEWEST_CUDA_BUILD.min_driver
        return f"No CUDA build supports {description}. Update the NVIDIA driver to {min_driver} or newer."
    return f"No CUDA build supports {description}: a GPU is too old, or the compute capabilities differ too much."


def create_unusable_gpu_error(cause: str) -> UserError:
    """Return the error for a torch that cannot use a GPU. Its message has `cause` and the remedy."""
    from importlib.metadata import version

    remedy = _describe_remedy(query_gpus())
    return UserError(
        f"torch {version('torch')} cannot use a CUDA GPU here: {cause}\n{remedy}\n"
        "To run without a GPU, use --profile cpu."
    )


def _is_architecture_compatible(architecture: str, device_capability: tuple[int, int]) -> bool:
    """Return whether code for `architecture`, such as `sm_86`, runs on a GPU of `device_capability`.

    A binary (`sm_XY`) runs on later GPUs of the same major version. PTX (`compute_XY`) runs on every later GPU.
    """
    code_type, major, minor = re.findall(r"([a-z]+)_(\d+)(\d)", architecture)[0]
    if (int(major), int(minor)) > device_capability:
        return False
    return code_type == "compute" or int(major) == device_capability[0]


def list_usable_gpu_names() -> list[str]:
    """Return the name of each GPU that is visible to torch.

    Raise `UserError` if there is none, or if torch has no kernels for one of them.
    """
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the driver is too old; torch was built without CUDA
        cause = str(error).splitlines()[0]
        raise create_unusable_gpu_error(cause) from None
    gpu_names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if not torch.version.cuda:  # a ROCm build, whose architectures have other names
        return gpu_names
    architectures = torch.cuda.get_arch_list()
    for index, gpu_name in enumerate(gpu_names):
        device_capability = torch.cuda.get_device_capability(index)
        if not any(_is_architecture_compatible(architecture, device_capability) for architecture in architectures):
            raise create_unusable_gpu_error(f"it has no kernels for the {gpu_name}.")
    return gpu_names
