"""Render executed notebooks, tables and figures as one HTML page that needs no network and runs no script."""

import base64
import html
import re
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import mistune
from latex2mathml.converter import convert
from PIL import Image
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from weedrepro.report import collapse_whitespace, render_html
from weedrepro.workflow.notebooks import clean_notebook

CAPTION_COMMENT = re.compile(r"# (?:Figure|Table): (.*)")  # on the first line of a code cell
FUNCTION_DEFINITION = re.compile(r"^def (\w+)", re.MULTILINE)
# A period ends the first sentence if it follows a word and precedes no lowercase letter, so "Table 1." does not.
FIRST_SENTENCE_AND_REST = re.compile(r"(.*?\w{3}\)?\.(?= [^a-z]|$)|.*)(.*)")
CAPTIONED_FIGURE = re.compile(
    r'<figure class="(?P<kind>image|table)">(?P<content>.*?<figcaption><b>(?P<title>.*?)</b>)', re.DOTALL
)

MimeBundle = Mapping[str, Any]


class Section(NamedTuple):
    """A part of the page, with an entry in the table of contents."""

    title: str
    body: str  # HTML


class Captioned(NamedTuple):
    """A value to display, with its caption."""

    value: Any  # a table, a figure or the path of a PNG file
    caption: str


class MathMLRenderer(mistune.HTMLRenderer):
    """A Markdown renderer that converts LaTeX to MathML, which browsers display without a script."""

    def block_math(self, latex: str) -> str:
        return f'<div class="wide">{self.inline_math(latex, "block")}</div>'

    def inline_math(self, latex: str, display: str = "inline") -> str:
        # `convert` would copy an HTML tag inside \text{} to its output unescaped.
        return convert(latex.replace("<", r"\lt "), display=display)


_convert_markdown = mistune.create_markdown(renderer=MathMLRenderer(escape=True), plugins=["table", "math"])


def _render_image(bundle: MimeBundle, alt_text: str) -> str:
    """Return an `<img>` that embeds the image in `bundle`, or an empty string if there is none."""
    for mime_type in ("image/jpeg", "image/png"):
        if mime_type in bundle:
            content = bundle[mime_type]
            encoded = base64.b64encode(content).decode() if isinstance(content, bytes) else content
            return f'<img src="data:{mime_type};base64,{encoded}" alt="{html.escape(alt_text)}">'
    return ""


def _render_figure(kind: str, content: str, caption: str) -> str:
    """Wrap the HTML `content` in a `<figure>` of class `kind`. The first sentence of `caption` is its title."""
    title, rest = FIRST_SENTENCE_AND_REST.findall(collapse_whitespace(caption))[0]
    figcaption = f"<figcaption><b>{html.escape(title)}</b>{html.escape(rest)}</figcaption>"
    body = figcaption + content if kind == "table" else content + figcaption
    return f'<figure class="{kind}">{body}</figure>'


def _render_output(bundle: MimeBundle, caption: str = "") -> str:
    """Render the notebook output `bundle`. A table's own `<caption>` takes precedence over `caption`."""
    text = bundle.get("text/plain", "")
    if image := _render_image(bundle, caption or text):
        zoomable_image = f'<label class="zoom"><input type="checkbox" aria-label="Enlarge">{image}</label>'
        return _render_figure("image", zoomable_image, caption or text)
    markup = bundle.get("text/html", "")
    if markup.startswith('<div class="highlight"'):
        function_names = ", ".join(FUNCTION_DEFINITION.findall(text))
        return f"<details><summary>The source of {function_names}</summary>{markup}</details>"
    if caption_match := re.search(r"<caption.*?>(.*?)</caption>", markup):
        markup = markup.replace(caption_match[0], "")
        caption = html.unescape(caption_match[1])
    if markup:
        scrollable_table = f'<div class="wide">{markup}</div>'
        return _render_figure("table", scrollable_table, caption) if caption else scrollable_table
    return f'<pre class="output">{html.escape(text)}</pre>'


def _create_mime_bundle(value: Any) -> MimeBundle:
    """Return the output that a notebook would store for `value`. A path is read as a PNG file."""
    if isinstance(value, str):
        return {"text/plain": value}
    if isinstance(value, Path):
        return {"image/png": value.read_bytes()}
    if hasattr(value, "_repr_html_"):
        return {"text/html": value._repr_html_()}
    return value._repr_mimebundle_()


