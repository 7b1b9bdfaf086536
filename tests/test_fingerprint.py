"""Which edits change a job's fingerprint, and the import rules on which fingerprints rely."""

import ast
import importlib.util
import json
import linecache
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from weedrepro.errors import UserError
from weedrepro.synthesis.blending import gaussian_blend
from weedrepro.utils.io import PACKAGE_DIRECTORY
from weedrepro.workflow import fingerprint
from weedrepro.workflow.fingerprint import compute_fingerprint
from weedrepro.workflow.store import create_job

STEP_SYMBOLS = {
    "adapter": ("weedrepro.stages.adapters", "fit_adapter"),
    "paint": ("weedrepro.stages.painting", "paint_sites"),
    "detector": ("weedrepro.stages.detection", "fit_detector"),
    "blend": ("weedrepro.stages.insertion", "gaussian_blend"),
}
FINGERPRINT_SCRIPT = f"""
import json, sys
from weedrepro.workflow.fingerprint import collect_reachable_code, compute_fingerprint

symbols = {STEP_SYMBOLS}
print(json.dumps({{step: compute_fingerprint(collect_reachable_code(*symbols[step])) for step in symbols}}))
assert "torch" not in sys.modules
"""


def compute_step_fingerprints(fingerprint_module):
    """Return the fingerprint of each of `STEP_SYMBOLS` in the package that contains `fingerprint_module`."""
    return {
        step: compute_fingerprint(fingerprint_module.collect_reachable_code(*symbol))
        for step, symbol in STEP_SYMBOLS.items()
    }


def load_fingerprint_module(package_directory):
    """Return a new instance of `workflow.fingerprint` that parses the files in `package_directory`."""
    path = package_directory / "workflow" / "fingerprint.py"
    spec = importlib.util.spec_from_file_location(fingerprint.__name__, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_fingerprints_match_in_a_new_process_that_does_not_import_torch():
    output = subprocess.check_output([sys.executable, "-c", FINGERPRINT_SCRIPT], cwd=PACKAGE_DIRECTORY.parent)
    assert json.loads(output) == compute_step_fingerprints(fingerprint)


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "expected_steps"),
    [
        ("generator/training.py", "MAX_GRADIENT_NORM = 1.0", "MAX_GRADIENT_NORM = 2.0", {"adapter"}),
        ("generator/steps.py", "mask >= timestep_fraction", "mask > timestep_fraction", {"paint"}),
        ("generator/options.py", "top-down", "side-on", {"adapter", "paint"}),
        ("detector/dataset.py", "scale_factor < 0.5", "scale_factor < 0.6", {"detector"}),
        ("synthesis/blending.py", "0.11 *", "0.2 *", {"blend"}),
        ("dataset/image_io.py", "fromarray(image).resize(", "fromarray(image).reduce(", {"adapter", "paint"}),
        pytest.param("generator/sampler.py", "Guidance doubles", "This doubles", set(), id="comment"),
        pytest.param("generator/sampler.py", "Return the uint8", "Return the 8-bit", set(), id="docstring"),
        ("plots/charts.py", "Instances", "Plants", set()),
    ],
)
def test_edit_invalidates_only_the_steps_that_reach_it(tmp_path, file_name, old_text, new_text, expected_steps):
    package_copy = tmp_path / "weedrepro"
    shutil.copytree(PACKAGE_DIRECTORY, package_copy, ignore=shutil.ignore_patterns("weights", "__pycache__"))
    source = (package_copy / file_name).read_text(encoding="utf-8")
    assert old_text in source
    (package_copy / file_name).write_text(source.replace(old_text, new_text), encoding="utf-8")

    original = compute_step_fingerprints(fingerprint)
    edited = compute_step_fingerprints(load_fingerprint_module(package_copy))

    assert {step for step in STEP_SYMBOLS if edited[step] != original[step]} == expected_steps


class Import(NamedTuple):
    """The import of `name` from `module` in the package's file `path`. `level` is None for a plain `import`."""

    path: Path
    module: str
    name: str
    level: int | None


@pytest.fixture(scope="module")
def package_imports():
    """Every import in the package, including those inside functions."""
    imports = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        relative_path = path.relative_to(PACKAGE_DIRECTORY)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.ImportFrom(module, aliases, level):
                    imports += [Import(relative_path, module, alias.name, level) for alias in aliases]
                case ast.Import(aliases):
                    imports += [Import(relative_path, alias.name, alias.name, None) for alias in aliases]
    return imports


