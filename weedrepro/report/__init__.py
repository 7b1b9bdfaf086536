"""Turn a run's stored data into tables, text and HTML. All prose is in `templates/`, which this module renders.

A text template is a file of Jinja macros, one for each piece of text. Macros return plain text, which `html` and the
model card escape. In a macro, a line break is a space and a blank line starts a new line of output.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import jinja2
import yaml

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_CAPTIONS = yaml.safe_load((TEMPLATE_DIRECTORY / "captions.yaml").read_text(encoding="utf-8"))
FIGURE_CAPTIONS: dict[str, str] = _CAPTIONS["figures"]
TABLE_CAPTIONS: dict[str, str] = _CAPTIONS["tables"]


def collapse_whitespace(value: object) -> str:
    """Return `value` as one line of text with single spaces."""
    return " ".join(str(value).split())


def escape_markdown(text: str) -> str:
    """Return `text` as one line in which no character has a meaning in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", collapse_whitespace(text))


def _escape_unless_safe(value: object) -> str:
    """Escape `value` for Markdown, unless a template marked it with the `safe` filter."""
    return str(value) if hasattr(value, "__html__") else escape_markdown(str(value))


def _format_number(value: float, format_spec: str = ".1f") -> str:
    return format(value, format_spec)


def _format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as "2 classes"."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{suffix}"


def _join_with_and(items: Iterable[str]) -> str:
    """Return `items` as "a, b and c"."""
    *leading_items, last_item = items
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


_text_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    finalize=collapse_whitespace,
)
_text_environment.filters.update(number=_format_number, count_of=_format_count, join_with_and=_join_with_and)
_markdown_environment = _text_environment.overlay(finalize=_escape_unless_safe)
_html_environment = _text_environment.overlay(finalize=None, autoescape=True)


def render_lines(template_name: str, macro_name: str, **arguments: object) -> list[str]:
    """Call the macro `macro_name` of `templates/<template_name>.jinja` with `arguments`, and return its lines."""
    macro = getattr(_text_environment.get_template(f"{template_name}.jinja").module, macro_name)
    paragraphs = re.split(r"\n\s*\n", macro(**arguments))
    return [collapse_whitespace(paragraph) for paragraph in paragraphs if paragraph.strip()]


def render_text(template_name: str, macro_name: str, **arguments: object) -> str:
    """Return the output of `render_lines` as a single line."""
    return " ".join(render_lines(template_name, macro_name, **arguments))


def render_markdown(file_name: str, **context: object) -> str:
    """Render the template `file_name` with `context`, escaping every value for Markdown."""
    return _markdown_environment.get_template(file_name).render(context)


def render_html(file_name: str, **context: object) -> str:
    """Render the template `file_name` with `context`, escaping every value for HTML."""
    return _html_environment.get_template(file_name).render(context)
