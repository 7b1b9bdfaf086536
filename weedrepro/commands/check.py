"""`weedrepro check`: audit a labeled data set, rank its likely label errors, and write an HTML report of both."""

import html
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched, chain
from math import ceil
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageOps

from weedrepro.analysis.probe import FOLD_COUNT, find_box_issues, score_label_errors
from weedrepro.dataset.annotations import AnnotatedImage, list_class_names
from weedrepro.dataset.audit import (
    Audit,
    audit_dataset,
    box_table,
    class_table,
    describe,
    describe_groups,
    find_rare_classes,
)
from weedrepro.dataset.groups import explain_groups
from weedrepro.dataset.image_io import crop_square_around, load_image
from weedrepro.dataset.reading import merge_datasets, read_dataset, rename_dataset_classes
from weedrepro.dataset.sources import derive_source_names, unpack_if_archive
from weedrepro.errors import UserError, check_outside_data
from weedrepro.generator.options import SITE_MARGIN
from weedrepro.plots.overlay import BOX_COLORS, draw_boxes
from weedrepro.report.html import Section, render_image_grid, render_paragraph, render_values, write_page
from weedrepro.settings import Settings
from weedrepro.utils.io import write_csv
from weedrepro.utils.progress import map_in_threads, show_progress_bar
from weedrepro.utils.seeds import derive_rng

PROBE_CROP_PX = 168  # at 112 px the probe found fewer swapped species
ENCODER_BATCH_SIZE = 64

# Sizes and limits of the report's figures:
THUMBNAIL_PX = 112
EXAMPLE_IMAGE_PX = 560
GROUP_IMAGE_PX = 150
MAX_CROPS_PER_CLASS = 16
MIN_LABEL_ISSUES = 12
MAX_LABEL_ISSUES = 200
MAX_BOXES_PER_ISSUE_TYPE = 18
MAX_EXAMPLE_IMAGES = 12
MAX_ILLUSTRATED_GROUPS = 24
MAX_IMAGES_PER_GROUP = 6

Thumbnails = dict[int, Image.Image]  # by row of the box table


def load_box_crops(image: AnnotatedImage, side_px: int, box_indices: Sequence[int] | None = None) -> list[np.ndarray]:
    """Return a square crop of `side_px` around each of the `box_indices` of `image` (default: all boxes).

    The image is decoded at the lowest resolution that the smallest of these boxes allows.
    """
    boxes_xyxy = image.boxes_xyxy if box_indices is None else image.boxes_xyxy[list(box_indices)]
    if len(boxes_xyxy) == 0:
        return []
    box_sides_px = np.ptp(boxes_xyxy.reshape(-1, 2, 2), axis=1).max(axis=1)
    long_side_px = int(max(image.size_wh) * side_px / max(1, box_sides_px.min())) + 1
    decoded = load_image(image.file.path, long_side_px, exact_size=False)
    scale_factor = decoded.width / image.size_wh[0]
    image_rgb = np.asarray(decoded)
    return [crop_square_around(image_rgb, box * scale_factor, side_px, SITE_MARGIN) for box in boxes_xyxy]


def compute_crop_features(images: list[AnnotatedImage], settings: Settings, temporary_directory: Path) -> np.ndarray:
    """Return a row per box of `images`: the first token and the mean token of the encoder `settings.quality.probe`."""
    os.environ.setdefault("WEEDREPRO_DEVICE", "auto")
    from weedrepro.generator.encoders import load_encoder
    from weedrepro.stages.models import resolve_encoder_arguments
    from weedrepro.stages.run_state import Run

    temporary_run = Run(settings, temporary_directory, temporary_directory)
    encoder_arguments: dict = resolve_encoder_arguments(temporary_run, settings.quality.probe)
    options = encoder_arguments["encoder"]
    if options.input_px:
        options = options.model_copy(update={"input_px": PROBE_CROP_PX})
    image_encoder = load_encoder(options, encoder_arguments["encoder_files"].location)
    crops = chain.from_iterable(map_in_threads(lambda image: load_box_crops(image, PROBE_CROP_PX), images))
    box_count = sum(len(image.boxes) for image in images)
    features = []
    for batch in batched(show_progress_bar(crops, "Encoding crops", box_count, "crops"), ENCODER_BATCH_SIZE):
        image_embeds = image_encoder.encode(list(batch)).astype(np.float32)
        features.append(np.c_[image_embeds[:, 0], image_embeds.mean(axis=1)])
    return np.concatenate(features)


