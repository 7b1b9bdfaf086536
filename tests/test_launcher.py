"""`run_all.py` in a mock checkout: the real launcher, pip and uv, offline, with tiny wheels as the dependencies.

Starting pip takes most of an installation's CPU time, so only the tests of the uv bootstrap use it. The others hide
it, and have uv on PATH.
"""

import ast
import json
import os
import shlex
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from weedrepro import nvidia
from weedrepro.utils.io import ROOT_DIRECTORY

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses shell scripts, and PyPI's CUDA build for Linux")

LAUNCHER_FILES = ["run_all.py", *(f"weedrepro/{name}.py" for name in ("__init__", "errors", "launcher", "nvidia"))]
BASE_PYTHON = Path(sys.base_prefix, "bin", "python3.14")
HIDE_PIP = "sys.modules.update(pip=None, ensurepip=None)"
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BUILD_BACKEND = """
import os, shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    return os.path.basename(shutil.copy("weedrepro-1-py3-none-any.whl", wheel_directory))
"""
# Replaces both `weedrepro run` and pytest.
REPORT_SCRIPT = """
import importlib.metadata, json, sys
packages = {package.name: package.version for package in importlib.metadata.distributions()}
print(json.dumps({"version": sys.version_info[:2], "prefix": sys.prefix, "argv": sys.argv[1:], "packages": packages}))
"""
# Replaces PyTorch's index with a directory, and runs the real uv.
UV_WRAPPER = """#!/bin/bash
case "$*" in *"--index https://"*) exec {uv} "${{@:1:$#-2}}" --find-links {cuda_wheels};; esac
exec {uv} "$@"
"""


def write_wheel(directory, name, version, files, requirements=()):
    """Write a wheel of `files`, a mapping from path to text, into `directory`."""
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: dev"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    dist_info = f"{name}-{version}.dist-info"
    files = files | {
        f"{dist_info}/METADATA": "\n".join(metadata) + "\n",
        f"{dist_info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{dist_info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{dist_info}/RECORD"])
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, text)


def write_script(path, text):
    """Write `text` to `path`, and make it executable."""
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)


class MockCheckout:
    """A checkout in `tmp_path` with the real launcher, a local wheel index, and an isolated environment."""

    def __init__(self, tmp_path):
        self.directory = tmp_path / "my checkout"
        self.venv_directory = self.directory / ".venv"
        self.wheel_directory = tmp_path / "wheels"
        self.cuda_wheel_directory = tmp_path / "cuda-wheels"
        self.bin_directory = tmp_path / "bin"
        for directory in (self.directory / "weedrepro", self.wheel_directory, self.cuda_wheel_directory):
            directory.mkdir(parents=True)
        self.bin_directory.mkdir()
        (self.bin_directory / "python3.14").symlink_to(BASE_PYTHON)

        for name in LAUNCHER_FILES:
            shutil.copy(ROOT_DIRECTORY / name, self.directory / name)
        sources = {"pyproject.toml": PYPROJECT, "backend.py": BUILD_BACKEND, "weedrepro/__main__.py": REPORT_SCRIPT}
        sources["constraints.txt"] = "pytest==1\ntorch==3\ntorchvision==3\nuv==1\n"
        for name, text in sources.items():
            (self.directory / name).write_text(text, encoding="utf-8")

        requirements = ["torch", "torchvision", "pytest; extra == 'dev'"]
        write_wheel(self.directory, "weedrepro", "1", {"weedrepro.pth": str(self.directory)}, requirements)
        write_wheel(self.wheel_directory, "pytest", "1", {"pytest.py": REPORT_SCRIPT})
        uv_wrapper = UV_WRAPPER.format(
            uv=shlex.quote(find_uv_bin()), cuda_wheels=shlex.quote(str(self.cuda_wheel_directory))
        )
        write_wheel(self.wheel_directory, "uv", "1", {"uv-1.data/scripts/uv": uv_wrapper})
        write_script(self.bin_directory / "uv", uv_wrapper)
        for name in ("torch", "torchvision"):
            for version in ("3", "4"):
                write_wheel(self.wheel_directory, name, version, {f"{name}.py": ""})

        self.environment = {
            "PATH": str(self.bin_directory),
            "HOME": str(tmp_path),
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.wheel_directory),
            "UV_NO_CONFIG": "1",
            "UV_OFFLINE": "1",
            "UV_FIND_LINKS": str(self.wheel_directory),
        }

    def run_launcher(self, *options, python=BASE_PYTHON, preamble=HIDE_PIP):
        """Run `run_all.py` with `options` under `python`, after the statement `preamble`. Return the process."""
        source = f"import runpy, sys; {preamble}; runpy.run_path('run_all.py', run_name='__main__')"
        command = [python, "-c", source, *options]
        return subprocess.run(command, cwd=self.directory, env=self.environment, capture_output=True, text=True)

    def get_report(self, *options, **keywords):
        """Like `run_launcher`, but assert success, and return the output of `REPORT_SCRIPT`."""
        process = self.run_launcher(*options, **keywords)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout.splitlines()[-1])

    def add_gpu(self, driver_version, capability):
        """Put a mock nvidia-smi on PATH that lists one GPU with `driver_version` and `capability`."""
        script = f'case "$1" in *compute_cap*) echo {capability};; *) echo "GPU, {driver_version}";; esac'
        write_script(self.bin_directory / "nvidia-smi", f"#!/bin/sh\n{script}\n")

    def publish_cu126_wheels(self):
        """Add the cu126 builds of torch and torchvision to the mock of PyTorch's index."""
        for name, version in {"torch": "2.14.1+cu126", "torchvision": "0.29.1+cu126"}.items():
            write_wheel(self.cuda_wheel_directory, name, version, {f"{name}.py": ""})


