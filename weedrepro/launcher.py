"""The implementation of `run_all.py`: set up `.venv` with uv, then execute a command in it.

This module runs under the user's interpreter, Python 3.10 or newer, before any dependency is installed.
It and the modules that it imports use only the standard library.
"""

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from weedrepro import nvidia
from weedrepro.errors import UserError

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
CONSTRAINTS_PATH = PROJECT_DIRECTORY / "constraints.txt"
VENV_DIRECTORY = PROJECT_DIRECTORY / ".venv"
VENV_PYTHON_SUBPATH = "Scripts/python.exe" if os.name == "nt" else "bin/python"
VENV_PYTHON = VENV_DIRECTORY / VENV_PYTHON_SUBPATH
STAMP_PATH = VENV_DIRECTORY / "installed.txt"

# Both express `requires-python` of pyproject.toml. They exclude free-threaded builds, which lack several wheels.
UV_PYTHON_REQUEST = "==3.14.*,!=3.14.1+gil"
PYTHON_VERSION_PROBE = """
import sys, sysconfig
assert sys.version_info[:2] == (3, 14) and sys.version_info[:3] != (3, 14, 1)
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
"""

TORCH_PIN_PATTERN = re.compile(r"^(torch|torchvision)==.*$", re.MULTILINE)
PYTHON_ARGUMENTS_BY_FLAG = {
    "--test": ["-m", "pytest"],
    "--lab": ["-m", "jupyterlab", "notebooks/00_overview.ipynb", "--notebook-dir=."],
}


def run_probe(python: Path, source: str) -> bytes | None:
    """Run `source` with `python` in isolated mode. Return its stdout, or None if it cannot start or fails."""
    try:
        process = subprocess.run([python, "-I", "-X", "utf8", "-c", source], capture_output=True)
    except OSError:
        return None
    return process.stdout if process.returncode == 0 else None


def is_supported_python(python: Path) -> bool:
    """Return whether the interpreter `python` starts and satisfies `UV_PYTHON_REQUEST`."""
    return run_probe(python, PYTHON_VERSION_PROBE) is not None


def is_installed_in_current_python(include_dev: bool) -> bool:
    """Return whether the running interpreter, such as conda's, has this checkout installed and is not `.venv`'s.

    With `include_dev`, it must have pytest too.
    """
    if Path(sys.prefix).resolve() == VENV_DIRECTORY.resolve():
        return False
    source = PYTHON_VERSION_PROBE + "import weedrepro\nprint(weedrepro.__file__)\n"
    if include_dev:
        source += "import pytest\n"
    package_path = run_probe(Path(sys.executable), source) or b""
    return package_path.startswith(bytes(PROJECT_DIRECTORY / "weedrepro"))


def check_platform() -> None:
    """Raise `UserError` if PyTorch has no wheel for this operating system and architecture."""
    if sys.platform == "darwin":
        macos_major_version = int(platform.mac_ver()[0].partition(".")[0])
        if platform.machine() != "arm64" or macos_major_version < 14:
            raise UserError("PyTorch needs macOS 14 or newer and a Python for Apple silicon. Nothing was installed.")
    if sys.maxsize < 2**32:
        raise UserError(f"PyTorch needs a 64-bit Python, and {sys.executable} is 32-bit. Nothing was installed.")


def read_pinned_version(package_name: str) -> str:
    """Return the version of `package_name` in constraints.txt."""
    constraints = CONSTRAINTS_PATH.read_text(encoding="utf-8")
    return re.findall(rf"^{package_name}==([\w.]+)", constraints, re.MULTILINE)[0]


def run_setup_command(command: Sequence[str | Path], error_message: str) -> None:
    """Run `command` in the project directory. Raise `UserError` with `error_message` if it fails."""
    if subprocess.call(command, cwd=PROJECT_DIRECTORY) != 0:
        raise UserError(error_message)


def get_pip_python(temporary_directory: Path) -> Path | None:
    """Return an interpreter that has pip, or None if the running one has neither pip nor ensurepip.

    If it has only ensurepip, create a virtual environment in `temporary_directory`.
    """
    if find_spec("pip"):
        return Path(sys.executable)
    if not find_spec("ensurepip"):
        return None
    pip_venv_directory = temporary_directory / "pip"
    venv.create(pip_venv_directory, with_pip=True, symlinks=os.name != "nt")
    return pip_venv_directory / VENV_PYTHON_SUBPATH


