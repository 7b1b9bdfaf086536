"""Submission to a mock Slurm, and interruption of the Colab notebook."""

import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import nbformat
import psutil
import pytest
from one_node_slurm import is_process_running

from weedrepro.errors import UserError
from weedrepro.utils.io import ROOT_DIRECTORY
from weedrepro.workflow import executors
from weedrepro.workflow.executors import SlurmExecutor, run_jobs
from weedrepro.workflow.machine import ComputeOptions
from weedrepro.workflow.store import create_job

SLURM_OPTIONS = ComputeOptions(scheduler="slurm", device="cpu", threads=3)
# This sbatch runs a submission in the background, and lists it in a file beside itself until it exits.
MOCK_SBATCH = """
script=$(cat "$1")
entry="$(dirname "$0")/$$.queued"
echo $$ $(sed -n 's/^#SBATCH --job-name=//p' "$1") > "$entry"
(SLURM_JOB_ID=$$ bash -c "$script"; rm "$entry") > "$entry.log" 2>&1 &
echo Submitted batch job $$
"""
MOCK_SQUEUE = 'cat "$(dirname "$0")"/*.queued 2> /dev/null; exit 0'
# This srun drops its flags, which precede the path of Python.
MOCK_SRUN = f'while [ "$1" != {shlex.quote(sys.executable)} ]; do shift || exit; done; exec "$@"'
MOCK_RUN_ALL = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
print(child.pid)
child.wait()
"""


def write_marker(output_directory):
    (output_directory / "marker").write_text(os.environ["OMP_NUM_THREADS"], encoding="utf-8")


def raise_user_error(output_directory, *, source):
    raise UserError(f"no soil in {[path.name for path in source.glob('marker')]}")


@pytest.fixture
def install_mock_slurm(tmp_path, monkeypatch):
    """A function that puts shell scripts named sbatch, squeue and srun first on the PATH."""
    if os.name == "nt":
        pytest.skip("uses shell scripts")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def install_scripts(sbatch, squeue="", srun=""):
        for name, script in {"sbatch": sbatch, "squeue": squeue, "srun": srun}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
            (tmp_path / name).chmod(0o755)

    return install_scripts


def test_slurm_runs_dependencies_first_and_raises_the_error_of_a_job(install_mock_slurm, tmp_path, monkeypatch):
    install_mock_slurm(sbatch=MOCK_SBATCH, squeue=MOCK_SQUEUE, srun=MOCK_SRUN)
    monkeypatch.setattr(executors, "RESULT_TIMEOUT_SECONDS", 0)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    dependency = create_job(tmp_path, write_marker)
    with pytest.raises(UserError, match=r"^no soil in \['marker'\]$"):
        run_jobs([create_job(tmp_path, raise_user_error, source=dependency)], "test", SLURM_OPTIONS)
    assert (dependency.location / "marker").read_text(encoding="utf-8") == "3"


def test_slurm_reattaches_to_a_queued_job_and_resubmits_a_lost_one(install_mock_slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "RESULT_TIMEOUT_SECONDS", 0)
    job = create_job(tmp_path, write_marker)
    submission_log = tmp_path / "submissions"
    sbatch_script = f"echo submitted >> '{submission_log}'; echo Submitted batch job 7"

    install_mock_slurm(sbatch=sbatch_script, squeue=f"echo 7 {job.name}")
    for _ in range(2):
        SlurmExecutor(SLURM_OPTIONS, tmp_path).submit_job(job)
    assert submission_log.read_text(encoding="utf-8").count("submitted") == 1

    submission_log.unlink()
    install_mock_slurm(sbatch=sbatch_script)
    with pytest.raises(UserError, match=r"killed 3 times.*compute\.memory_gb"):
        run_jobs([job], "test", SLURM_OPTIONS)
    assert submission_log.read_text(encoding="utf-8").count("submitted") == 3


def test_slurm_job_inherits_sbatch_configuration_but_not_the_allocation(install_mock_slurm, tmp_path, monkeypatch):
    install_mock_slurm(sbatch=f"env > '{tmp_path}/environment'; echo Submitted batch job 7")
    allocation = {"SLURM_JOB_ID": "3", "SLURM_CPU_BIND": "quiet,mask_cpu:0x3", "SLURM_MEM_PER_CPU": "100"}
    configuration = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "SBATCH_QOS": "long"}
    for name, value in (allocation | configuration).items():
        monkeypatch.setenv(name, value)
    environment_before = dict(os.environ)

    SlurmExecutor(ComputeOptions(scheduler="slurm"), tmp_path).submit_job(create_job(tmp_path, write_marker))

    lines = (tmp_path / "environment").read_text(encoding="utf-8").splitlines()
    inherited = dict(line.split("=", 1) for line in lines if line.startswith(("SLURM_", "SBATCH_")))
    assert not inherited.keys() & allocation.keys()
    assert inherited.items() >= configuration.items()
    assert dict(os.environ) == environment_before


def test_colab_interrupt_kills_all_descendants_before_unmounting(tmp_path):
    (tmp_path / "run_all.py").write_text(MOCK_RUN_ALL, encoding="utf-8")
    cells = nbformat.read(ROOT_DIRECTORY / "colab.ipynb", 4).cells
    source = next(cell.source for cell in cells if "flush_and_unmount" in cell.source)
    child_pids = []
    running_at_unmount = []

    def interrupt_on_output(line, end):
        child_pids.append(int(line))
        raise KeyboardInterrupt

    drive = mock.Mock()
    drive.flush_and_unmount.side_effect = lambda: running_at_unmount.extend(filter(is_process_running, child_pids))
    namespace = dict.fromkeys(["drive_folder", "local_folder", "code_folder"], tmp_path)
    namespace |= {"drive": drive, "python": [sys.executable], "data": "", "options": [], "print": interrupt_on_output}
    with pytest.raises(KeyboardInterrupt):
        exec(source, namespace)
    for pid in running_at_unmount:
        psutil.Process(pid).kill()
    drive.flush_and_unmount.assert_called_once()
    assert not running_at_unmount
