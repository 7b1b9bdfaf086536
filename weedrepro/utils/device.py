"""Select a worker's torch device, precision and batch size, and load pretrained networks onto that device."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from weedrepro.nvidia import FLOAT16_UNSAFE_GPU_PATTERN, list_usable_gpu_names

GRADIENT_CHECKPOINTING_BELOW_GB = 12
CPU_BATCH_PIXEL_COUNT = 2**17  # a CPU is fastest while a batch fits in its cache
GPU_BATCH_PIXEL_COUNT = 2**21


def _get_gpu_memory_limit_gb() -> float:
    """Return the GPU memory limit in `WEEDREPRO_GPU_GB`, or 0 if there is none."""
    return float(os.environ.get("WEEDREPRO_GPU_GB", 0))


def _detect_device_type() -> str:
    """Return the first available of "cuda", "mps" and "cpu"."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


@cache
def _initialize_device(name: str, memory_limit_gb: float) -> torch.device:
    """Return the device `name`. For CUDA, check that torch can use it and apply a nonzero `memory_limit_gb`."""
    if name == "auto":
        name = _detect_device_type()
    if name == "cuda":
        list_usable_gpu_names()
        if memory_limit_gb:
            _, total_bytes = torch.cuda.mem_get_info()
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory_limit_gb * 2**30 / total_bytes))
    return torch.device(name)


def get_device() -> torch.device:
    """Return the device of the setting `compute.device`, which a worker receives in `WEEDREPRO_DEVICE`."""
    return _initialize_device(os.environ.get("WEEDREPRO_DEVICE", "cpu"), _get_gpu_memory_limit_gb())


def has_limited_memory(device: torch.device) -> bool:
    """Return whether Stable Diffusion should train with gradient checkpointing on `device`."""
    if device.type == "cuda":
        memory_gb = _get_gpu_memory_limit_gb() or torch.cuda.mem_get_info()[1] / 2**30
        return memory_gb < GRADIENT_CHECKPOINTING_BELOW_GB
    return device.type == "mps"


def has_native_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions."""
    return torch.cpu._is_avx512_bf16_supported()


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype for mixed precision on `device`.

    It is float16, as in the authors' training, on a GPU that computes it correctly. It is bfloat16 on a CPU with
    native support (emulation is slow), and float32 otherwise.
    """
    if device.type == "cuda":
        return torch.float32 if FLOAT16_UNSAFE_GPU_PATTERN.search(torch.cuda.get_device_name(device)) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and has_native_bfloat16() else torch.float32


def needs_loss_scaling(device: torch.device) -> bool:
    """Return whether `device` computes in float16, in which small gradients underflow."""
    return get_compute_dtype(device) == torch.float16


def create_autocast(device: torch.device) -> torch.autocast:
    """Return an autocast context for the compute dtype of `device`. It is disabled for float32."""
    dtype = get_compute_dtype(device)
    if dtype == torch.float32:
        return torch.autocast("cpu", enabled=False)
    return torch.autocast(device.type, dtype)


def get_inference_batch_size(side_px: int, device: torch.device) -> int:
    """Return the batch size on `device` for a frozen network whose input is a square image of `side_px`."""
    pixel_count = CPU_BATCH_PIXEL_COUNT if device.type == "cpu" else GPU_BATCH_PIXEL_COUNT
    return max(1, pixel_count // side_px**2)


def halve_batch_size_on_oom(batch_size: int, error: RuntimeError) -> int:
    """Return half of `batch_size`, rounded up. Re-raise `error` if it is not out-of-memory or `batch_size` is 1."""
    if batch_size == 1 or "out of memory" not in str(error):  # MPS has no exception class for out-of-memory
        raise error
    error.__traceback__ = None  # its frames reference the tensors of the failed batch
    gc.collect()
    torch.cuda.empty_cache()
    return (batch_size + 1) // 2


def map_batches[Item, Output](
    function: Callable[[Sequence[Item]], Output], items: Sequence[Item], batch_size: int
) -> Iterator[Output]:
    """Yield `function(batch)` for consecutive batches of `items`.

    After an out-of-memory error, `batch_size` is halved for the failed batch and all later ones.
    """
    start = 0
    while batch := list(items[start : start + batch_size]):
        try:
            output = function(batch)
        except RuntimeError as error:
            batch_size = halve_batch_size_on_oom(len(batch), error)
            continue
        start += len(batch)
        yield output


def load_timm_model(source: str) -> Any:
    """Load a pretrained timm model in evaluation mode from `source`, a Hugging Face id or a directory."""
    import timm

    scheme = "local-dir" if Path(source).is_dir() else "hf-hub"
    return timm.create_model(f"{scheme}:{source}", pretrained=True).eval().to(get_device())


def normalize_images(images: torch.Tensor, mean: Sequence[float], std: Sequence[float]) -> torch.Tensor:
    """Scale channels-first uint8 `images` to [0, 1], and normalize them with the per-channel `mean` and `std`."""
    channel_mean = torch.tensor(mean, device=images.device)[:, None, None]
    channel_std = torch.tensor(std, device=images.device)[:, None, None]
    return (images / 255 - channel_mean) / channel_std
