"""Execute notebooks with this interpreter, and detect whether this process is a notebook's kernel."""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from weedrepro.errors import UserError

if TYPE_CHECKING:  # importing nbformat takes a second, which a run with nothing to do can save
    from nbformat import NotebookNode

NOTEBOOK_STATE_VARIABLE = "WEEDREPRO_TRAIL"  # the command sets it to give its kernels a separate state file


class NotebookError(Exception):
    """A cell of `notebook` raised an exception. The message omits `error_type` if the exception was a `UserError`."""

    def __init__(self, notebook: str, error_type: str, message: str, is_user_error: bool = False) -> None:
        self.is_user_error = is_user_error
        cause = message if is_user_error else f"{error_type}: {message}"
        super().__init__(f"Notebook {notebook} stopped: {cause}")


def is_in_kernel() -> bool:
    """Return whether this process is an IPython kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def is_in_jupyter() -> bool:
    """Return whether this process is an interactive kernel, as opposed to one that the command started."""
    return is_in_kernel() and NOTEBOOK_STATE_VARIABLE not in os.environ


def get_message_stream() -> TextIO:
    """Return the stream for progress messages: stderr, except in Jupyter, which displays stderr as an error."""
    return sys.stdout if is_in_jupyter() else sys.stderr


@contextmanager
def _register_temporary_kernel() -> Iterator[None]:
    """Make the kernel name `python3` start this interpreter. An installed one may belong to another environment."""
    arguments = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=CRITICAL"]
    # A host's IPython config, such as Colab's, may name a kernel class and extensions that only its Python has.
    arguments += [
        "--IPKernelApp.kernel_class=ipykernel.ipkernel.IPythonKernel",
        "--IPKernelApp.reraise_ipython_extension_failures=False",
    ]
    environment = {
        "WEEDREPRO_PROGRESS_SECONDS": "1" if sys.stderr.isatty() else "30",  # a log file keeps every refresh
        "PYTHONWARNINGS": "ignore:resource_tracker",  # it warns about the semaphores that it frees after Ctrl-C
    }
    kernel_spec = {"argv": arguments, "env": environment, "display_name": "Python 3", "language": "python"}
    with tempfile.TemporaryDirectory() as directory:
        spec_path = Path(directory, "kernels", "python3", "kernel.json")
        spec_path.parent.mkdir(parents=True)
        spec_path.write_text(json.dumps(kernel_spec), encoding="utf-8")
        previous_search_path = os.environ.get("JUPYTER_PATH", "")
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [directory, previous_search_path]))
        try:
            yield
        finally:
            os.environ["JUPYTER_PATH"] = previous_search_path


def _read_parameterized_notebook(path: Path) -> "NotebookNode":
    """Read the notebook at `path`. Raise `UserError` if it is invalid or has no cell tagged `parameters`."""
    import nbformat

    try:
        notebook = nbformat.read(path, as_version=4)
    except (ValueError, nbformat.ValidationError) as error:
        raise UserError(f"{path} is not a notebook: {error}") from error
    if not any("parameters" in cell.metadata.get("tags", []) for cell in notebook.cells):
        # papermill would only warn, and the notebook would run with its defaults.
        raise UserError(f"{path} has no cell tagged `parameters`. Copy the first code cell of the original.")
    return notebook


def execute_notebook(input_path: Path, output_path: Path, parameters: Mapping[str, object]) -> None:
    """Execute the notebook at `input_path` with `parameters`, and stream what it prints.

    The executed copy is written to `output_path`, even if a cell fails. A failure raises `NotebookError`.
    """
    import papermill
    from nbclient.exceptions import DeadKernelError

    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    notebook = _read_parameterized_notebook(input_path)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _register_temporary_kernel():
            # Off the main thread, nbclient does not handle Ctrl-C, which it would report as a dead kernel.
            future = ThreadPoolExecutor(1).submit(
                papermill.execute_notebook,
                notebook,
                str(output_path).replace("{", "{{").replace("}", "}}"),  # papermill treats the path as a template
                dict(parameters),
                kernel_name="python3",
                progress_bar=False,
                request_save_on_cell_execute=False,
                stdout_file=sys.stdout,
                stderr_file=sys.stderr,
                shutdown_kernel="immediate",  # in a graceful shutdown, ipykernel can log a flush to a closed socket
            )
            while not future.done():
                wait([future], timeout=0.5)  # Windows cannot interrupt a wait that has no timeout
            future.result()
    except papermill.PapermillExecutionError as error:
        is_user_error = error.traceback == [error.evalue]  # a `UserError` renders its message as its traceback
        raise NotebookError(input_path.stem, error.ename, error.evalue, is_user_error) from error
    except DeadKernelError as error:
        message = "its kernel died, most likely because it ran out of memory"
        raise NotebookError(input_path.stem, "DeadKernelError", message) from error


def clean_notebook(notebook: "NotebookNode") -> "NotebookNode":
    """Remove injected parameters, timings, progress bars and machine metadata from `notebook`, and return it."""
    notebook.metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "language_info": {"name": "python"},
    }
    notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.get("tags", [])]
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook
