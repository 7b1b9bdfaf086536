"""Run the `weedrepro` command, and inspect the files that it wrote."""

import io
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from weedrepro import cli
from weedrepro.workflow.record import get_result_names, read_record


def run_command(working_directory, *arguments, exits=0):
    """Run the command in a subprocess, assert that its exit status is `exits`, and return its stdout and stderr."""
    command = [sys.executable, "-m", "weedrepro", *map(str, arguments)]
    process = subprocess.run(command, cwd=working_directory, capture_output=True, encoding="utf-8")
    output = process.stdout + process.stderr
    assert process.returncode == exits, output
    assert "Traceback" not in process.stderr
    return output


def invoke_command(working_directory, *arguments, exits=0):
    """Do what `run_command` does, but in this process, which saves the start-up and the imports."""
    output = io.StringIO()
    with (
        chdir(working_directory),
        mock.patch.dict(os.environ),  # `run` sets variables for its kernels
        mock.patch.object(sys, "argv", ["weedrepro", *map(str, arguments)]),
        redirect_stdout(output),
        redirect_stderr(output),
        pytest.raises(SystemExit) as exit_info,
    ):
        cli.main()
    assert exit_info.value.code == exits, output.getvalue()
    return output.getvalue()


def format_overrides(*assignments):
    """Return the arguments that pass each of `assignments`, a `key=value` string, with `--set`."""
    return [argument for assignment in assignments for argument in ("--set", assignment)]


def read_files(directory):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_stored_results(workspace):
    """Return the names of the finished results in the store of `workspace`."""
    return {path.parent.name for path in workspace.glob("store/*/result.json")}


def read_result_names(run_directory, stage):
    """Return the store name of each result that `stage` recorded in `run_directory`, by key."""
    return get_result_names(read_record(run_directory)["stages"][stage])
