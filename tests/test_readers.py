"""Reading label formats, decoding images, and unpacking archives."""

import json
import shutil
import sys
import zipfile

import cv2
import numpy as np
import py7zr
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from weedrepro.dataset import sources
from weedrepro.dataset.image_io import load_image
from weedrepro.dataset.readers import listing
from weedrepro.dataset.reading import merge_datasets, read_dataset
from weedrepro.dataset.sources import unpack_if_archive
from weedrepro.errors import UserError

BOX = (20.0, 10.0, 60.0, 40.0)
YOLO_ROW = "1 0.2 0.25 0.2 0.3\n"  # BOX in an image of 200x100
CLASS_LIST = "rye\ndock\n"
DATA_YAML = "names: [rye, dock]"
COCO_ROTATED_BOX = '[25, 5, 30, 40], "attributes": {"rotation": 90.0}'
CVAT_ROTATION_ATTRIBUTE = "<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes>"
ROLABELIMG_BOX = "<robndbox><cx>40</cx><cy>25</cy><w>30</w><h>40</h><angle>1.5707963</angle></robndbox>"
# Expands to 10**12 entries.
NESTED_ALIAS_YAML = (
    "a0: &a0 [dock]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}*a{n}]\n" for n in range(12)) + "names: *a12"
)


def write_images(directory, *names):
    """Write a uniform image of 200x100 at each of the relative paths `names` in `directory`."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (200, 100), "brown").save(directory / name)


def write_files(directory, texts_by_name):
    """Write each of `texts_by_name` into `directory` as UTF-8, without translating line endings."""
    for name, text in texts_by_name.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())


def build_voc_xml(box=BOX, size_wh=(200, 100), class_name="dock"):
    """Return a Pascal VOC file with one `box`, whose <filename> is old.jpg."""
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
    size = f"<size><width>{size_wh[0]}</width><height>{size_wh[1]}</height></size>"
    instance = f"<object><name>{class_name}</name><bndbox>{corners}</bndbox></object>"
    return f"<annotation><filename>old.jpg</filename>{size}{instance}</annotation>"


def build_coco_json(file_name="a.jpg", category_id=7, **image_fields):
    """Return a COCO file with BOX in the image `file_name`. `image_fields` override that image's entry."""
    document = {
        "images": [{"id": 3, "file_name": file_name, "width": 200, "height": 100, **image_fields}],
        "categories": [{"id": 0, "name": "plants"}, {"id": 7, "name": "dock"}],
        "annotations": [{"image_id": 3, "category_id": category_id, "bbox": [20, 10, 40, 30]}],
    }
    return json.dumps(document)


def build_labelme_json(*shapes):
    """Return a LabelMe file. Each of `shapes` is a shape type, its points and its group id."""
    entries = [
        {"label": "dock", "shape_type": shape_type, "points": points, "group_id": group_id}
        for shape_type, points, group_id in shapes
    ]
    return json.dumps({"shapes": entries, "imagePath": "..\\img\\a.jpg", "imageWidth": 200, "imageHeight": 100})


def binarize_image(image):
    return image.convert("L").point(lambda value: 255 * (value > 128))


def read_classes(directory):
    return [image.classes for image in read_dataset(directory).photos]


# Ways to label BOX: the name of the image, and the other files of the data set.
FORMS = {
    "voc": ("a.jpg", {"a.xml": build_voc_xml()}),
    "voc in two directories": ("JPEGImages/a.jpg", {"Annotations/a.xml": build_voc_xml()}),
    "voc matched by its filename tag": ("old.jpg", {"labels.xml": build_voc_xml()}),
    "voc with a size of 0": ("a.jpg", {"a.xml": build_voc_xml(size_wh=(0, 0))}),
    "voc corners reversed": ("a.jpg", {"a.xml": build_voc_xml((60, 40, 20, 10))}),
    "voc of a larger copy": ("a.jpg", {"a.xml": build_voc_xml((40, 20, 120, 80), (400, 200))}),
    "voc with dots, spaces, accents": ("é 1.2.JPG", {"e\u0301 1.2.xml": build_voc_xml()}),
    "voc next to macOS metadata": ("a.jpg", {"a.xml": build_voc_xml(), "._a.xml": "\0", "__MACOSX/a.xml": "\0"}),
    "coco": ("train/a.jpg", {"train/_annotations.coco.json": build_coco_json()}),
    "coco with a byte order mark": ("a.jpg", {"labels.json": "\ufeff" + build_coco_json()}),
    "coco with an absolute windows path": ("images/a.jpg", {"labels.json": build_coco_json("C:\\field\\a.jpg")}),
    "coco with no size": ("a.jpg", {"labels.json": build_coco_json(width=0, height=None)}),
    "yolo": ("images/train/a.jpg", {"labels/train/a.txt": YOLO_ROW, "data.yaml": "names:\n  0: no\n  1: dock"}),
    "yolo from roboflow": (
        "train/images/a.jpg",
        {"train/labels/a.txt": YOLO_ROW, "data.yaml": "names: [rye, dock]", "README.txt": "Hi"},
    ),
    "yolo flat": ("a.png", {"a.txt": YOLO_ROW, "classes.txt": CLASS_LIST, "train.txt": "a.png"}),
    "yolo from windows": (
        "a.jpg",
        {"a.txt": "\ufeff\r\n1\t0.2 0.25 0.2 0.3\r\n\r\n", "obj.names": "\ufeffrye\r\ndock\r\n"},
    ),
    "yolo from cvat": (
        "obj_train_data/a.jpg",
        {
            "obj_train_data/a.txt": YOLO_ROW,
            "obj.names": CLASS_LIST,
            "obj.data": "classes = 2",
            "train.txt": "data/obj_train_data/a.jpg",
        },
    ),
    "yolo next to windows metadata": (
        "a.jpg",
        {"a.txt": YOLO_ROW, "classes.txt": CLASS_LIST, "Thumbs.db": "\0", "desktop.ini": "[x]"},
    ),
    "labelme rectangle": ("a.jpg", {"a.json": build_labelme_json(("rectangle", [[60, 40], [20, 10]], None))}),
    "labelme shapes with one group id": (
        "img/a.jpg",
        {
            "x/b.json": build_labelme_json(
                ("polygon", [[20, 10], [30, 12], [25, 20]], 1), ("circle", [[50, 30], [50, 40]], 1)
            )
        },
    ),
    "yolo with keypoints": (
        "a.jpg",
        {"a.txt": YOLO_ROW[:-1] + " 0.2 0.3", "data.yaml": f"kpt_shape: [1, 2]\n{DATA_YAML}"},
    ),
    "yolo with keypoint visibility flags": (
        "a.jpg",
        {
            "a.txt": YOLO_ROW[:-1] + " 0.2 0.3 2 0 0 0",
            "data.yaml": f"kpt_shape: [2, 3]\n{DATA_YAML}",
            "classes.txt": CLASS_LIST,
        },
    ),
    "yolo rotated": ("a.jpg", {"a.txt": "1 0.1 0.25 0.2 0.1 0.3 0.25 0.2 0.4", "classes.txt": CLASS_LIST}),
    "yolo from label studio": ("images/a.jpg", {"labels/ab12cd34-a.txt": YOLO_ROW, "classes.txt": CLASS_LIST}),
    "yolo with its list in another split": ("val/a.jpg", {"val/a.txt": YOLO_ROW, "train/classes.txt": CLASS_LIST}),
    "yolo next to an invalid yaml": ("a.jpg", {"a.txt": YOLO_ROW, "classes.txt": CLASS_LIST, "notes.yaml": "a: ["}),
    "coco rotated": ("a.jpg", {"l.json": build_coco_json().replace("[20, 10, 40, 30]", COCO_ROTATED_BOX)}),
    "coco next to a log": ("a.jpg", {"l.json": build_coco_json(), "log.json": '{"a": 1}\n{"a": 2}'}),
    "voc rotated": (
        "a.jpg",
        {"a.xml": build_voc_xml((25, 5, 55, 45)).replace("</object>", f"{CVAT_ROTATION_ATTRIBUTE}</object>")},
    ),
    "voc from rolabelimg": (
        "a.jpg",
        {"a.xml": build_voc_xml((0, 0, 9, 9)).replace("</object>", f"{ROLABELIMG_BOX}</object>")},
    ),
    "voc next to another xml": ("a.jpg", {"a.xml": build_voc_xml(), "camera.xml": "<settings>"}),
    "yolo polygon": ("a.jpg", {"a.txt": "1 0.1 0.1 0.3 0.2 0.2 0.4", "classes.txt": CLASS_LIST}),
}


@pytest.mark.parametrize("form", FORMS)
def test_read_dataset_returns_the_same_box_for_every_form(tmp_path, form):
    image_name, files = FORMS[form]
    write_images(tmp_path, image_name)
    write_files(tmp_path, files)
    (image,) = read_dataset(tmp_path).photos
    assert (image.name, image.size_wh, image.boxes, image.classes) == (image_name, (200, 100), (BOX,), ("dock",))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.txt": YOLO_ROW + "1 0,2 0,25 0,2 0,3", "classes.txt": CLASS_LIST},
            r"a\.txt, line 2: .*point as the decimal separator",
        ),
        ({"a.txt": "1 40 25 40 30", "classes.txt": CLASS_LIST}, r"a\.txt, line 1: the coordinates look like pixels"),
        ({"a.txt": "2 0.2 0.25 0.2 0.3", "classes.txt": CLASS_LIST}, "class 2 is not among"),
        ({"a.txt": "1 0.2 0.25 0.2 0.3 0.9", "classes.txt": CLASS_LIST}, "found 5 numbers"),
        ({"a.txt": YOLO_ROW}, "no file lists the class names"),
        ({"a.txt": YOLO_ROW, "b.txt": YOLO_ROW, "classes.txt": CLASS_LIST}, r"b\.txt: there is no image named b"),
        ({"a.xml": build_voc_xml()[:-9]}, r"a\.xml: unclosed token"),
        ({"a.xml": build_voc_xml(size_wh=(100, 100))}, "are for an image of 100x100"),
        ({"a.xml": build_voc_xml((300, 10, 340, 40))}, "lies outside"),
        ({"a.xml": build_voc_xml(class_name="All")}, "cannot be named 'All'"),
        ({"a.xml": build_voc_xml(("nan", 1, 2, 3))}, "not a number"),
        ({"labels.json": build_coco_json(category_id=9)}, "annotation 1: .*category 9 is not listed"),
        ({"labels.json": build_coco_json()[:-3]}, r"labels\.json: "),
        ({"labels.json": build_coco_json().replace('"dock"', "null")}, "cannot be named ''"),
        ({"a.json": build_labelme_json(("point", [[1, 2]], None))}, "shape 1: shape_type point does not outline"),
        (
            {"all.xml": "<annotations><image/></annotations>"},
            r"all\.xml looks like CVAT XML.*Export boxes as one of: COCO",
        ),
        ({"via.json": '{"a.jpg": {"regions": [{"region_attributes": {}}]}}'}, "looks like VGG Image Annotator"),
        ({"a.txt": YOLO_ROW, "b.txt": YOLO_ROW.replace(" ", "\t"), "classes.txt": CLASS_LIST}, "no image named b"),
        ({"labels.json": build_coco_json().replace("20, 10, 40, 30", "")}, "bbox is not four numbers"),
        ({}, "no labeled images"),
        ({"a.txt": YOLO_ROW[:-1] + " 0.9 1", "classes.txt": CLASS_LIST}, "a confidence or a track id"),
        ({"a.txt": YOLO_ROW[:-1] + " 0.9 17", "classes.txt": CLASS_LIST}, "a confidence or a track id"),
        ({"a.txt": "1 0.75 0.75 0.1 0.1 0.75 0.76", "classes.txt": CLASS_LIST}, r"a\.txt: .*keypoints.*kpt_shape"),
        (
            {"a.txt": YOLO_ROW[:-1] + " 0.2 0.3 2 0.2 0.2 1", "classes.txt": CLASS_LIST},
            r"a\.txt: .*keypoints.*kpt_shape",
        ),
        ({"l.json": build_coco_json().replace("20, 10, 40, 30", "0.1, 0.1, 0.2, 0.3")}, r"l\.json: .*look normalized"),
        ({"a.xml": build_voc_xml((0.1, 0.1, 0.3, 0.4))}, r"a\.xml: .*look normalized"),
        (
            {"a.txt": YOLO_ROW, "val/v.txt": YOLO_ROW, "classes.txt": CLASS_LIST},
            r"val/v\.txt: there is no image named v",
        ),
        (
            {"a.txt": YOLO_ROW, "b.txt": YOLO_ROW, "b.HEIC": "", "classes.txt": CLASS_LIST},
            r"b\.HEIC has an unsupported format.*as JPEG",
        ),
        ({"a.txt": "", "classes.txt": CLASS_LIST}, "Every YOLO label file .* is empty"),
        ({"a.json": "[" * 10**6}, r"a\.json: the file is nested too deeply"),
        ({"a.xml": '<?xml version="1.0" encoding="ANSI"?>' + build_voc_xml()}, r"a\.xml: .*ANSI.*as UTF-8"),
        ({"a.txt": YOLO_ROW, "data.yaml": NESTED_ALIAS_YAML}, r"data\.yaml: it has over"),
        ({"a.txt": YOLO_ROW, "data.yaml": "names: &a [*a]"}, r"data\.yaml: it has over"),
        ({"a.txt": YOLO_ROW, "data.yaml": "names: " + "[" * 10**5}, r"data\.yaml: it has over"),
    ],
)
def test_read_dataset_reports_invalid_labels(tmp_path, files, message):
    write_images(tmp_path, "a.jpg")
    write_files(tmp_path, files)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("image_template", "label_template"),
    [("images/{}/a.jpg", "labels/{}/a.txt"), ("{}/images/a.jpg", "{}/labels/a.txt"), ("{}/a.jpg", "{}/a.txt")],
)
def test_read_dataset_matches_images_with_the_same_stem_by_directory(tmp_path, image_template, label_template):
    write_files(tmp_path, {"classes.txt": CLASS_LIST})
    for class_id, split in enumerate(["train", "val"]):
        write_images(tmp_path, image_template.format(split))
        write_files(tmp_path, {label_template.format(split): f"{class_id} 0.2 0.25 0.2 0.3"})
    assert read_classes(tmp_path) == [("rye",), ("dock",)]


@pytest.mark.parametrize(
    ("other_image", "files"),
    [
        ("south/b.jpg", {"l.json": build_coco_json("south/a.jpg")}),
        ("south/b.jpg", {"south/a.xml": build_voc_xml()}),
        ("south/images/b.jpg", {"south/labels/a.txt": YOLO_ROW, "classes.txt": CLASS_LIST}),
        ("north/train/b.jpg", {"labels/val/a.txt": YOLO_ROW, "classes.txt": CLASS_LIST}),
    ],
)
def test_read_dataset_does_not_substitute_an_image_from_another_subset(tmp_path, other_image, files):
    write_images(tmp_path, "north/train/a.jpg", other_image)
    write_files(tmp_path, files)
    with pytest.raises(UserError, match="there is no image named a in (south|labels/val)/"):
        read_dataset(tmp_path)


def test_read_yolo_does_not_use_the_class_list_of_a_sibling_directory(tmp_path):
    for name in ("dock", "thistle"):
        write_images(tmp_path / name, f"{name}.jpg")
        write_files(tmp_path / name, {f"{name}.txt": "0 0.2 0.25 0.2 0.3"})
    write_files(tmp_path, {"dock/classes.txt": "dock"})
    with pytest.raises(UserError, match=r"thistle/ needs a classes\.txt"):
        read_dataset(tmp_path)
    write_files(tmp_path, {"thistle/classes.txt": "thistle"})
    assert read_classes(tmp_path) == [("dock",), ("thistle",)]


@pytest.mark.parametrize(
    ("mask_name", "files"),
    [
        ("SegmentationClass/a.png", {"Annotations/a.xml": build_voc_xml()}),
        ("overlays/a.png", {"Annotations/a.xml": build_voc_xml()}),
        ("masks/a.png", {"labels/a.txt": YOLO_ROW, "classes.txt": CLASS_LIST}),
    ],
)
def test_read_dataset_ignores_segmentation_masks(tmp_path, mask_name, files):
    write_images(tmp_path, "images/a.jpg", mask_name)
    write_files(tmp_path, files)
    assert [(image.name, image.boxes) for image in read_dataset(tmp_path).photos] == [("images/a.jpg", (BOX,))]


def test_read_yolo_reads_splits_from_image_lists_and_directories_in_data_yaml(tmp_path):
    for name in ("june/a", "june/b", "july/c"):
        write_images(tmp_path, f"images/{name}.jpg")
        write_files(tmp_path, {f"labels/{name}.txt": YOLO_ROW})
    files = {
        "first.txt": "./images/june/a.jpg\n",
        "second.txt": "images\\june\\b.jpg\r\n",
        "data.yaml": f"train: first.txt\nval: [second.txt]\ntest: ../images/july\n{DATA_YAML}",
    }
    write_files(tmp_path, files)
    expected = {"images/june/a.jpg": "train", "images/june/b.jpg": "validation", "images/july/c.jpg": "test"}
    assert read_dataset(tmp_path).predefined_splits == expected


@given(st.integers(0, 9999))
def test_read_yolo_does_not_mistake_polygons_for_keypoints(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    polygon_count = 12
    angles = np.sort(rng.uniform(0, 2 * np.pi, (polygon_count, rng.integers(3, 9))))
    centers = rng.uniform(0.2, 0.8, (polygon_count, 1, 2))
    vertices = centers + rng.uniform(0.02, 0.2) * np.dstack([np.cos(angles), np.sin(angles)])
    directory = tmp_path_factory.mktemp("polygons")
    write_images(directory, "a.jpg")
    write_files(directory, {"classes.txt": CLASS_LIST})
    np.savetxt(directory / "a.txt", np.c_[np.ones(polygon_count), vertices.reshape(polygon_count, -1)], "%g")
    expected_xyxy = np.c_[vertices.min(axis=1), vertices.max(axis=1)] * (200, 100, 200, 100)
    assert read_dataset(directory).photos[0].boxes_xyxy == pytest.approx(expected_xyxy, abs=0.01)


def test_read_dataset_logs_everything_that_it_skips_or_merges(tmp_path):
    write_images(tmp_path, *(f"{stem}.jpg" for stem in "abcde"))
    files = {
        "a.xml": build_voc_xml((-3, 10, 60, 104), class_name="Palmer Amaranth"),
        "b.xml": build_voc_xml(class_name="palmeramaranth"),
        "c.xml": build_voc_xml((5, 5, 5, 9)),
        "d.xml": "<annotation/>",
    }
    write_files(tmp_path, files)
    dataset = read_dataset(tmp_path)
    assert [image.classes for image in dataset.photos] == [("Palmer Amaranth",), ("Palmer Amaranth",), (), ()]
    assert dataset.photos[0].boxes == ((0, 10, 60, 100),)
    for expected_text in ("no area", "e.jpg", "palmeramaranth"):
        assert expected_text in " ".join(dataset.notes)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(
    ("orientation", "label_frame"),
    [(orientation, "transposed") for orientation in range(9)]
    + [(orientation, "stored") for orientation in range(5, 9)],
)
def test_boxes_match_the_image_for_every_exif_orientation(tmp_path, suffix, orientation, label_frame):
    stored = Image.new("RGB", (200, 100))
    stored.paste("white", (16, 8, 64, 40))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / f"a.{suffix}", exif=stored.getexif())
    with Image.open(tmp_path / f"a.{suffix}") as saved:
        transposed = binarize_image(ImageOps.exif_transpose(saved))
    labeled = transposed if label_frame == "transposed" else stored
    write_files(tmp_path, {"a.xml": build_voc_xml(labeled.getbbox(), labeled.size)})

    (image,) = read_dataset(tmp_path).photos
    assert image.size_wh == transposed.size
    assert image.boxes == (transposed.getbbox(),)
    half_size = binarize_image(load_image(image.file.path, 100))
    assert half_size.getbbox() == tuple(value // 2 for value in transposed.getbbox())


@pytest.mark.skipif(sys.platform == "win32", reason="creating symbolic links needs a privilege on Windows")
def test_read_dataset_follows_a_symbolic_link_to_a_directory(tmp_path):
    write_images(tmp_path, "target/a.jpg")
    write_files(tmp_path, {"target/a.xml": build_voc_xml()})
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "june").symlink_to(tmp_path / "target")
    assert [image.name for image in read_dataset(tmp_path / "data").photos] == ["june/a.jpg"]


def test_read_dataset_rejects_an_image_above_the_pixel_limit(tmp_path, monkeypatch):
    write_images(tmp_path, "a.png")
    write_files(tmp_path, {"a.xml": build_voc_xml(size_wh=(0, 0))})
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(UserError, match=r"a\.xml: .*exceeds limit"):
        read_dataset(tmp_path)


def test_read_dataset_rejects_a_label_file_above_the_size_limit(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.xml": build_voc_xml()})
    monkeypatch.setattr(listing, "MAX_LABEL_FILE_BYTES", 100)
    with pytest.raises(UserError, match=r"a\.xml: the file is larger than"):
        read_dataset(tmp_path)


def test_read_coco_scopes_ids_and_split_to_each_file(tmp_path):
    write_images(tmp_path, "train2017/a.jpg", "val2017/a.jpg")
    files = {
        "annotations/instances_train2017.json": build_coco_json(),
        "annotations/instances_val2017.json": build_coco_json().replace("7", "2").replace("dock", "rye"),
    }
    write_files(tmp_path, files)
    dataset = read_dataset(tmp_path)
    assert [image.classes for image in dataset.photos] == [("dock",), ("rye",)]
    assert dataset.predefined_splits == {"train2017/a.jpg": "train", "val2017/a.jpg": "validation"}


def test_read_dataset_uses_one_of_two_formats_and_logs_which(tmp_path):
    write_images(tmp_path, "a.jpg")
    write_files(tmp_path, {"a.xml": build_voc_xml(), "labels.json": build_coco_json()})
    dataset = read_dataset(tmp_path)
    assert dataset.photos[0].boxes == (BOX,)
    assert dataset.notes == ["There are also Pascal VOC labels; the COCO labels are used."]


def test_read_dataset_collapses_repeated_errors_and_keeps_distinct_ones(tmp_path):
    rows = [f"1 0,{index} 0,2 0,2 0,3" for index in range(39)] + ["1 40 25 40 30"]
    write_files(tmp_path, {"classes.txt": CLASS_LIST})
    for index, row in enumerate(rows):
        write_images(tmp_path, f"{index:02}.jpg")
        write_files(tmp_path, {f"{index:02}.txt": row})
    with pytest.raises(UserError, match=r"(?s)36 more like these.*39\.txt, line 1: the coordinates look like pixels"):
        read_dataset(tmp_path)


def test_merge_datasets_matches_classes_by_normalized_name(tmp_path):
    datasets = {}
    for name, class_name in {"north": "Dock", "south": "dock "}.items():
        write_images(tmp_path / name, "a.jpg")
        write_files(tmp_path / name, {"a.xml": build_voc_xml(class_name=class_name)})
        datasets[name] = read_dataset(tmp_path / name)
    actual = [(image.name, image.classes) for image in merge_datasets(datasets).photos]
    assert actual == [("north/a.jpg", ("Dock",)), ("south/a.jpg", ("Dock",))]


@pytest.mark.parametrize(
    ("dtype", "white_level"), [("<u2", 1023), ("<u2", 4095), (">u2", 65535), ("f4", 1), ("f4", 4095)]
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_load_image_preserves_brightness_at_every_bit_depth(tmp_path, dtype, white_level, channel_count):
    gradient = np.tile(np.linspace(0.1, 0.9, 32)[None, :, None], (16, 1, channel_count))
    gradient *= [1, 0.5, 0.2][:channel_count]
    values = (white_level * gradient).astype(dtype)
    path = tmp_path / "a.tif"
    if channel_count == 1:
        Image.fromarray(values[..., 0]).save(path)
    else:
        cv2.imwrite(path, values[..., ::-1].astype(values.dtype.newbyteorder("=")))
    if (dtype, channel_count) == ("f4", 3):  # Pillow cannot open these
        with pytest.raises(UserError, match=r"Cannot read the image .*a\.tif"):
            load_image(path, 64)
    else:
        assert np.abs(np.array(load_image(path, 64)) - 255 * gradient).max() <= 1


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_load_image_applies_exif_orientation_to_16_bit_images(tmp_path, suffix):
    image = Image.fromarray(np.pad(np.full((8, 8), 4000, np.uint16), [(0, 24), (0, 56)]))
    image.getexif()[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    transposed = load_image(tmp_path / f"a.{suffix}", 64)
    assert transposed.size == (32, 64)
    assert transposed.getbbox() == (24, 0, 32, 8)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("RGBA", "png"), ("P", "png"), ("CMYK", "jpg"), ("I;16", "png"), ("I;16", "tif")]
)
def test_load_image_preserves_brightness_in_every_color_mode(tmp_path, mode, suffix):
    if mode == "I;16":
        image = Image.fromarray(np.full((8, 8), 102 * 257, np.uint16))
    else:
        image = Image.new("RGB", (8, 8), (102, 102, 102)).convert(mode)
    image.save(tmp_path / f"a.{suffix}")
    assert np.abs(np.array(load_image(tmp_path / f"a.{suffix}", 64)) - 102.0).max() <= 1


def test_load_image_reports_a_truncated_file(tmp_path):
    path = tmp_path / "partial.jpg"
    Image.effect_noise((200, 200), 50).save(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(UserError, match=r"partial\.jpg.*truncated"):
        load_image(path, 64)


@pytest.mark.parametrize("archive_format", ["zip", "gztar", "7z"])
def test_archive_reads_like_its_directory_unless_truncated(tmp_path, archive_format):
    directory = tmp_path / "field"
    write_images(directory, "jüni/a.jpg")
    write_files(directory, {"jüni/a.xml": build_voc_xml()})
    if archive_format == "7z":
        archive = tmp_path / "field.7z"
        with py7zr.SevenZipFile(archive, "w") as seven_zip_file:
            seven_zip_file.writeall(directory, "field")
    else:
        archive = tmp_path / shutil.make_archive(directory, archive_format, tmp_path, "field")
    assert read_dataset(unpack_if_archive(archive, tmp_path / "valid")).photos == read_dataset(directory).photos

    archive.write_bytes(archive.read_bytes()[:200])
    with pytest.raises(UserError, match="Cannot unpack"):
        unpack_if_archive(archive, tmp_path / "truncated")


def test_unpack_normalizes_zip_member_paths(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file:
        zip_file.writestr("../escaped.xml", build_voc_xml())
        zip_file.writestr("june\\a.xml", build_voc_xml())
    unpack_if_archive(tmp_path / "a.zip", tmp_path / "out")
    extracted = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.xml"))
    assert extracted == ["out/files/escaped.xml", "out/files/june/a.xml"]


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_unpack_rejects_an_archive_above_the_size_limit(tmp_path, monkeypatch, archive_format):
    write_files(tmp_path, {"field/a.xml": build_voc_xml()})
    archive = tmp_path / shutil.make_archive(tmp_path / "field", archive_format, tmp_path, "field")
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(UserError, match="the free disk space and the size limit allow"):
        unpack_if_archive(archive, tmp_path / "out")
