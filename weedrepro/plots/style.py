"""The style that all figures share: the `Plot` type, sizes, colors and font fallback for non-Latin class names."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.font_manager import findfont, fontManager, get_font

if TYPE_CHECKING:  # these imports take half a second, and `weedrepro predict` needs only the font fallback
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

DPI = 110
FIGURE_WIDTH = 9.0  # inches
NARROW_FIGURE_WIDTH = 4.8
LEGEND_LOCATION: Final = "outside right center"
DEFAULT_FONT = "DejaVu Sans"
REAL_COLOR = "#555555"
GENERATED_COLOR = "#0072B2"
FALLBACK_ARM_COLORS = ("#332288", "#882255", "#44AA99", "#AA4499", "#88CCEE")
CLASS_MARKERS = "osD^vP*X<>"

matplotlib.rcParams.update(
    {
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": 10,
        "font.size": 9.5,
        "legend.frameon": False,
        "text.parse_math": False,  # a class name with dollar signs is not a formula
    }
)


@dataclass(frozen=True)
class Plot:
    """A figure and the table of its plotted values. Jupyter displays it as an image."""

    figure: "Figure"
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    caption: str = ""
    run_directory: Path | None = None  # the run whose data it shows; `Results.save` writes it there

    def __post_init__(self) -> None:
        apply_font_fallback(self.figure)

    def _repr_mimebundle_(self, **_: object) -> dict[str, bytes | str]:
        """Return the figure as JPEG if it contains images and otherwise as PNG, with its caption as plain text."""
        has_images = any(axes.images for axes in self.figure.axes)
        image_format = "jpeg" if has_images else "png"
        buffer = BytesIO()
        self.figure.savefig(buffer, format=image_format, dpi=DPI, pil_kwargs={"quality": 82} if has_images else {})
        return {
            f"image/{image_format}": buffer.getvalue(),
            "text/plain": self.caption or self.figure.get_suptitle() or "Figure",
        }


class ArmLabels(dict[str, str]):
    """A mapping from each arm to its display name. Its attribute `colours` maps each arm to its color."""

    def __init__(self, labels: Mapping[str, str], colors: Mapping[str, str]) -> None:
        """Give each arm in `labels` its entry of `colors` or, if that is missing or empty, a fallback color."""
        super().__init__(labels)
        fallback_colors = cycle(FALLBACK_ARM_COLORS)
        self.colours = {arm: colors.get(arm) or next(fallback_colors) for arm in labels}


class ClassStyle(NamedTuple):
    """The appearance of one class in a scatter plot. Ten colors alone are hard to distinguish."""

    color: "ColorType"
    marker: str


def assign_class_styles(class_names: Iterable[str]) -> dict[str, ClassStyle]:
    """Return a style for each of `class_names`, in alphabetical order. Up to 100 classes get distinct styles."""
    colors = matplotlib.color_sequences["petroff10"]
    styles = {}
    for index, class_name in enumerate(sorted(set(class_names))):
        cycle_index, color_index = divmod(index, len(colors))
        marker = CLASS_MARKERS[(color_index + cycle_index) % len(CLASS_MARKERS)]
        styles[class_name] = ClassStyle(colors[color_index], marker)
    return styles


def create_figure(height: float, title: str = "", width: float = FIGURE_WIDTH) -> "Figure":
    """Return an empty figure of `width` by `height` inches, with a constrained layout and a left-aligned `title`."""
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    if title:
        figure.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=11, wrap=True)
    return figure


def set_subtitle(axes: "Axes", text: str) -> None:
    """Show `text` in small type above the left edge of `axes`."""
    axes.set_title(text, fontsize=8.5, loc="left")


def set_category_rows(axes: "Axes", tick_labels: Sequence[str], **text_properties: Any) -> None:
    """Label the y positions 0, 1, ... of `axes` with `tick_labels`, from the top down."""
    axes.set_yticks(range(len(tick_labels)), tick_labels, **text_properties)
    axes.set(ylabel="", ylim=(len(tick_labels) - 0.5, -0.5))


@cache
def _find_font_family(character: str) -> str | None:
    """Return an installed font family with a glyph for `character`, preferably `DEFAULT_FONT`, or None."""
    if character.isascii() or get_font(findfont(DEFAULT_FONT)).get_char_index(ord(character)):
        return DEFAULT_FONT
    for font in fontManager.ttflist:
        if "Last Resort" in font.name:  # its glyphs are placeholder boxes
            continue
        with suppress(OSError, RuntimeError):
            if get_font(font.fname).get_char_index(ord(character)):
                return font.name
    return None


def _has_all_glyphs(text: str) -> bool:
    """Return whether every character of `text` is in an installed font."""
    return all(_find_font_family(character) for character in text)


def _find_fallback_families(text: str) -> list[str]:
    """Return the font families that `text` needs in addition to `DEFAULT_FONT`, in order of first use."""
    families = dict.fromkeys(_find_font_family(character) for character in text)
    return [family for family in families if family and family != DEFAULT_FONT]


@cache
def _warn_about_missing_glyphs() -> None:
    """Print a warning about escaped characters, once per process."""
    print(
        "No installed font has some characters of the class or file names. Figures show their code points, "
        "such as <C7A1>. Install a font for that script to see them.",
        file=sys.stderr,
    )


def escape_missing_glyphs(text: str) -> str:
    """Return `text` with each character that no installed font has replaced by its code point, such as <C7A1>."""
    if _has_all_glyphs(text):
        return text
    _warn_about_missing_glyphs()
    return "".join(character if _find_font_family(character) else f"<{ord(character):04X}>" for character in text)


def find_font_file(text: str) -> str:
    """Return the path of a single font for `text`: that of its first character that `DEFAULT_FONT` lacks, if any."""
    fallback_families = _find_fallback_families(text)
    return findfont(fallback_families[0] if fallback_families else DEFAULT_FONT)


def apply_font_fallback(figure: "Figure") -> None:
    """Give each text in `figure` the fonts that its characters need, and escape the characters that no font has."""
    from matplotlib.text import Text

    # Matplotlib regenerates tick labels when it draws, so those are replaced through their axis.
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            tick_labels = [label.get_text() for label in axis.get_ticklabels()]
            if not all(map(_has_all_glyphs, tick_labels)):
                axis.set_ticks(axis.get_ticklocs(), [escape_missing_glyphs(label) for label in tick_labels])
    for artist in figure.findobj(Text):
        text = artist.get_text()
        if not text.isascii():
            artist.set_text(escape_missing_glyphs(text))
            artist.set_fontfamily([DEFAULT_FONT, *_find_fallback_families(text)])