def get_box_groups(dataset_audit: Audit) -> list[str]:
    """Return the cross-validation group of each box: its image's group or, with too few groups, its image.

    A plant can have the same wrong label in every frame of a video, so those frames must share a fold.
    """
    images = dataset_audit.data.photos
    has_enough_groups = len(set(dataset_audit.groups)) >= FOLD_COUNT
    groups = dataset_audit.groups if has_enough_groups else [image.name for image in images]
    return [group for image, group in zip(images, groups, strict=True) for _ in image.boxes]


def rank_label_issues(dataset_audit: Audit, settings: Settings, temporary_directory: Path) -> pd.DataFrame:
    """Return the box table, with its index, sorted by descending label error score.

    The added columns are `looks_like` (the predicted class), `doubt` (the score) and `fault` (a geometric issue).
    """
    images = dataset_audit.data.photos
    boxes = box_table(images).assign(looks_like="", doubt=np.nan)
    if len(list_class_names(images)) > 1:
        features = compute_crop_features(images, settings, temporary_directory)
        predictions = score_label_errors(features, list(boxes["class"]), get_box_groups(dataset_audit))
        boxes = boxes.assign(looks_like=predictions["looks_like"], doubt=predictions["doubt"])
    boxes = boxes.assign(fault=find_box_issues(images))
    return boxes.sort_values("doubt", ascending=False, kind="stable").round({"doubt": 4})


def _render_thumbnail(crop: np.ndarray, box_xyxy: np.ndarray) -> Image.Image:
    """Return `crop`, which is centered on `box_xyxy`, with the outline of that box."""
    box_wh = np.ptp(box_xyxy.reshape(2, 2), axis=0)
    center_px = THUMBNAIL_PX / 2
    half_wh = center_px * box_wh / box_wh.max() / (1 + 2 * SITE_MARGIN)
    thumbnail = Image.fromarray(crop)
    ImageDraw.Draw(thumbnail).rectangle([*(center_px - half_wh), *(center_px + half_wh)], outline=BOX_COLORS[0])
    return thumbnail


def _render_thumbnails(images: list[AnnotatedImage], rows: Iterable[int]) -> Thumbnails:
    """Return a thumbnail of each of these `rows` of the box table of `images`. Each image is decoded once."""
    first_rows = np.cumsum([0, *(len(image.boxes) for image in images)])
    rows_by_image = defaultdict(list)
    for row in sorted(set(rows)):
        image_index = int(np.searchsorted(first_rows, row, "right")) - 1
        rows_by_image[image_index].append(row)

    def render_image_thumbnails(image_index: int) -> list[Image.Image]:
        image = images[image_index]
        box_indices = [row - first_rows[image_index] for row in rows_by_image[image_index]]
        crops = load_box_crops(image, THUMBNAIL_PX, box_indices)
        return list(map(_render_thumbnail, crops, image.boxes_xyxy[box_indices]))

    thumbnails = chain.from_iterable(map_in_threads(render_image_thumbnails, rows_by_image))
    return dict(zip(chain.from_iterable(rows_by_image.values()), thumbnails, strict=True))


def _build_class_section(dataset_audit: Audit) -> Section:
    """Return the section with each class's counts, and whether it has enough boxes to be scored."""
    table = class_table(dataset_audit.data.photos)
    rarity_reasons = find_rare_classes(dataset_audit.data.photos, dataset_audit.groups)
    table["can it be scored?"] = [
        f"no: {rarity_reasons[name]}" if name in rarity_reasons else "yes" for name in table.index
    ]
    body = render_values([describe(dataset_audit.data), table])
    if rarity_reasons:
        body += render_paragraph(
            "Label more instances of a class that is too rare, or merge it: --set classes.RARE=OTHER."
        )
    return Section("Classes", body)


def _build_crop_section(sampled_boxes: pd.DataFrame, thumbnails: Thumbnails) -> Section:
    """Return the section with the `thumbnails` of `sampled_boxes`, by class."""
    parts = [render_paragraph(f"A random sample of up to {MAX_CROPS_PER_CLASS} boxes of each class.")]
    for class_name, class_boxes in sampled_boxes.groupby("class"):
        parts.append(f"<h3>{html.escape(str(class_name))}</h3>")
        parts.append(render_image_grid([(thumbnails[row], []) for row in class_boxes.index], THUMBNAIL_PX - 12))
    return Section("Crops of each class", "".join(parts))