def install_uv(pip_python: Path, target_directory: Path) -> str:
    """Install the pinned uv into `target_directory` with the pip of `pip_python`, and return the executable's path.

    With `--target`, pip leaves the interpreter's packages unchanged, and PEP 668 permits the installation.
    """
    requirement = f"uv=={read_pinned_version('uv')}"
    command = [str(pip_python), "-m", "pip", "install", requirement, "--target", str(target_directory)]
    command += ["--quiet", "--no-user", "--only-binary=:all:", "--disable-pip-version-check"]
    environment = os.environ | {"PIP_REQUIRE_VIRTUALENV": "false", "PIP_ROOT_USER_ACTION": "ignore"}
    if subprocess.call(command, env=environment) != 0:
        raise UserError(f"pip could not install {requirement}: see its error above. Fix that, and run this again.")
    executable_name = "uv.exe" if os.name == "nt" else "uv"
    return str(target_directory / "bin" / executable_name)


@contextmanager
def bootstrap_uv() -> Iterator[str]:
    """Yield the path of a uv executable: a temporary copy of the pinned version or, without pip, the one on PATH."""
    # In the project directory, because clusters often mount the system's temporary directory with `noexec`.
    with tempfile.TemporaryDirectory(prefix=".uv-", dir=PROJECT_DIRECTORY) as directory_name:
        temporary_directory = Path(directory_name)
        (temporary_directory / ".gitignore").write_text("*\n", encoding="utf-8")  # a killed process leaves it behind
        if pip_python := get_pip_python(temporary_directory):
            yield install_uv(pip_python, temporary_directory / "uv")
        elif uv_on_path := shutil.which("uv"):
            yield uv_on_path
        else:
            raise UserError(
                f"{sys.executable} has neither pip nor ensurepip, and uv is not on PATH. Nothing was installed.\n"
                "Install one of them. On Debian or Ubuntu: sudo apt install python3-pip"
            )


def create_venv(uv: str) -> None:
    """Create or replace `.venv` with the executable `uv`, which downloads a supported Python if it finds none."""
    python_request = sys.executable if is_supported_python(Path(sys.executable)) else UV_PYTHON_REQUEST
    run_setup_command(
        [uv, "venv", "--quiet", "--no-project", "--clear", "--python", python_request, VENV_DIRECTORY],
        f"uv could not create {VENV_DIRECTORY}: see its error above.\n"
        "If it cannot download Python, install Python 3.14 (not 3.14.1) or use environment.yml, and run this again.",
    )


def install_cuda_torch(uv: str) -> bool:
    """Install the CUDA build of torch for this machine's GPUs with `uv`, if PyPI's build cannot use them.

    Return whether a build was installed. A failure is only logged, because PyPI's build still runs on the CPU.
    """
    try:
        gpus = nvidia.query_gpus()
    except UserError as error:
        print(error, flush=True)
        return False
    cuda_build = nvidia.select_cuda_build(gpus)
    if cuda_build is None or nvidia.is_on_pypi(cuda_build):
        return False
    torch_version = read_pinned_version("torch")
    torchvision_version = read_pinned_version("torchvision")
    arguments = nvidia.get_uv_install_arguments(str(VENV_PYTHON), cuda_build, torch_version, torchvision_version)
    if subprocess.call([uv, *arguments], cwd=PROJECT_DIRECTORY) != 0:
        print(f"Could not install torch's {cuda_build.name} build. PyPI's will run the demo on the CPU.", flush=True)
        return False
    return True


def write_constraints_without_torch() -> Path:
    """Write a copy of constraints.txt without the pins of torch and torchvision into `.venv`, and return its path."""
    constraints = CONSTRAINTS_PATH.read_text(encoding="utf-8")
    output_path = VENV_DIRECTORY / CONSTRAINTS_PATH.name
    output_path.write_text(TORCH_PIN_PATTERN.sub("", constraints), encoding="utf-8")
    return output_path


def install_project(uv: str, include_dev: bool, keep_torch: bool) -> None:
    """Install this checkout and its pinned dependencies into `.venv` with the executable `uv`.

    `include_dev` adds the `dev` extra. `keep_torch` keeps the installed torch and torchvision, which for an
    older GPU are earlier releases than the pinned ones.
    """
    constraints_path = write_constraints_without_torch() if keep_torch else CONSTRAINTS_PATH
    relative_path = constraints_path.relative_to(PROJECT_DIRECTORY)  # uv splits this argument at spaces
    requirement = ".[dev]" if include_dev else "."
    run_setup_command(
        [uv, "pip", "install", "--python", VENV_PYTHON, "--constraints", relative_path, "--editable", requirement],
        "The installation failed: see uv's error above. Fix that, and run this again.\n"
        "uv does not read pip's configuration: to use a package mirror, set UV_DEFAULT_INDEX to its URL.",
    )


