"""Hash values and functions to a fingerprint that is the same in every process.

A function is hashed with all the code that it can reach, down to the versions of the libraries. The package's modules
are parsed and never imported, so this costs no `import torch`. Comments, docstrings and formatting are ignored.
"""

import ast
import dataclasses
import dis
import hashlib
import inspect
import json
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from weedrepro.errors import UserError
from weedrepro.utils.options import Options

PACKAGE_NAME = __name__.partition(".")[0]
PACKAGE_PARENT = Path(__file__).parents[2]
# Distributions that are not named after their module. Searching the installed ones for these would take seconds.
DISTRIBUTION_NAMES = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "sklearn": "scikit-learn",
    "ultralytics": "ultralytics-opencv-headless",
    "yaml": "pyyaml",
}
DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
SCALAR_TYPES = frozenset([str, int, float, bool])

_mtimes_at_import = {path: path.stat().st_mtime_ns for path in (PACKAGE_PARENT / PACKAGE_NAME).rglob("*.py")}
_parsed_paths: set[Path] = set()


class UntrackableError(UserError):
    """A value has no reliable fingerprint. The message is a noun phrase that describes the value."""


class Symbol(NamedTuple):
    """A top-level `name` in `module`. The name is empty for the module itself."""

    module: str
    name: str


class ParsedModule(NamedTuple):
    """The top-level statements of one of the package's modules."""

    definitions: dict[str, ast.stmt]
    imports: dict[str, Symbol]  # by local name
    side_effects: list[ast.stmt]  # statements that neither define nor import a name


@cache
def get_library_version(module: str) -> str | None:
    """Return `name==version` for `module`, its bare name in the standard library, or None if it is not installed."""
    top_level = module.partition(".")[0]
    if top_level in sys.stdlib_module_names:
        return top_level
    try:
        return f"{top_level}=={metadata.version(DISTRIBUTION_NAMES.get(top_level, top_level))}"
    except metadata.PackageNotFoundError:
        distributions = metadata.packages_distributions().get(top_level)
        return f"{top_level}=={metadata.version(distributions[0])}" if distributions else None


def is_package_module(module: str) -> bool:
    """Return whether `module` belongs to this package."""
    return module.partition(".")[0] == PACKAGE_NAME


def is_user_module(module: str) -> bool:
    """Return whether `module` is a notebook or a script, and so belongs neither to this package nor to a library."""
    return module == "__main__" or bool(module and not is_package_module(module) and not get_library_version(module))


def check_code_unchanged() -> None:
    """Raise `UserError` if a fingerprinted module was edited after this process imported the package.

    This process would run the code that it imported and a new worker the code on disk, under the same fingerprint.
    """
    for path in _parsed_paths:
        if path.stat().st_mtime_ns != _mtimes_at_import.get(path):
            raise UserError(f"{path.name} was edited after this process started. Restart the kernel or the command.")


def _parse_without_docstrings(source: str) -> ast.Module:
    """Return the syntax tree of `source`, with every docstring removed."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITION_NODES)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _find_imports(tree: ast.AST) -> dict[str, Symbol]:
    """Return the symbols that are imported anywhere in `tree`, by local name."""
    imports = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imports[alias.asname or alias.name] = Symbol(node.module or "", alias.name)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                imports[alias.asname or alias.name.partition(".")[0]] = Symbol(alias.name, "")
    return imports


@cache
def _find_names(tree: ast.AST) -> frozenset[str]:
    """Return the identifiers that `tree` reads or binds."""
    return frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))


@cache
def _unparse_statement(statement: ast.stmt) -> str:
    """Return the normalized source of `statement`."""
    return ast.unparse(statement)


@cache
def _parse_module(module: str) -> ParsedModule:
    """Parse the file of the package's `module`, and sort its top-level statements by kind."""
    path = PACKAGE_PARENT.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    _parsed_paths.add(path)
    tree = _parse_without_docstrings(path.read_text(encoding="utf-8"))
    definitions: dict[str, ast.stmt] = {}
    side_effects = []
    for statement in tree.body:
        if isinstance(statement, DEFINITION_NODES):
            definitions[statement.name] = statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            definitions |= {name: statement for target in targets for name in _find_names(target)}
        elif not _find_imports(statement):
            side_effects.append(statement)
    return ParsedModule(definitions, _find_imports(tree), side_effects)


