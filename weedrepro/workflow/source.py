"""Display the source of the package's functions in a notebook, so that no cell holds a copy of it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer


@dataclass(frozen=True)
class Source:
    """Python source `text` that Jupyter displays with syntax highlighting."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        style = "text-align: left; color: black; padding: .6em; overflow-x: auto"
        return str(highlight(self.text, PythonLexer(), HtmlFormatter(noclasses=True, prestyles=style)))


def show_source(*functions: Callable[..., object]) -> Source:
    """Return the source of `functions`, each under a comment with the path of the file that defines it."""
    sections = []
    previous_module = ""
    for function in functions:
        header = "" if function.__module__ == previous_module else f"# {function.__module__.replace('.', '/')}.py\n"
        sections.append(header + inspect.getsource(function))
        previous_module = function.__module__
    return Source("\n\n".join(sections))