def compile_bytecode() -> None:
    """Compile the packages in `.venv` to bytecode, except for their test suites."""
    print("Compiling the packages to bytecode, because PYTHONDONTWRITEBYTECODE is set.", flush=True)
    test_suite_pattern = r"site-packages.*[/\\]tests[/\\]"
    # The exit status is ignored: some packages ship templates that are not valid Python.
    subprocess.call([VENV_PYTHON, "-I", "-m", "compileall", "-qq", "-j0", "-x", test_suite_pattern, VENV_DIRECTORY])


def compute_dependency_hash() -> str:
    """Return a hash of the checkout's path, pyproject.toml and constraints.txt."""
    digest = hashlib.sha256(bytes(PROJECT_DIRECTORY))
    digest.update((PROJECT_DIRECTORY / "pyproject.toml").read_bytes())
    digest.update(CONSTRAINTS_PATH.read_bytes())
    return digest.hexdigest()


def read_stamp() -> set[str]:
    """Return the completed set-up steps: the dependency hash that was installed, `dev` and `bytecode`."""
    if not STAMP_PATH.exists():
        return set()
    return set(STAMP_PATH.read_text(encoding="utf-8").split())


def write_stamp(completed_steps: set[str]) -> None:
    """Record `completed_steps` for `read_stamp`."""
    STAMP_PATH.write_text("\n".join(sorted(completed_steps)), encoding="utf-8")


def update_venv(include_dev: bool) -> None:
    """Create `.venv` or bring it up to date. `include_dev` also installs the development tools."""
    dependency_hash = compute_dependency_hash()
    has_supported_python = is_supported_python(VENV_PYTHON)
    completed_steps = read_stamp()
    if not has_supported_python or dependency_hash not in completed_steps:
        check_platform()
        print(f"Installing the pinned packages (up to 7 GB) into {VENV_DIRECTORY}, for Python 3.14.")
        print("This happens once, and does not modify your own Python.", flush=True)
        with bootstrap_uv() as uv:
            if not has_supported_python:
                create_venv(uv)
            STAMP_PATH.unlink(missing_ok=True)  # an interrupted installation matches no hash
            has_cuda_torch = install_cuda_torch(uv)
            install_project(uv, include_dev, keep_torch=has_cuda_torch)
        write_stamp({dependency_hash, "dev"} if include_dev else {dependency_hash})
    elif include_dev and "dev" not in completed_steps:
        print(f"Installing the development tools into {VENV_DIRECTORY}.", flush=True)
        with bootstrap_uv() as uv:
            install_project(uv, include_dev, keep_torch=True)
        write_stamp({dependency_hash, "dev"})

    # uv compiles nothing. Normally the first import caches each module; otherwise every worker would compile torch.
    completed_steps = read_stamp()
    if os.environ.get("PYTHONDONTWRITEBYTECODE") and "bytecode" not in completed_steps:
        compile_bytecode()
        write_stamp(completed_steps | {"bytecode"})


def prepare_python(include_dev: bool) -> Path:
    """Return an interpreter that has this checkout installed, with the development tools if `include_dev`."""
    if is_installed_in_current_python(include_dev):
        return Path(sys.executable)
    os.environ.pop("PYTHONHOME", None)  # it would point `.venv` at the standard library of the user's interpreter
    update_venv(include_dev)
    return VENV_PYTHON


def execute_python(python: Path, arguments: list[str]) -> int:
    """Run `python` with `arguments`. On POSIX it replaces this process; on Windows, return its exit status."""
    # As in an activated environment, so that JupyterLab's terminal finds the `weedrepro` command.
    os.environ["PATH"] = str(python.parent) + os.pathsep + os.environ.get("PATH", "")
    command = [str(python), *arguments]
    if os.name != "nt":
        os.execv(python, command)  # signals to this process then reach the command
    signal.signal(signal.SIGINT, lambda *_: None)  # the child process receives Ctrl-C itself
    return subprocess.call(command)


def main() -> int:
    """Set up the environment, run the command that `sys.argv` selects, and return its exit status."""
    options = sys.argv[1:]
    try:
        python = prepare_python(include_dev="--test" in options)
    except UserError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("The set-up was interrupted. Run this again to resume it.", file=sys.stderr)
        return 130
    python_arguments = ["-m", "weedrepro", "run"]
    for flag, flag_arguments in PYTHON_ARGUMENTS_BY_FLAG.items():
        if flag in options:
            options.remove(flag)
            python_arguments = flag_arguments
            os.chdir(PROJECT_DIRECTORY)
    return execute_python(python, [*python_arguments, *options])