def test_job_code_imports_names_and_not_modules(package_imports):
    """The fingerprint follows only imports of the form `from weedrepro.x import name`."""
    files_without_jobs = ("cli.py", "launcher.py", "stages/results.py")
    for path, module, name, level in package_imports:
        if module.startswith("weedrepro") and path.as_posix() not in files_without_jobs:
            assert level == 0, path
            assert not PACKAGE_DIRECTORY.parent.joinpath(*module.split("."), f"{name}.py").exists(), path


def test_imports_respect_the_layers(package_imports):
    allowed_importers = {
        "diffusers": {"generator", "starter"},
        "ultralytics": {"detector"},
        "weedrepro.stages": {"stages", "commands", "cli.py"},
        "weedrepro.commands": {"commands", "cli.py"},
        "weedrepro.workflow": {"workflow", "report", "stages", "commands", "starter", "cli.py", "settings.py"},
    }
    for path, module, _, _ in package_imports:
        importer = path.parts[0]
        for prefix, importers in allowed_importers.items():
            if module.startswith(prefix):
                assert importer in importers, path
        assert (importer, module) != ("synthesis", "torch"), path


def compute_cell_fingerprint(source):
    """Execute `source` as Jupyter executes a cell, and return the fingerprint of the `step` that it defines."""
    file_name = f"<cell {hash(source)}>"
    namespace = {"__name__": "__main__"}
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    exec(compile(source, file_name, "exec"), namespace)
    return compute_fingerprint(namespace["step"])


def is_fingerprint_changed(source, old_text, new_text):
    return compute_cell_fingerprint(source) != compute_cell_fingerprint(source.replace(old_text, new_text))


FUNCTION_CELL = """
import numpy as np
WIDTH = 3
UNUSED = object()
def clip_value(value):
    return np.clip(value, 0, 9)
def step(values, power=2):
    return [clip_value(value) ** power * WIDTH for value in values]  # a comment
"""


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("= 3", "= 4", True),
        ("0, 9", "0, 8", True),
        ("power=2", "power=3", True),
        ("a comment", "another comment", False),
        ("object()", "5", False),
    ],
)
def test_cell_function_fingerprint_includes_referenced_globals(old_text, new_text, expected):
    assert is_fingerprint_changed(FUNCTION_CELL, old_text, new_text) == expected


CLASS_HEADERS = {
    "dataclass": "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass Fade:\n    width: int\n    POWER = 2",
    "named tuple": "from typing import NamedTuple\nclass Fade(NamedTuple):\n    width: int\n    POWER = 2",
    "model": "import pydantic, typing\nclass Fade(pydantic.BaseModel):\n    width: int\n    POWER: typing.ClassVar = 2",
}
CLASS_METHODS = """
    @property
    def half_width(self):
        return self.width / 2
    def __call__(self, value):
        return value**self.POWER + self.half_width  # a comment
step = Fade(width=3)
"""
INSTANCE_USAGES = {
    "instance": "",
    "bound method": "step = step.__call__",
    "global": "fade = step\ndef step(value):\n    return fade(value)",
}


@pytest.mark.parametrize("class_kind", CLASS_HEADERS)
@pytest.mark.parametrize("usage", INSTANCE_USAGES)
def test_cell_instance_fingerprint_includes_methods_and_state(class_kind, usage):
    source = CLASS_HEADERS[class_kind] + CLASS_METHODS + INSTANCE_USAGES[usage]
    assert not is_fingerprint_changed(source, "a comment", "another comment")
    assert is_fingerprint_changed(source, "+ self", "- self")
    assert is_fingerprint_changed(source, "/ 2", "/ 4")
    assert is_fingerprint_changed(source, "= 2", "= 3")
    assert is_fingerprint_changed(source, "width=3", "width=4")


def test_untrackable_global_is_named_in_the_error():
    with pytest.raises(UserError, match="step uses `UNUSED`"):
        compute_cell_fingerprint(FUNCTION_CELL.replace("* WIDTH", "* UNUSED"))


def test_create_job_rejects_code_edited_after_import(monkeypatch, tmp_path):
    create_job(tmp_path, gaussian_blend)
    monkeypatch.setitem(fingerprint._mtimes_at_import, PACKAGE_DIRECTORY / "synthesis" / "blending.py", 0)
    with pytest.raises(UserError, match=r"blending\.py was edited"):
        create_job(tmp_path, gaussian_blend)
