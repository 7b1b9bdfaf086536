"""User-facing errors and helpers that raise or word them.

The launcher imports this module before anything is installed, so it uses only the standard library.
"""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path


class UserError(Exception):
    """An error that the user can correct. The message states the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that Jupyter displays instead of a traceback."""
        return [str(self)]


class JobInterrupt(KeyboardInterrupt):
    """A keyboard interrupt that stopped running jobs."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that Jupyter displays instead of a traceback."""
        return ["Stopped. Finished jobs are kept: run this cell again to resume."]


def suggest_closest_name(name: str, choices: Sequence[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `name`, ignoring case, or lists them all."""
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), choices_by_casefold, n=1)
    if matches:
        return f"Did you mean {choices_by_casefold[matches[0]]}?"
    return f"Choose from: {', '.join(choices)}."


def check_outside_data(output_path: Path, data_paths: Iterable[Path], option: str) -> None:
    """Raise `UserError` if `output_path`, which was set by the flag `option`, is inside any of `data_paths`."""
    for data_path in data_paths:
        if data_path.exists() and output_path.resolve().is_relative_to(data_path.resolve()):
            raise UserError(
                f"{output_path} is inside the data directory, which is never written to. Choose another {option}."
            )
