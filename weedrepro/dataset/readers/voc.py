"""Read Pascal VOC: one XML file per image."""

import math
from collections.abc import Iterator
from xml.etree import ElementTree

from weedrepro.dataset.image_io import Box
from weedrepro.dataset.readers.listing import Annotation, Listing, compute_bounding_box, parse_number, rotate_box

BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")  # written by roLabelImg, with the angle in radians


def read_voc(listing: Listing) -> Iterator[Annotation]:
    """Yield an Annotation for each Pascal VOC file in `listing`."""
    for path in listing.find_by_suffix(".xml"):
        with listing.collect_errors(path):
            root = listing.parse_file(path, ElementTree.fromstring, b"<annotation>")
            if root is None or root.tag != "annotation":
                continue
            boxes = [(_get_text(element, "name"), _parse_box(element)) for element in root.iterfind("object")]
            size_wh = parse_number(root.findtext("size/width") or 0), parse_number(root.findtext("size/height") or 0)
            yield Annotation(path, listing.find_sidecar_image(path, root.findtext("filename")), boxes, size_wh)


def _get_text(element: ElementTree.Element, xpath: str) -> str:
    """Return the text at `xpath` under `element`. Raise KeyError if it is missing or empty."""
    text = element.findtext(xpath)
    if not text:
        raise KeyError(xpath)
    return text


def _parse_box(element: ElementTree.Element) -> Box:
    """Return the axis-aligned box of the <object> `element`, which roLabelImg or CVAT may have rotated."""
    if element.find("robndbox") is not None:
        x, y, width, height, angle = (parse_number(_get_text(element, f"robndbox/{tag}")) for tag in ROTATED_BOX_TAGS)
        return rotate_box((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle))
    box = compute_bounding_box([parse_number(_get_text(element, f"bndbox/{tag}")) for tag in BOX_TAGS])
    degrees = element.findtext("attributes/attribute[name='rotation']/value") or 0  # written by CVAT
    return rotate_box(box, parse_number(degrees))