def _build_example_section(images: list[AnnotatedImage]) -> Section:
    """Return the section with a random sample of `images`, with their boxes."""
    class_names = list_class_names(images)

    def render_example(index: int) -> tuple[Image.Image, list[str]]:
        image = images[index]
        rendered = load_image(image.file.path, EXAMPLE_IMAGE_PX)
        rendered = ImageOps.contain(rendered, (EXAMPLE_IMAGE_PX, EXAMPLE_IMAGE_PX))  # enlarged, to fit the class names
        draw_boxes(rendered, zip(image.classes, image.boxes, strict=True), image.size_wh, class_names)
        return rendered, [image.name]

    sampled_indices = sorted(derive_rng("photos").permutation(len(images))[:MAX_EXAMPLE_IMAGES].tolist())
    introduction = render_paragraph(
        "A random sample of images. Look for misplaced boxes, and for plants without a box, which a detector learns "
        "as background."
    )
    return Section(
        "Boxes on images", introduction + render_image_grid(list(map_in_threads(render_example, sampled_indices)), 440)
    )


def _render_group_grid(images: list[AnnotatedImage]) -> str:
    """Return an HTML grid of up to `MAX_IMAGES_PER_GROUP` evenly spaced `images`."""
    stride = ceil(len(images) / MAX_IMAGES_PER_GROUP)
    cells = map_in_threads(lambda image: (load_image(image.file.path, GROUP_IMAGE_PX), [image.name]), images[::stride])
    return render_image_grid(list(cells), GROUP_IMAGE_PX)


def _build_group_section(dataset_audit: Audit) -> Section:
    """Return the section with each group of several images, and the reason why they are grouped."""
    images_by_group = defaultdict(list)
    for image, group in zip(dataset_audit.data.photos, dataset_audit.groups, strict=True):
        images_by_group[group].append(image)
    reasons = explain_groups(dataset_audit.links, dataset_audit.groups)
    groups = [group for group, image_count in Counter(dataset_audit.groups).most_common() if image_count > 1]
    parts = [
        render_paragraph(f"{describe_groups(dataset_audit.groups, 0)} Images of one group may show the same plants.")
    ]
    for group in groups[:MAX_ILLUSTRATED_GROUPS]:
        parts.append(f"<h3>{html.escape(group)}</h3>")
        parts.append(render_paragraph(f"{len(images_by_group[group])} images: {reasons[group]}."))
        parts.append(_render_group_grid(images_by_group[group]))
    if other_groups := groups[MAX_ILLUSTRATED_GROUPS:]:
        rows = [(len(images_by_group[group]), reasons[group]) for group in other_groups]
        parts.append("<h3>Other groups of several images</h3>")
        parts.append(render_values([pd.DataFrame(rows, index=other_groups, columns=["images", "reason"])]))
    return Section("Groups", "".join(parts))


def _render_issue_grid(boxes: pd.DataFrame, remarks: Iterable[str], thumbnails: Thumbnails) -> str:
    """Return an HTML grid of the `thumbnails` of `boxes`, each captioned with its class, remark and position."""
    cells = []
    for (row, box), remark in zip(boxes.to_dict("index").items(), remarks, strict=True):
        position = f"{box['photo']} at {box['x0']:.0f}, {box['y0']:.0f}"
        cells.append((thumbnails[row], [box["class"], remark, position]))
    return render_image_grid(cells, THUMBNAIL_PX + 20)


def _build_issue_section(
    ranked_boxes: pd.DataFrame, class_issues: pd.DataFrame, geometry_issues: pd.DataFrame, thumbnails: Thumbnails
) -> Section:
    """Return the section that shows `class_issues` and `geometry_issues`, which are rows of `ranked_boxes`."""
    is_scored = ranked_boxes["doubt"].notna()
    parts = []
    if is_scored.any():
        introduction = render_paragraph(
            "A classifier that was trained on the crops of other images predicts another class for "
            f"{(ranked_boxes['doubt'] > 0.5).sum()} of {is_scored.sum()} boxes. These are the {len(class_issues)} "
            "most likely label errors. The classifier also makes errors, mostly between similar species, so inspect "
            "a box before you change its label. Beyond an image's edge, a crop is padded by reflection."
        )
        remarks = [f"or {box.looks_like}? {box.doubt:.0%}" for box in class_issues.itertuples()]
        parts += [introduction, _render_issue_grid(class_issues, remarks, thumbnails)]
    if not is_scored.all():
        class_names = ", ".join(sorted(set(ranked_boxes["class"][~is_scored])))
        parts.append(
            render_paragraph(f"{(~is_scored).sum()} boxes have too few examples to compare with: {class_names}.")
        )
    issue_count = (ranked_boxes["fault"] != "").sum()
    parts.append("<h3>Unusual boxes</h3>")
    parts.append(
        render_paragraph(f"{issue_count} boxes are duplicates, very narrow, or far from their class's usual size.")
    )
    parts.append(_render_issue_grid(geometry_issues, geometry_issues["fault"], thumbnails))
    return Section("Labels to review", "".join(parts))