@pytest.fixture
def checkout(tmp_path):
    return MockCheckout(tmp_path)


@pytest.fixture(scope="module")
def python_3_15():
    """Return the path of an installed Python 3.15."""
    command = [find_uv_bin(), "python", "find", "--no-project", "--system", "--offline", "3.15"]
    process = subprocess.run(command, cwd=ROOT_DIRECTORY.anchor, capture_output=True, text=True)
    if process.returncode != 0:
        pytest.skip("Python 3.15 is not installed")
    return process.stdout.strip()


def test_python_3_15_gets_python_3_14_and_runs_the_command(checkout, python_3_15):
    report = checkout.get_report("--profile", "cpu", python=python_3_15)
    assert report["version"] == [3, 14]
    assert report["prefix"] == str(checkout.venv_directory)
    assert report["argv"] == ["run", "--profile", "cpu"]
    assert report["packages"] == {"weedrepro": "1", "torch": "3", "torchvision": "3"}

    shutil.rmtree(checkout.wheel_directory)  # a second run installs nothing
    (checkout.bin_directory / "uv").unlink()
    assert checkout.get_report("--profile", "cpu", python=python_3_15) == report


def test_missing_python_3_14_is_reported_with_the_remedy(checkout, python_3_15):
    (checkout.bin_directory / "python3.14").unlink()
    checkout.environment["UV_PYTHON_DOWNLOADS"] = "never"
    process = checkout.run_launcher(python=python_3_15)
    assert process.returncode == 1
    assert "install Python 3.14 (not 3.14.1)" in process.stderr
    assert "Traceback" not in process.stderr


def test_only_the_test_flag_installs_development_tools(checkout):
    assert "pytest" not in checkout.get_report()["packages"]
    report = checkout.get_report("--test", "-x")
    assert report["argv"] == ["-x"]
    assert "pytest" in report["packages"]


def test_python_3_9_is_rejected_before_installation(checkout):
    process = checkout.run_launcher(preamble="sys.version_info = (3, 9, 18)")
    assert process.returncode == 1
    assert process.stderr.startswith("run_all.py needs Python 3.10 or newer")
    assert not checkout.venv_directory.exists()


def test_launcher_needs_only_the_standard_library_of_python_3_10():
    for name in LAUNCHER_FILES:
        ast.parse((ROOT_DIRECTORY / name).read_text(encoding="utf-8"), feature_version=(3, 10))
    subprocess.run([sys.executable, "-S", "-c", "import weedrepro.launcher"], cwd=ROOT_DIRECTORY, check=True)


