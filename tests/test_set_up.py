"""The declared dependencies, their pins, and the demo's downloads."""

import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from command import format_overrides, run_command
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from weedrepro.utils.io import ROOT_DIRECTORY

PLATFORMS = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"]
GPU_PACKAGE_PREFIXES = ("nvidia-", "cuda-", "triton")  # torch pins these itself


def read_project_table():
    return tomllib.loads((ROOT_DIRECTORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_requires_python_excludes_the_release_that_torchvision_excludes():
    specifier = SpecifierSet(read_project_table()["requires-python"])
    assert list(specifier.filter(["3.13.9", "3.14.0", "3.14.1", "3.14.2", "3.15.0"])) == ["3.14.0", "3.14.2"]


def test_ultralytics_range_excludes_incompatible_and_untested_releases():
    requirements = map(Requirement, read_project_table()["dependencies"])
    ultralytics = next(requirement for requirement in requirements if requirement.name.startswith("ultralytics"))
    constraints = (ROOT_DIRECTORY / "constraints.txt").read_text(encoding="utf-8")
    pinned_version = Version(re.findall(rf"^{ultralytics.name}==(\S+)", constraints, re.MULTILINE)[0])
    next_version = f"{pinned_version.major}.{pinned_version.minor}.{pinned_version.micro + 1}"
    candidates = ["8.4.0", "8.4.140", "8.4.170", str(pinned_version), next_version]
    assert list(ultralytics.specifier.filter(candidates)) == [str(pinned_version)]


def test_conda_environment_omits_development_tools():
    environment = yaml.safe_load((ROOT_DIRECTORY / "environment.yml").read_text(encoding="utf-8"))
    assert environment["dependencies"][-1] == {"pip": ["-c constraints.txt", "-e ."]}


def parse_pinned_names(requirements):
    """Return the canonical name of each package that the text `requirements` pins."""
    return set(map(canonicalize_name, re.findall(r"^([\w.-]+)==", requirements, re.MULTILINE)))


def resolve_dependencies(platform):
    """Resolve the project's dependencies to wheels for `platform`, and return the finished uv process."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra=dev", "--only-binary=:all:"]
    command += ["-c", "constraints.txt", "--python-platform", platform, "--python-version", "3.14"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    return subprocess.run(command, cwd=ROOT_DIRECTORY, env=environment, capture_output=True, text=True)


@pytest.mark.network
def test_pinned_versions_have_wheels_for_every_platform():
    pinned_names = parse_pinned_names((ROOT_DIRECTORY / "constraints.txt").read_text(encoding="utf-8"))
    with ThreadPoolExecutor(len(PLATFORMS)) as pool:
        processes = list(pool.map(resolve_dependencies, PLATFORMS))
    for process in processes:
        assert process.returncode == 0, (process.args, process.stderr)
        required_names = parse_pinned_names(process.stdout)
        assert [name for name in required_names - pinned_names if not name.startswith(GPU_PACKAGE_PREFIXES)] == []
        assert {name for name in required_names if name.startswith("opencv")} == {"opencv-python-headless"}


@pytest.mark.network
def test_demo_downloads_its_models_into_an_empty_cache_and_then_works_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    overrides = format_overrides(
        "photos.simulated=12", "split.min_boxes=0", "adapter.epochs=1", "sampler.steps=2", "quality.per_class=2"
    )
    arguments = ["run", "--replications", "1", "--to", "3", *overrides]
    plan = run_command(tmp_path, *arguments, "--dry-run")
    assert "facebook/dinov2-small (0.09 GB)" in plan
    assert "timm/inception_v3.tv_in1k (0.10 GB)" in plan
    assert not list(tmp_path.rglob("*.safetensors"))

    assert run_command(tmp_path, *arguments).count("Downloading timm/") == 2
    assert len(list(tmp_path.glob("cache/hub/*/snapshots/*/model.safetensors"))) == 3
    assert (tmp_path / "runs" / "demo-simulated" / "quality.csv").exists()

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline_plan = run_command(tmp_path, *arguments, "--dry-run", "--store", "another")
    assert "Downloads: none" in offline_plan
    assert "Missing: nothing" in offline_plan