def write_check_report(path: Path, dataset_name: str, dataset_audit: Audit, ranked_boxes: pd.DataFrame) -> None:
    """Write the HTML report of `dataset_audit` to `path`. `ranked_boxes` is the result of `rank_label_issues`."""
    from weedrepro.plots.charts import plot_box_sizes  # imports Matplotlib, which a plain check does not need

    images = dataset_audit.data.photos
    boxes = box_table(images)
    class_issue_count = min(MAX_LABEL_ISSUES, max(MIN_LABEL_ISSUES, len(ranked_boxes) // 10))
    class_issues = ranked_boxes.dropna(subset="doubt").head(class_issue_count)
    all_geometry_issues = ranked_boxes[ranked_boxes["fault"] != ""].sort_values("fault")
    geometry_issues = all_geometry_issues.groupby("fault").head(MAX_BOXES_PER_ISSUE_TYPE)
    sampled_boxes = boxes.sample(frac=1, random_state=0).groupby("class").head(MAX_CROPS_PER_CLASS)
    thumbnails = _render_thumbnails(images, [*class_issues.index, *geometry_issues.index, *sampled_boxes.index])
    sections = [
        _build_class_section(dataset_audit),
        _build_crop_section(sampled_boxes, thumbnails),
        _build_example_section(images),
        Section("Sizes", render_values([plot_box_sizes(boxes)])),
        _build_group_section(dataset_audit),
        _build_issue_section(ranked_boxes, class_issues, geometry_issues, thumbnails),
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    subtitle = "Boxes are in pixels of the full-size image, after its EXIF rotation."
    write_page(path, f"The labels of {dataset_name}", subtitle, sections)


def _validate_output_paths(paths_by_flag: dict[str, Path | None], sources: list[Path]) -> None:
    """Raise `UserError` if a path in `paths_by_flag` is a directory, is inside `sources`, or occurs twice."""
    output_paths = {flag: path for flag, path in paths_by_flag.items() if path}
    for flag, path in output_paths.items():
        check_outside_data(path, sources, flag)
        if path.is_dir():
            raise UserError(f"{path} is a directory. {flag} takes the path of a file to write.")
    if len({path.resolve() for path in output_paths.values()}) < len(output_paths):
        raise UserError(f"{' and '.join(output_paths)} must name different files.")


def check_data(
    sources: list[Path], settings: Settings, boxes_path: Path | None, report_path: Path | None, issues_path: Path | None
) -> None:
    """Print the audit of the merged `sources`, and write each output whose path is not None.

    Only `report_path` and `issues_path` load a model.
    """
    _validate_output_paths({"--boxes": boxes_path, "--report": report_path, "--suspects": issues_path}, sources)
    source_names = derive_source_names(sources)
    with tempfile.TemporaryDirectory() as directory_name:
        temporary_directory = Path(directory_name)
        datasets = {
            name: read_dataset(unpack_if_archive(source, temporary_directory / name))
            for name, source in zip(source_names, sources, strict=True)
        }
        dataset = rename_dataset_classes(merge_datasets(datasets), settings.classes)
        dataset_audit = audit_dataset(dataset, settings.split.groups)
        print(dataset_audit, flush=True)
        if boxes_path:
            write_csv(box_table(dataset_audit.data.photos), boxes_path)
        if not (report_path or issues_path):
            return
        ranked_boxes = rank_label_issues(dataset_audit, settings, temporary_directory)
        if issues_path:
            write_csv(ranked_boxes, issues_path)
        if report_path:
            write_check_report(report_path, " + ".join(source_names), dataset_audit, ranked_boxes)
            print(report_path)
