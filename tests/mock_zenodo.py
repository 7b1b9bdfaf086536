"""A mock Zenodo record: simulated images with the layout, sizes and irregularities reported for 3SeasonWeedDet10."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import py7zr
from PIL import ExifTags, Image

from weedrepro.dataset.simulated.field import FIELD_IMAGE_PX, FIELD_SPECIES, render_field_image
from weedrepro.dataset.sources import PAPER_CLASS_NAMES, ZENODO_RECORD
from weedrepro.utils.io import compute_md5

SIZE_WH_BY_SEASON = {"data2021": (3024, 4032), "data2022": (6000, 4000), "data2023": (3024, 4032)}
INSTANCES_PER_IMAGE = 4


def _write_voc_labels(path, class_names, boxes, size_wh):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{class_name}</name><bndbox>{corners.format(*box)}</bndbox></object>"
        for class_name, box in zip(class_names, boxes, strict=True)
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*size_wh)
    path.write_text(f"<annotation>{size}{objects}</annotation>", encoding="utf-8")


def _write_via_labels(path, image_name, class_names):
    """Write a VGG Image Annotator file to `path`. The real data have one next to each Pascal VOC file."""
    regions = [
        {"region_attributes": {"Weed": {class_name: True}}, "shape_attributes": {"name": "rect"}}
        for class_name in class_names
    ]
    path.write_text(json.dumps({image_name: {"filename": image_name, "regions": regions}}), encoding="utf-8")


def _write_labeled_image(path, index, size_wh):
    """Write image number `index` of `size_wh` to `path`, with its labels. Return its EXIF-transposed boxes.

    Image 0 has an extra box with no area, and image 1 is labeled in its stored orientation. Every third image has
    variant class spellings, and is either stored rotated or has the invalid EXIF orientation 0.
    """
    class_ids = [(INSTANCES_PER_IMAGE * index + offset) % 10 for offset in range(INSTANCES_PER_IMAGE)]
    class_names = [PAPER_CLASS_NAMES[class_id] for class_id in class_ids]
    species = [list(FIELD_SPECIES.values())[class_id] for class_id in class_ids]
    image_rgb, boxes_xyxy = render_field_image(species, np.random.default_rng(index))
    image = Image.fromarray(image_rgb).resize(size_wh)
    boxes_xyxy = boxes_xyxy * np.tile(size_wh, 2) // FIELD_IMAGE_PX

    labeled_boxes = boxes_xyxy.tolist()
    labeled_size_wh = size_wh
    exif = Image.Exif()
    if index % 3 == 2:
        class_names = [name.replace("Spotted", "Spotted ").replace("Glory", "glory") for name in class_names]
        if index % 2:
            exif[ExifTags.Base.Orientation] = 6
            image = image.transpose(Image.Transpose.ROTATE_90)
        else:
            exif[ExifTags.Base.Orientation] = 0
    elif index == 1:
        exif[ExifTags.Base.Orientation] = 8
        image = image.transpose(Image.Transpose.ROTATE_270)
        height = size_wh[1]
        labeled_boxes = [[height - y1, x0, height - y0, x1] for x0, y0, x1, y1 in labeled_boxes]
        labeled_size_wh = image.size
    image.save(path, exif=exif)

    _write_via_labels(path.with_suffix(".json"), path.name, class_names)
    if index == 0:
        class_names.append(class_names[0])
        labeled_boxes.append([5, 5, 5, 9])
    _write_voc_labels(path.with_suffix(".xml"), class_names, labeled_boxes, labeled_size_wh)
    return boxes_xyxy


def _build_file_entry(path, url):
    """Return the API's entry for the file `path` at `url`: one schema for a 7z archive, and the other for the rest."""
    size = path.stat().st_size
    if path.suffix == ".7z":
        return {"filename": path.name, "filesize": size, "checksum": compute_md5(path)}
    return {"key": path.name, "size": size, "checksum": f"md5:{compute_md5(path)}", "links": {"self": url}}


def publish_record(site_directory, base_url, image_count, downscale_factor=1):
    """Write a record of two zip files, a 7z file and a README into `site_directory`, which is served at `base_url`.

    Return the ground-truth boxes by file name for the `image_count` images, whose sides are divided by
    `downscale_factor`.
    """
    files_path = f"records/{ZENODO_RECORD}/files"
    files_directory = site_directory / files_path
    files_directory.mkdir(parents=True)
    ground_truth = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index in range(image_count):
            season = list(SIZE_WH_BY_SEASON)[index % 3]
            path = Path(temporary_directory, season, f"{season.removeprefix('data')}0612_camera_{index}.jpg")
            path.parent.mkdir(exist_ok=True)
            size_wh = tuple(side // downscale_factor for side in SIZE_WH_BY_SEASON[season])
            ground_truth[path.name] = _write_labeled_image(path, index, size_wh)
        with py7zr.SevenZipFile(files_directory / "data2021.7z", "w", filters=[{"id": py7zr.FILTER_COPY}]) as archive:
            archive.writeall(Path(temporary_directory, "data2021"), "data2021")
        for season in ("data2022", "data2023"):
            shutil.make_archive(str(files_directory / season), "zip", temporary_directory, season)
    (files_directory / "README.txt").write_text("Three seasons.", encoding="utf-8")

    entries = [_build_file_entry(path, f"{base_url}/{files_path}/{path.name}") for path in files_directory.iterdir()]
    api_directory = site_directory / "api" / "records"
    api_directory.mkdir(parents=True)
    (api_directory / str(ZENODO_RECORD)).write_text(json.dumps({"files": entries}), encoding="utf-8")
    return ground_truth
