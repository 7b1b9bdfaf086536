"""Execute notebooks in the test process, which saves a kernel's start-up and imports, and skip rendering figures."""

import io
import json
import linecache
import sys
import uuid
from contextlib import ExitStack, redirect_stdout
from unittest import mock

import nbformat
from PIL import Image, PngImagePlugin

from weedrepro.utils.io import NOTEBOOKS_DIRECTORY

KERNEL_CHECK_MODULES = ("weedrepro.workflow.notebooks", "weedrepro.workflow.variants", "weedrepro.stages.run_state")
FOOTER_KEY = "footer"  # of a placeholder PNG's text chunk


def read_notebook(number, old_text=None, new_text=None):
    """Return the bundled notebook `number`, with `old_text` replaced by `new_text` in the one cell that has it."""
    (path,) = NOTEBOOKS_DIRECTORY.glob(f"{number:02d}_*.ipynb")
    notebook = nbformat.read(path, as_version=4)
    if old_text:
        (cell,) = [cell for cell in notebook.cells if cell.cell_type == "code" and old_text in cell.source]
        cell.source = cell.source.replace(old_text, new_text)
    return notebook


def execute_cell(source, namespace):
    """Execute `source` in `namespace` as a kernel would, and return what it printed."""
    file_name = f"<cell {uuid.uuid4().hex}>"
    # The fingerprint of a function that the cell defines needs its source.
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    namespace.setdefault("__name__", "__main__")
    with ExitStack() as stack:
        for module_name in KERNEL_CHECK_MODULES:
            stack.enter_context(mock.patch(f"{module_name}.is_in_kernel", return_value=True))
        output = stack.enter_context(redirect_stdout(io.StringIO()))
        exec(compile(source, file_name, "exec"), namespace)
    return output.getvalue()


def execute_cells(notebook, parameters):
    """Execute `notebook` with `parameters`, replace each cell's outputs with what it printed, and return that text."""
    namespace = {}
    outputs = []
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        output = execute_cell(cell.source, namespace)
        cell.outputs = [nbformat.v4.new_output("stream", text=output)] if output else []
        outputs.append(output)
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= parameters
    return "".join(outputs)


def execute_notebook_in_process(input_path, output_path, parameters):
    """Replace `execute_notebook`. A cell's exception propagates as it is, and not as a `NotebookError`."""
    notebook = nbformat.read(input_path, as_version=4)
    sys.stdout.write(execute_cells(notebook, parameters))
    nbformat.write(notebook, output_path)


def save_placeholder_figure(figure, target):
    """Write a one-pixel PNG to the path or buffer `target`, with the footer of `figure` as a text chunk."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(FOOTER_KEY, figure.get_supxlabel())
    Image.new("RGB", (1, 1)).save(target, "PNG", pnginfo=metadata)


def read_placeholder_footer(path):
    """Return the footer of the figure that the placeholder at `path` replaces."""
    with Image.open(path) as image:
        return image.text[FOOTER_KEY]


def write_colab_ipython_config(output_directory):
    """Write an IPYTHONDIR that, like Colab's, names a kernel class and extensions that only Colab's Python has."""
    config = {
        "IPKernelApp": {"kernel_class": "google.colab._kernel.Kernel"},
        "InteractiveShellApp": {
            "extensions": ["google.colab", "seaborn"],
            "exec_lines": ["from google.colab import _shell_customizations"],
            "reraise_ipython_extension_failures": True,
            "matplotlib": "inline",
        },
    }
    profile_directory = output_directory / "profile_default"
    profile_directory.mkdir(parents=True)
    (profile_directory / "ipython_config.json").write_text(json.dumps(config), encoding="utf-8")
