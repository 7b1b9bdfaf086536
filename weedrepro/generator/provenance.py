"""Identify a base model by its content, and read which one an adapter was trained on, without importing torch."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from weedrepro.errors import UserError
from weedrepro.utils.io import compute_sha256

KEY_MATRIX = "ip_adapter.1.to_k_ip.weight"
BASE_COMPONENTS = ("text_encoder", "unet", "vae")
# The files that `from_pretrained` reads, whole or sharded. Variants such as `model.fp16.safetensors` do not match.
WEIGHT_FILE_STEM = re.compile(r"(diffusion_pytorch_model|pytorch_model|model)(-\d+-of-\d+)?")


class AdapterHeader(NamedTuple):
    """The information about an adapter file that is available without loading its weights."""

    metadata: dict[str, str]
    token_width: int | None  # the `cross_attention_dim` of its base; None if the file is not an IP-Adapter


def read_adapter_header(path: Path) -> AdapterHeader:
    """Return the header of the safetensors file at `path`. Raise `UserError` if it is corrupt."""
    try:
        with safe_open(path, "numpy") as file:
            tensor_names = file.keys()
            token_width = file.get_slice(KEY_MATRIX).get_shape()[-1] if KEY_MATRIX in tensor_names else None
            return AdapterHeader(file.metadata() or {}, token_width)
    except SafetensorError as error:
        raise UserError(f"The adapter {path} is not a valid .safetensors file: {error}") from error


def compute_base_digest(directory: Path) -> str:
    """Return a digest of the weight files of the diffusers model in `directory`.

    Adapters store it, so the formula is a file format. The JSON files are omitted, since diffusers writes its own
    version and a path into them.
    """
    file_digests: list[str] = []
    for component in BASE_COMPONENTS:
        paths = sorted(path for path in (directory / component).glob("*") if WEIGHT_FILE_STEM.fullmatch(path.stem))
        safetensors_paths = [path for path in paths if path.suffix == ".safetensors"]
        file_digests += map(compute_sha256, safetensors_paths or [path for path in paths if path.suffix == ".bin"])
    return hashlib.sha256(" ".join(file_digests).encode()).hexdigest()[:16]
