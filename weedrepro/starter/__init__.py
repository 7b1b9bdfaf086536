"""The pretrained starter weights of the small profiles. `recipe` trains them.

The base model of every release stays in the package, so that the adapters trained on it remain usable.
"""

import shutil
from pathlib import Path

from weedrepro.generator.provenance import compute_base_digest

EXAMPLE_FILE = "example.safetensors"  # the image embeddings of the worked example, which then needs no encoder
# Keyed by a version that shipped the base. Add an entry when the starter is retrained, and never remove one.
RELEASED_BASE_DIGESTS = {"0.3.0": "7b26683702445262", "0.4.0": "42c406cbff098019"}
# Keyed by token width. Only versions up to 0.4.0 wrote adapters without a base digest, and their two bases differ in
# that width. A later base needs no entry here.
UNRECORDED_BASE_VERSIONS = {64: "0.3.0", 96: "0.4.0"}


def list_starter_bases(weights_directory: Path) -> list[Path]:
    """Return the directory of the current base in `weights_directory`, followed by those of the earlier releases."""
    return [weights_directory / "base", *sorted(weights_directory.glob("released/[!.]*"))]


def archive_released_base(weights_directory: Path) -> None:
    """Copy the base in `weights_directory` to `released/<version>` if it was released. Call before replacing it."""
    digest = compute_base_digest(weights_directory / "base")
    for version, released_digest in RELEASED_BASE_DIGESTS.items():
        if digest == released_digest:
            shutil.copytree(weights_directory / "base", weights_directory / "released" / version, dirs_exist_ok=True)
