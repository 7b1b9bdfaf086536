"""Draw labeled boxes directly onto a Pillow image, which is much faster than a Matplotlib figure.

`weedrepro predict` imports this module at startup, so it does not import Matplotlib at module level.
"""

from collections.abc import Iterable, Sequence
from functools import cache

from PIL import Image, ImageColor, ImageDraw, ImageFont

# Bright colors, which are visible on leaves and on soil, and contrast with black text.
BOX_COLORS = (
    "#FFD92F",
    "#56B4E9",
    "#FF8FC7",
    "#FFFFFF",
    "#FF9A3C",
    "#7FFFD4",
    "#C9A7FF",
    "#FF6B6B",
    "#D4FF7F",
    "#BBBBBB",
)
MAX_LABELED_BOXES = 25  # more labels would hide the image, so a legend in its corner replaces them
MAX_LABEL_LENGTH = 40


@cache
def _render_label(class_name: str, color: str, font_size_px: int) -> Image.Image:
    """Return an image of `class_name` in black text on a background of `color`."""
    from weedrepro.plots.style import escape_missing_glyphs, find_font_file

    text = escape_missing_glyphs(class_name[:MAX_LABEL_LENGTH])
    font = ImageFont.truetype(find_font_file(text), font_size_px)
    size_wh = (round(font.getlength(text)) + 4, round(1.25 * font_size_px))
    label = Image.new("RGB", size_wh, ImageColor.getrgb(color))
    ImageDraw.Draw(label).text((2, 0), text, "black", font)
    return label


def draw_boxes(
    image: Image.Image, boxes: Iterable[tuple[str, Sequence[float]]], size_wh: tuple[int, int], classes: Sequence[str]
) -> None:
    """Draw `boxes`, which are pairs of a class name and an xyxy box, onto `image` in place.

    The coordinates refer to an image of `size_wh`. A class's index in `classes` determines its color.
    """
    boxes = list(boxes)
    scale_factor = image.width / size_wh[0]
    font_size_px = max(9, max(image.size) // 60)
    line_width_px = max(1, max(image.size) // 400)
    colors = {class_name: BOX_COLORS[index % len(BOX_COLORS)] for index, class_name in enumerate(classes)}
    labels = {class_name: _render_label(class_name, colors[class_name], font_size_px) for class_name, _ in boxes}
    use_legend = len(boxes) > MAX_LABELED_BOXES
    image_draw = ImageDraw.Draw(image)
    for class_name, box_xyxy in boxes:
        x0, y0, x1, y1 = (round(scale_factor * coordinate) for coordinate in box_xyxy)
        image_draw.rectangle((x0, y0, x1, y1), outline=colors[class_name], width=line_width_px)
        if not use_legend:
            label = labels[class_name]
            image.paste(label, (max(0, min(x0, image.width - label.width)), max(0, y0 - label.height)))
    if use_legend:
        for row_index, class_name in enumerate(sorted(labels)):
            label = labels[class_name]
            image.paste(label, (0, row_index * label.height))
