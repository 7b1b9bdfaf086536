"""Font fallback in figures and box overlays."""

import warnings

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageColor

from weedrepro.plots import style
from weedrepro.plots.charts import plot_class_counts
from weedrepro.plots.overlay import BOX_COLORS, MAX_LABELED_BOXES, draw_boxes
from weedrepro.plots.pictures import Panel, marks, pictures

LATIN_NAME = "Łoboda"  # the default font has these glyphs; the other names depend on the installed fonts


@pytest.mark.parametrize("class_name", ["잡초", LATIN_NAME, "\U00010000"])
def test_figures_render_any_script_without_missing_glyphs(class_name, capsys):
    style._warn_about_missing_glyphs.cache_clear()
    classes = pd.DataFrame({"replication": 1, "split": "train", "class": [class_name], "boxes": 3, "photos": 2})
    panel = Panel(np.zeros((64, 64, 3)), class_name, marks([(20, 20, 40, 40)], [class_name]))

    with warnings.catch_warnings(action="error"):  # Matplotlib warns about each missing glyph
        plot_class_counts(classes, classes)._repr_mimebundle_()
        grid = pictures([panel])
        grid._repr_mimebundle_()

    is_escaped = grid.figure.axes[0].get_title() != class_name
    assert capsys.readouterr().err.count("No installed font") == (1 if is_escaped else 0)
    assert grid.table["title"][0] == class_name
    if class_name == LATIN_NAME:
        assert not is_escaped


@pytest.mark.parametrize("box_count, expects_legend", [(MAX_LABELED_BOXES, False), (MAX_LABELED_BOXES + 1, True)])
def test_draw_boxes_scales_boxes_and_replaces_many_labels_with_a_legend(box_count, expects_legend):
    image = Image.new("RGB", (100, 100))

    draw_boxes(image, [("잡초", (100, 100, 180, 180))] * box_count, (200, 200), ["crop", "잡초"])

    is_class_color = (np.array(image) == ImageColor.getrgb(BOX_COLORS[1])).all(axis=2)
    assert is_class_color[90, 50:91].all()
    assert is_class_color[0, 0] == expects_legend
    assert is_class_color[40:50].any() != expects_legend
