"""Read COCO JSON: one file for the data set, or one per split."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weedrepro.dataset.image_io import Box
from weedrepro.dataset.readers.listing import Annotation, Listing, compute_bounding_box, parse_number, rotate_box


def read_coco(listing: Listing) -> Iterator[Annotation]:
    """Yield an Annotation for each image of each COCO file in `listing`."""
    for path in listing.find_by_suffix(".json"):
        with listing.collect_errors(path):
            document = listing.parse_file(path, json.loads, b'"images"', b'"annotations"', b'"categories"')
            if isinstance(document, dict) and {"images", "annotations"} <= document.keys():
                yield from _read_document(listing, path, document)


def _read_document(listing: Listing, path: Path, document: dict[str, Any]) -> Iterator[Annotation]:
    """Yield an Annotation for each image in `document`, the parsed content of the COCO file `path`."""
    class_names = {
        str(category["id"]): "" if category["name"] is None else str(category["name"])
        for category in document["categories"]
    }
    images = {str(image["id"]): image for image in document["images"]}
    if len(images) < len(document["images"]) or len(class_names) < len(document["categories"]):
        raise ValueError("two images or two categories have the same id. Export the file again")

    boxes_by_image = defaultdict(list)
    for entry_number, entry in enumerate(document["annotations"], 1):
        with listing.collect_errors(path, f"annotation {entry_number}"):
            image_id = str(entry["image_id"])
            category_id = str(entry["category_id"])
            if image_id not in images or category_id not in class_names:
                raise ValueError(f"image {image_id} or category {category_id} is not listed in the file")
            boxes_by_image[image_id].append((class_names[category_id], _parse_box(entry)))

    for image_id, image in images.items():
        with listing.collect_errors(path, f"image {image_id}"):
            size_wh = parse_number(image.get("width") or 0), parse_number(image.get("height") or 0)
            yield Annotation(path, listing.find_image(path, image["file_name"]), boxes_by_image[image_id], size_wh)


def _parse_box(entry: dict[str, Any]) -> Box:
    """Return the axis-aligned box of the COCO annotation `entry`, which CVAT may give a rotation attribute."""
    if len(entry["bbox"]) != 4:
        raise ValueError("bbox is not four numbers. Export the labels again, with bounding boxes")
    x, y, width, height = map(parse_number, entry["bbox"])
    attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
    degrees = parse_number(attributes.get("rotation") or entry.get("rotation") or 0)
    return rotate_box(compute_bounding_box([x, y, x + width, y + height]), degrees)