def test_python_with_only_ensurepip_is_not_modified(checkout, tmp_path):
    venv.create(tmp_path / "user", symlinks=True)
    paths_before = set((tmp_path / "user").rglob("*"))
    (checkout.bin_directory / "uv").unlink()
    report = checkout.get_report(python=tmp_path / "user/bin/python", preamble="pass")
    assert report["prefix"] == str(checkout.venv_directory)
    assert set((tmp_path / "user").rglob("*")) == paths_before


def test_missing_pip_ensurepip_and_uv_are_reported_with_the_remedy(checkout):
    (checkout.bin_directory / "uv").unlink()
    assert "apt install python3-pip" in checkout.run_launcher().stderr


def test_pip_installs_a_temporary_uv_despite_its_configuration(checkout):
    (checkout.bin_directory / "uv").unlink()
    checkout.environment |= {"PIP_USER": "1", "PIP_REQUIRE_VIRTUALENV": "1"}
    assert checkout.get_report(preamble="pass")["version"] == [3, 14]
    assert not list(checkout.directory.glob(".uv-*"))


def test_venv_with_outdated_stamp_is_updated_in_place(checkout):
    venv.create(checkout.venv_directory, symlinks=True)
    (checkout.venv_directory / "installed.txt").write_text("0" * 64, encoding="utf-8")
    (checkout.venv_directory / "user_file").touch()
    assert checkout.get_report()["packages"]["torch"] == "3"
    assert (checkout.venv_directory / "user_file").exists()


def test_venv_of_another_python_is_rebuilt(checkout, python_3_15):
    subprocess.run([python_3_15, "-m", "venv", "--without-pip", checkout.venv_directory], check=True)
    assert checkout.get_report()["version"] == [3, 14]


def test_environment_with_the_checkout_installed_is_used_directly(checkout, tmp_path):
    venv.create(tmp_path / "conda", symlinks=True)
    python = tmp_path / "conda/bin/python"
    command = [find_uv_bin(), "pip", "install", "--python", python, "--editable", "."]
    subprocess.run(command, cwd=checkout.directory, env=checkout.environment, check=True)
    assert checkout.get_report(python=python)["prefix"] == str(tmp_path / "conda")
    assert not checkout.venv_directory.exists()
    assert checkout.get_report("--test", python=python)["prefix"] == str(checkout.venv_directory)


def test_packages_are_compiled_once_python_stops_writing_bytecode(checkout):
    checkout.get_report()
    assert not list(checkout.venv_directory.rglob("torch.*.pyc"))
    checkout.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    checkout.get_report()
    assert list(checkout.venv_directory.rglob("torch.*.pyc"))


def test_older_gpu_keeps_its_cuda_build_when_development_tools_are_added(checkout):
    checkout.add_gpu("580.82", "7.0")
    checkout.publish_cu126_wheels()
    assert checkout.get_report()["packages"]["torch"] == "2.14.1+cu126"
    (checkout.bin_directory / "nvidia-smi").unlink()  # as on a login node
    assert checkout.get_report("--test")["packages"]["torch"] == "2.14.1+cu126"


@pytest.mark.parametrize(("driver_version", "needs_other_build"), [("580.82", False), ("550.54", True)])
def test_pypi_torch_is_installed_if_it_suffices_or_the_cuda_build_is_unavailable(
    checkout, driver_version, needs_other_build
):
    checkout.add_gpu(driver_version, "8.9")
    process = checkout.run_launcher()
    assert '"torch": "3"' in process.stdout
    assert ("Could not install torch's cu126 build" in process.stdout) == needs_other_build


def test_torch_remedy_command_works_without_pip(checkout, monkeypatch):
    checkout.publish_cu126_wheels()
    checkout.add_gpu("550.54", "8.9")
    venv.create(checkout.venv_directory, symlinks=True)
    python = checkout.venv_directory / "bin/python"
    site_packages = checkout.venv_directory / "lib/python3.14/site-packages"
    (site_packages / "uv.py").write_text("import os, sys; os.execvp('uv', sys.argv)", encoding="utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        patch.setenv("PATH", str(checkout.bin_directory))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        command = str(nvidia.create_unusable_gpu_error("the driver is too old")).splitlines()[2]
    process = subprocess.run(shlex.split(command), env=checkout.environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert (site_packages / "torch-2.14.1+cu126.dist-info").exists()
