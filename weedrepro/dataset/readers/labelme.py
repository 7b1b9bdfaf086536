"""Read LabelMe: one JSON file per image, with rectangles, polygons and circles."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weedrepro.dataset.image_io import Box
from weedrepro.dataset.readers.listing import Annotation, Listing, compute_bounding_box, parse_number, rotate_box


def read_labelme(listing: Listing) -> Iterator[Annotation]:
    """Yield an Annotation for each LabelMe file in `listing`."""
    for path in listing.find_by_suffix(".json"):
        with listing.collect_errors(path):
            content = listing.read_bytes(path)
            if b'"shapes"' not in content and not listing.has_image(path.stem):
                continue
            document = json.loads(content)
            if "shapes" not in document:
                continue
            boxes = _parse_boxes(listing, path, document["shapes"])
            size_wh = parse_number(document.get("imageWidth") or 0), parse_number(document.get("imageHeight") or 0)
            yield Annotation(path, listing.find_sidecar_image(path, document.get("imagePath")), boxes, size_wh)


def _parse_boxes(listing: Listing, path: Path, shapes: list[dict[str, Any]]) -> list[tuple[str, Box]]:
    """Return the class name and box of each instance in `shapes`, which come from the file `path`.

    Shapes with the same label and `group_id` are parts of one instance.
    """
    outlines: dict[tuple[str, int], list[float]] = defaultdict(list)
    for shape_number, shape in enumerate(shapes, 1):
        with listing.collect_errors(path, f"shape {shape_number}"):
            group_id = shape.get("group_id")
            instance_id = -shape_number if group_id is None else group_id
            outlines[shape["label"] or "", instance_id] += _parse_outline(shape)
    return [(str(label), compute_bounding_box(outline)) for (label, _), outline in outlines.items() if outline]


def _parse_outline(shape: dict[str, Any]) -> list[float]:
    """Return flattened x, y coordinates that have the same bounding box as `shape`."""
    coordinates = [parse_number(value) for point in shape["points"] for value in point]
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type == "circle":
        x, y = coordinates[:2]
        radius = math.dist(coordinates[:2], coordinates[2:])
        return [x - radius, y - radius, x + radius, y + radius]
    if shape_type in ("point", "points", "line", "linestrip"):
        raise ValueError(f"shape_type {shape_type} does not outline an object. Use a rectangle or a polygon")
    if shape_type == "rectangle" and len(coordinates) == 4:
        return list(rotate_box(compute_bounding_box(coordinates), parse_number(shape.get("rotation") or 0)))
    return coordinates
