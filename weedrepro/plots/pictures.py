"""Image grids, whose panels show images and crops with ground-truth or predicted boxes."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from weedrepro.analysis.average_precision import match
from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage, compute_intersection_areas, compute_iou
from weedrepro.dataset.audit import box_table
from weedrepro.plots.style import FIGURE_WIDTH, LEGEND_LOCATION, Plot, create_figure

GROUND_TRUTH_COLOR = "#FFFFFF"
NEW = "#FFD92F"  # the color of an inserted plant's box, and of a true positive
FALSE_POSITIVE_COLOR = "#FF5FA2"
DETECTION_LEGEND = {
    NEW: "true positive",
    FALSE_POSITIVE_COLOR: "false positive,\nor wrong class",
    GROUND_TRUTH_COLOR: "false negative",
}
BLACK_OUTLINE = [withStroke(linewidth=2.4, foreground="black")]  # visible on leaves and on soil
LABEL_FONT_SIZE = 7.5
MAX_LABELED_BOXES = 9  # more labels would hide the image
POINTS_PER_INCH = 72


class Mark(NamedTuple):
    """A box to draw on a panel, with an optional label."""

    box_xyxy: Sequence[float] | np.ndarray
    text: str = ""
    color: str = GROUND_TRUTH_COLOR


class Panel(NamedTuple):
    """One cell of an image grid."""

    image: np.ndarray
    title: str = ""
    marks: Sequence[Mark] = ()
    source: str = ""  # identifies the image or site in the figure's CSV file


def marks(boxes_xyxy: Iterable, texts: Iterable[str] | None = None, colour: str = GROUND_TRUTH_COLOR) -> list[Mark]:
    """Return a `Mark` in `colour` for each of `boxes_xyxy`, labeled with the corresponding entry of `texts`."""
    if texts is None:
        return [Mark(box_xyxy, color=colour) for box_xyxy in boxes_xyxy]
    return [Mark(box_xyxy, text, colour) for box_xyxy, text in zip(boxes_xyxy, texts, strict=True)]


def photo_panel(annotated_image: AnnotatedImage) -> Panel:
    """Return a panel of `annotated_image` with its ground-truth boxes."""
    class_names = annotated_image.classes if len(annotated_image.boxes) <= MAX_LABELED_BOXES else None
    return Panel(annotated_image.read(), marks=marks(annotated_image.boxes, class_names), source=annotated_image.name)


def count_errors_per_image(images: list[AnnotatedImage], detections: pd.DataFrame) -> Counter[str]:
    """Return the false negatives plus false positives of `detections` at IoU 0.5, by the ID of each of `images`."""
    ranked_detections, true_positives = match(detections, box_table(images))
    is_true_positive = true_positives[:, 0]
    error_counts = Counter({image.name: len(image.boxes) for image in images})
    error_counts.subtract(ranked_detections["photo"][is_true_positive])
    error_counts.update(ranked_detections["photo"][~is_true_positive])
    return error_counts


def create_detection_panel(image: AnnotatedImage, detections: pd.DataFrame) -> Panel:
    """Return a panel of `image` with its rows of `detections`, in the colors of `DETECTION_LEGEND`.

    A ground-truth box is drawn only if no detection of any class reaches an IoU of 0.5 with it.
    """
    detections = detections[detections["photo"] == image.name]
    ranked_detections, true_positives = match(detections, box_table([image]))
    boxes_xyxy = ranked_detections[BOX_COLUMNS].to_numpy(float)
    is_detected = (compute_iou(image.boxes_xyxy, boxes_xyxy) >= 0.5).any(axis=1)
    panel_marks = marks(image.boxes_xyxy[~is_detected])
    for box_xyxy, class_name, confidence, is_true_positive in zip(
        boxes_xyxy, ranked_detections["class"], ranked_detections["confidence"], true_positives[:, 0], strict=True
    ):
        text = f"{class_name} {confidence:.2f}" if len(detections) <= MAX_LABELED_BOXES else ""
        panel_marks.append(Mark(box_xyxy, text, NEW if is_true_positive else FALSE_POSITIVE_COLOR))
    error_count = count_errors_per_image([image], detections)[image.name]
    return Panel(image.read(), f"errors (FN + FP): {error_count}", panel_marks, image.name)


def _find_label_box(
    box_xyxy: np.ndarray, label_wh: np.ndarray, image_wh: np.ndarray, occupied_xyxy: list[np.ndarray]
) -> np.ndarray | None:
    """Return an xyxy box of size `label_wh` above, below or inside `box_xyxy`.

    Return None if every candidate leaves the image of `image_wh` or intersects a box in `occupied_xyxy`.
    """
    x0, y0, x1, y1 = box_xyxy
    label_width, label_height = label_wh
    image_width, image_height = image_wh
    for top, left in product((y0 - label_height, y1, y0, y1 - label_height), (x0, x1 - label_width)):
        if top < 0 or top + label_height > image_height:
            continue
        left = min(max(left, 0), image_width - label_width)
        label_xyxy = np.array([left, top, left + label_width, top + label_height])
        if not compute_intersection_areas(label_xyxy[None], np.reshape(occupied_xyxy, (-1, 4))).any():
            return label_xyxy
    return None


def _wrap_title(title: str, font_size: float, panel_inches: float) -> str:
    """Return `title` wrapped to a width of `panel_inches`, so that a long class name does not overlap the next one."""
    max_length = max(8, int(POINTS_PER_INCH * panel_inches / (0.56 * font_size)))
    lines = [
        line if len(line) <= max_length else textwrap.fill(line.replace("_", " "), max_length)
        for line in title.split("\n")
    ]
    return "\n".join(lines)


def _plot_panel(axes: Axes, panel: Panel, font_size: float, panel_inches: float) -> None:
    """Plot `panel` on `axes`, whose long side is `panel_inches`. A label that fits nowhere is omitted."""
    image_wh = np.array(panel.image.shape[1::-1])
    axes.imshow(panel.image, cmap="gray", extent=(0, image_wh[0], image_wh[1], 0), interpolation="lanczos")
    axes.set_title(_wrap_title(panel.title, font_size, panel_inches), fontsize=font_size, pad=3)
    label_font_px = LABEL_FONT_SIZE * image_wh.max() / (POINTS_PER_INCH * panel_inches)
    label_boxes_xyxy: list[np.ndarray] = []
    for box_xyxy, text, color in panel.marks:
        x0, y0, x1, y1 = box_xyxy
        axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, edgecolor=color, path_effects=BLACK_OUTLINE))
        if not text:
            continue
        label_wh = np.array([0.62 * len(text), 1.45]) * label_font_px  # estimated from the mean glyph size
        label_xyxy = _find_label_box(np.array(box_xyxy), label_wh, image_wh, label_boxes_xyxy)
        if label_xyxy is None:
            continue
        label_boxes_xyxy.append(label_xyxy)
        axes.text(
            label_xyxy[0],
            label_xyxy[1] + label_wh[1] / 2,
            text,
            color=color,
            fontsize=LABEL_FONT_SIZE,
            path_effects=BLACK_OUTLINE,
            va="center",
            in_layout=False,
        )


def _tabulate_panels(rows: Sequence[Sequence[Panel]]) -> pd.DataFrame:
    """Return the position, title and source of each panel in `rows`."""
    records = [
        (row_number, column_number, panel.title.replace("\n", " "), panel.source)
        for row_number, row in enumerate(rows, 1)
        for column_number, panel in enumerate(row, 1)
    ]
    return pd.DataFrame(records, columns=["row", "column", "title", "source"])


def pictures(
    *rows: Sequence[Panel],
    title: str = "",
    row_titles: Sequence[str] = (),
    legend: Mapping[str, str] | None = None,
    width: float = FIGURE_WIDTH,
) -> Plot:
    """Plot `rows` of panels as an image grid that is `width` inches wide.

    `row_titles` appear to the left of the rows. `legend` maps a box color to its meaning.
    """
    column_count = max(map(len, rows))
    grid_width = width - (0.3 if row_titles else 0) - (1.6 if legend else 0)
    panel_inches = min(3.0, 7.5 / len(rows), grid_width / column_count)
    font_size = 7.5 if column_count > 6 else 9

    relative_heights = [[len(panel.image) / max(panel.image.shape[:2]) for panel in row] for row in rows]
    row_heights = [panel_inches * max(heights) for heights in relative_heights]
    title_line_count = sum(
        max(len(_wrap_title(panel.title, font_size, panel_inches).splitlines()) for panel in row) for row in rows
    )
    height = sum(row_heights) + 0.03 * len(rows) + 0.15 + 0.19 * title_line_count + (0.5 if title else 0)
    figure = create_figure(height, title, width)
    # The compressed layout shrinks a row to its lowest panel, so it suits only panels of similar height.
    has_similar_heights = all(2 * min(heights) > max(heights) for heights in relative_heights)
    layout: Literal["compressed", "constrained"] = "compressed" if has_similar_heights else "constrained"
    figure.set_layout_engine(layout, w_pad=0.025, h_pad=0.045, wspace=0, hspace=0)

    grid = figure.subplots(len(rows), column_count, squeeze=False, height_ratios=row_heights)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    for axes_row, row in zip(grid, rows, strict=True):
        for axes, panel in zip(axes_row, row, strict=False):
            _plot_panel(axes, panel, font_size, panel_inches)
    for axes, row_title in zip(grid[:, 0], row_titles, strict=False):
        axes.set_ylabel(row_title, fontsize=font_size)
    if legend:
        handles = [Rectangle((0, 0), 1, 1, fill=False, edgecolor=color, path_effects=BLACK_OUTLINE) for color in legend]
        figure.legend(handles, legend.values(), loc=LEGEND_LOCATION)
    return Plot(figure, _tabulate_panels(rows))