@cache
def collect_reachable_code(module: str, name: str, excluded: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return, sorted, the source of every statement and the version of every library that `name` in `module` reaches.

    References to the modules and the `module.name` symbols in `excluded` are not followed.
    """
    pending = [Symbol(module, name)]
    visited = set()
    fragments = set()
    while pending:
        symbol = pending.pop()
        qualified_name = f"{symbol.module}.{symbol.name}"
        if symbol in visited or symbol.module in excluded or qualified_name in excluded:
            continue
        visited.add(symbol)
        if not is_package_module(symbol.module):
            fragments.add(f"{get_library_version(symbol.module)} {qualified_name}")
            continue
        parsed = _parse_module(symbol.module)
        statements = list(parsed.side_effects)
        if symbol.name in parsed.definitions:
            statements.append(parsed.definitions[symbol.name])
        elif symbol.name in parsed.imports:
            pending.append(parsed.imports[symbol.name])
        for statement in statements:
            fragments.add(_unparse_statement(statement))
            pending += [Symbol(symbol.module, referenced) for referenced in _find_names(statement)]
    return tuple(sorted(fragments))


def compute_fingerprint(value: object) -> str:
    """Return the first 16 hex digits of the SHA-256 of `serialize_value(value)`."""
    return hashlib.sha256(serialize_value(value).encode()).hexdigest()[:16]


def serialize_value(value: object) -> str:
    """Return canonical JSON of `value`, including the code and the captured variables of any function in it.

    The encoding of plain data must not change: its fingerprints name sites and are stored in manifests.
    """
    try:
        return json.dumps(_encode_value(value, ()))
    except UntrackableError as error:
        raise UserError(
            f"Cannot fingerprint {error}, so a change to it could go unnoticed. "
            "Use only functions, dataclasses, numbers, strings and arrays."
        ) from None


@cache
def _get_compared_fields(cls: type) -> list[str] | None:
    """Return the names of the compared fields if `cls` is a non-callable dataclass of this package, or else None.

    Such a class needs no code in its fingerprint, because the code of the job that uses it includes its methods.
    """
    if dataclasses.is_dataclass(cls) and is_package_module(cls.__module__) and "__call__" not in dir(cls):
        return [field.name for field in dataclasses.fields(cls) if field.compare]
    return None


def _encode_value(value: Any, ancestors: tuple[Any, ...]) -> object:
    """Convert `value` to JSON types. `ancestors`, the functions and classes that are being encoded, ends recursion.

    A job's arguments can hold a million numbers, so the most common cases come first.
    """
    cls: Any = type(value)
    if cls is tuple or cls is list:
        return [item if type(item) in SCALAR_TYPES else _encode_value(item, ancestors) for item in value]
    field_names = _get_compared_fields(cls)
    if field_names is not None:
        return _encode_value([getattr(value, name) for name in field_names], ancestors)
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(cls) or (isinstance(value, tuple | BaseModel) and is_user_module(cls.__module__)):
        return _encode_instance(value, ancestors)
    if isinstance(value, MethodType):
        return _encode_value([value.__func__, value.__self__], ancestors)
    if isinstance(value, list | tuple | range):
        return _encode_value(list(value), ancestors)
    if isinstance(value, dict):
        return {"dict": _encode_value(list(value.items()), ancestors)}
    if isinstance(value, set | frozenset):
        return sorted((_encode_value(item, ancestors) for item in value), key=json.dumps)
    if isinstance(value, np.ndarray | np.generic):
        return _encode_value(value.tolist(), ancestors)
    if isinstance(value, Options):
        return _encode_value(value.dump_result_settings(), ancestors)
    if isinstance(value, BaseModel):
        return _encode_value(value.model_dump(), ancestors)
    if isinstance(value, partial):
        return _encode_value([value.func, value.args, value.keywords], ancestors)
    return _encode_code(value, ancestors)


def _encode_instance(instance: Any, ancestors: tuple[Any, ...]) -> object:
    """Encode a dataclass, named tuple or pydantic `instance`: its state, and its classes' methods and constants."""
    fields = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
    state = getattr(instance, "__dict__", {}) | {field.name: getattr(instance, field.name) for field in fields}
    parts: list[object] = [_encode_value(list(instance) if isinstance(instance, tuple) else state, ancestors)]
    for cls in type(instance).__mro__:
        if cls in ancestors:
            continue
        if is_package_module(cls.__module__):
            parts.append(collect_reachable_code(cls.__module__, cls.__name__))
        elif is_user_module(cls.__module__):
            parts += _encode_class_members(cls, (*ancestors, cls))
    return parts


def _encode_class_members(cls: type, ancestors: tuple[Any, ...]) -> list[object]:
    """Encode the methods and constants that the user wrote in the body of `cls`, as `[name, encoding]` pairs."""
    parts: list[object] = []
    for name, member in sorted(vars(cls).items()):
        # Unwrap a property, a class or static method, or a cached property.
        member = getattr(member, "fget", getattr(member, "__func__", getattr(member, "func", member)))
        if isinstance(member, FunctionType):
            is_generated = inspect.unwrap(member).__code__.co_filename == "<string>"  # and so has no source
            if member.__module__ == cls.__module__ and not (is_generated or name.startswith("__annotate")):
                parts.append([name, _encode_value(member, ancestors)])
        elif not name.startswith("__"):
            with suppress(UntrackableError):  # such as a field's descriptor, whose value is in the instance's state
                parts.append([name, _encode_value(member, ancestors)])
    return parts


def _encode_code(value: Any, ancestors: tuple[Any, ...]) -> object:
    """Encode a library module, a class or a function. Raise `UntrackableError` for any other `value`."""
    if isinstance(value, ModuleType):
        version = None if is_package_module(value.__name__) else get_library_version(value.__name__)
        if not version:
            raise UntrackableError(f"the module {value.__name__}")
        return [value.__name__, version]
    if callable(value) and hasattr(value, "__name__"):
        module = getattr(value, "__module__", None)
        name = getattr(value, "__qualname__", value.__name__)
        if module is None:  # OpenCV's functions do not name their module
            return name
        is_top_level = "<" not in name  # neither `<locals>` nor `<lambda>`
        if is_top_level and (is_package_module(module) or get_library_version(module)):
            return [name, collect_reachable_code(module, name)]
        if isinstance(value, FunctionType):
            return name if value in ancestors else _encode_user_function(value, (*ancestors, value))
    raise UntrackableError(f"a {type(value).__name__}")


def _find_global_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that `code` and the code objects nested in it load."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_global_names(constant)


def _encode_user_function(function: FunctionType, ancestors: tuple[Any, ...]) -> object:
    """Encode a `function` from a cell, script or closure: its source, imports, captured variables and defaults."""
    try:
        tree = _parse_without_docstrings(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError) as error:
        raise UserError(f"Cannot read the source of {function.__name__}. Define it with `def` in a cell.") from error
    namespace = function.__globals__
    captured = {name: namespace[name] for name in _find_global_names(function.__code__) if name in namespace}
    nonlocals = inspect.getclosurevars(function).nonlocals
    captured |= {name: value for name, value in nonlocals.items() if name != "__class__"}
    captured["a default argument"] = (function.__defaults__, function.__kwdefaults__)
    imported_code = [collect_reachable_code(*symbol) for symbol in _find_imports(tree).values()]
    parts: list[object] = [ast.unparse(tree), imported_code]
    for name, value in sorted(captured.items()):
        try:
            parts.append([name, _encode_value(value, ancestors)])
        except UntrackableError as error:
            raise UserError(
                f"{function.__name__} uses `{name}`, which is {error}, so a change to it could go unnoticed. "
                "Create it inside the function, or use only numbers, strings, arrays and functions."
            ) from None
    return parts