def render_values(values: Iterable[Any]) -> str:
    """Render `values` as a notebook would: text, tables, figures or PNG paths, optionally `Captioned`. Skip None."""
    items = (value if isinstance(value, Captioned) else Captioned(value, "") for value in values)
    return "\n".join(
        _render_output(_create_mime_bundle(value), caption) for value, caption in items if value is not None
    )


def render_paragraph(text: str, headline: str = "") -> str:
    """Return the escaped `text` as a paragraph that starts with `headline` in bold."""
    bold_headline = f"<b>{html.escape(headline)}</b> " if headline else ""
    return f"<p>{bold_headline}{html.escape(text)}</p>"


def _render_thumbnail(image: Image.Image, caption_lines: Sequence[str]) -> str:
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=80, comment="")
    image_tag = _render_image({"image/jpeg": buffer.getvalue()}, caption_lines[0] if caption_lines else "")
    caption = "".join(f"<span>{html.escape(line)}</span>" for line in caption_lines)
    return f"<figure>{image_tag}<figcaption>{caption}</figcaption></figure>"


def render_image_grid(images: Iterable[tuple[Image.Image, Sequence[str]]], width_px: int) -> str:
    """Render `images`, each with its caption lines, as a grid whose columns are at least `width_px` wide."""
    thumbnails = "".join(_render_thumbnail(image, caption_lines) for image, caption_lines in images)
    return f'<div class="tiles" style="--width: {width_px}px">{thumbnails}</div>'


def _render_markdown_cell(source: str) -> str:
    """Render the Markdown `source`, with its headings and links adapted to a single page."""
    source = re.sub(r"^#", "##", source, flags=re.MULTILINE)  # the page has the top-level heading
    source = re.sub(r"\]\((\d\d)_\w+\.ipynb\)", r"](#part-\1)", source)
    source = re.sub(r"\[([^]]+)\]\(\.\./([^)]+)\)", r"\1 (`\2`)", source)  # the page is read without the repository
    markup = str(_convert_markdown(source))
    return markup.replace("<table>", '<div class="wide"><table>').replace("</table>", "</table></div>")


def _render_code_cell(cell: Any) -> str:
    """Render the collapsed source of the notebook `cell`, followed by its outputs."""
    source = highlight(cell.source, PythonLexer(), HtmlFormatter())
    caption_match = CAPTION_COMMENT.match(cell.source)
    caption = caption_match[1] if caption_match else ""
    parts = [f"<details><summary>Code</summary>{source}</details>"]
    for output in cell.outputs:
        bundle = output.get("data") or {"text/plain": output.get("text", "")}
        parts.append(_render_output(bundle, caption))
    return "\n".join(parts)


def render_notebook(path: Path) -> Section:
    """Render the executed notebook at `path` as a section, whose title is the notebook's first line."""
    import nbformat  # takes a second to import

    cells = clean_notebook(nbformat.read(path, as_version=4)).cells
    title, _, introduction = cells[0].source.partition("\n")
    cells[0].source = introduction
    parts = [f'<span id="part-{html.escape(path.name[:2])}"></span>']
    for cell in cells:
        if cell.cell_type == "markdown":
            parts.append(_render_markdown_cell(cell.source))
        elif cell.cell_type == "code" and "parameters" not in cell.metadata.get("tags", []):
            parts.append(_render_code_cell(cell))
    return Section(title.lstrip("# "), "\n".join(parts))


def write_page(
    path: Path, title: str, subtitle: str, sections: list[Section], opening: tuple[str, str] | None = None
) -> None:
    """Write a page with `title`, `subtitle`, lists of its contents and `sections` to `path`.

    `opening` is the HTML of the two columns of the first screen: the prose and the figures.
    """
    links_by_kind: dict[str, list[tuple[str, str]]] = {"image": [], "table": []}

    def add_anchor(match: re.Match[str]) -> str:
        links = links_by_kind[match["kind"]]
        anchor = f"{match['kind']}-{len(links) + 1}"
        links.append((anchor, match["title"].rstrip(".")))
        return f'<figure class="{match["kind"]}" id="{anchor}">{match["content"]}'

    opening_columns = [CAPTIONED_FIGURE.sub(add_anchor, column) for column in opening or ()]
    sections = [section._replace(body=CAPTIONED_FIGURE.sub(add_anchor, section.body)) for section in sections]
    page = render_html(
        "page.html",
        title=title,
        subtitle=subtitle,
        opening=opening_columns,
        sections=sections,
        link_lists={"Figures": links_by_kind["image"], "Tables": links_by_kind["table"]},
        code_style=HtmlFormatter().get_style_defs(".highlight"),
    )
    path.write_text(page, encoding="utf-8")
