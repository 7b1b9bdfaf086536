"""Plan the insertion sites of new weeds: each site's image, position, size and reference (paper §2.2, §3.1).

A normalized length is measured in pixels of an image whose long side is 1024 px, like the lengths in `SiteOptions`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from weedrepro.dataset.annotations import (
    AnnotatedImage,
    Instance,
    compute_box_areas,
    compute_intersection_areas,
    group_indices_by_class,
    list_instances,
)
from weedrepro.synthesis.balance import ClassSampler
from weedrepro.synthesis.options import SiteOptions, scale_of
from weedrepro.utils.seeds import derive_rng

MIN_SITE_SIDE_PX = 8  # no plant is recognizable in a smaller site
MAX_PADDING_FRACTION = 10 / 64  # of a site's side, as in the paper's smallest site
RANDOM_CANDIDATES_PER_AXIS = 5
# Tried in order for a plant that does not fit at its real size. The detector's own augmentation also stops at 0.5.
FALLBACK_SCALE_FACTORS = (0.8, 0.63, 0.5)
FALLBACK_IMAGE_COUNT = 30  # other images that are tried for a site that does not fit into its own
CLOSE_UP_FRACTION = 0.4  # of an image's short side: a weed this large leaves no space for a second one of its size
REPAINT_SIDE_RATIO = 1.15  # of a close-up's site to its weed

# side_px -> a boolean mask of shape (side_px, side_px). See `disc`.
MaskShape = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class SiteRegion:
    """The square with the top left corner (`x`, `y`) that a weed is inserted into, and its padding for blending."""

    x: int
    y: int
    side_px: int
    padding_px: int

    @property
    def inner_xyxy(self) -> np.ndarray:
        """The box without the padding."""
        return np.array([self.x, self.y, self.x + self.side_px, self.y + self.side_px])

    @property
    def padded_xyxy(self) -> np.ndarray:
        """The box with the padding."""
        return self.inner_xyxy + self.padding_px * np.array([-1, -1, 1, 1])

    def cut(self, image: np.ndarray) -> np.ndarray:
        """Return the padded region of `image`, as a view."""
        x0, y0, x1, y1 = self.padded_xyxy
        return image[y0:y1, x0:x1]


class PlannedSite(NamedTuple):
    """A region of a training image, and the real weed that conditions the generator there."""

    image: AnnotatedImage
    region: SiteRegion
    reference_index: int  # into the weed instances of the training images
    repaints: bool = False  # the site covers its reference, which it replaces


def disc(side_px: int) -> np.ndarray:
    """Return the paper's site mask: a boolean circle of diameter `side_px`. Seen from above, most weeds are round."""
    coordinates = (np.arange(side_px) + 0.5) / side_px * 2 - 1
    return coordinates**2 + coordinates[:, np.newaxis] ** 2 <= 1


# The search for a free position


def _compute_overlap_lengths(starts: np.ndarray, length: int, intervals: np.ndarray) -> np.ndarray:
    """Return the (n, m) overlaps of n segments of `length` at `starts` with m `intervals` of (start, end)."""
    starts = starts[:, np.newaxis]
    return (np.minimum(starts + length, intervals[:, 1]) - np.maximum(starts, intervals[:, 0])).clip(min=0)


def _sample_free_candidate(
    xs: np.ndarray,
    ys: np.ndarray,
    size_wh: tuple[int, int],
    occupied_xyxy: np.ndarray,
    rng: np.random.Generator,
    *,
    max_cover: float = 0,
    row_major: bool = False,
) -> tuple[int, int] | None:
    """Sample uniformly a free top left corner from the grid `xs` by `ys`. Return None if there is none.

    A corner is free if a box of `size_wh` there covers at most the fraction `max_cover` of each of `occupied_xyxy`.
    `row_major` sets the order of the candidates, which decides the one that a given state of `rng` selects.
    """
    overlap_widths = _compute_overlap_lengths(xs, size_wh[0], occupied_xyxy[:, 0::2])
    overlap_heights = _compute_overlap_lengths(ys, size_wh[1], occupied_xyxy[:, 1::2])
    if max_cover:
        covered_areas = overlap_widths[:, np.newaxis] * overlap_heights
        is_free = (covered_areas <= max_cover * compute_box_areas(occupied_xyxy)).all(axis=2)
    else:
        # A boolean matrix product avoids the array of shape (xs, ys, boxes), which is large in a crowded image.
        is_free = ~((overlap_widths > 0) @ (overlap_heights > 0).T)
    free_indices = np.argwhere(is_free.T)[:, ::-1] if row_major else np.argwhere(is_free)
    if not len(free_indices):
        return None
    x_index, y_index = free_indices[rng.integers(len(free_indices))]
    return int(xs[x_index]), int(ys[y_index])


def _list_adjacent_starts(length: int, max_start: int, intervals: np.ndarray) -> np.ndarray:
    """Return the starts from 0 to `max_start` at which a segment of `length` touches a limit or one of `intervals`."""
    starts = np.concatenate([[0, max_start], np.ceil(intervals[:, 1]), np.floor(intervals[:, 0]) - length])
    return starts[(starts >= 0) & (starts <= max_start)]


def sample_free_position(
    size_wh: tuple[int, int], image_wh: tuple[int, int], occupied_xyxy: np.ndarray, rng: np.random.Generator
) -> tuple[int, int] | None:
    """Sample the top left corner of a box of `size_wh` inside `image_wh` that intersects none of `occupied_xyxy`.

    Return None only if no such position exists.
    """
    max_xy = np.subtract(image_wh, size_wh)
    if max_xy.min() < 0:
        return None
    xs, ys = rng.integers(max_xy + 1, size=(RANDOM_CANDIDATES_PER_AXIS, 2)).T
    position_xy = _sample_free_candidate(xs, ys, size_wh, occupied_xyxy, rng)
    if position_xy is not None:
        return position_xy
    # Any free box can be translated until it touches another box or the image's edge, so this search is exhaustive.
    xs = _list_adjacent_starts(size_wh[0], max_xy[0], occupied_xyxy[:, 0::2])
    ys = _list_adjacent_starts(size_wh[1], max_xy[1], occupied_xyxy[:, 1::2])
    return _sample_free_candidate(xs, ys, size_wh, occupied_xyxy, rng)


def _create_region(padded_xy: tuple[int, int] | None, side_px: int, padding_px: int) -> SiteRegion | None:
    """Return the region whose padded box has the top left corner `padded_xy`, or None if that is None."""
    if padded_xy is None:
        return None
    return SiteRegion(padded_xy[0] + padding_px, padded_xy[1] + padding_px, side_px, padding_px)


def _sample_grid_region(
    occupied_xyxy: np.ndarray,
    image_wh: tuple[int, int],
    side_px: int,
    padding_px: int,
    max_cover: float,
    rng: np.random.Generator,
) -> SiteRegion | None:
    """Sample a cell of a randomly offset grid that covers at most `max_cover` of each of `occupied_xyxy`, or None."""
    cell_px = side_px + 2 * padding_px
    if cell_px > min(image_wh):
        return None
    xs, ys = (np.arange(rng.integers(length % cell_px + 1), length - cell_px + 1, cell_px) for length in image_wh)
    padded_xy = _sample_free_candidate(
        xs, ys, (cell_px, cell_px), occupied_xyxy, rng, max_cover=max_cover, row_major=True
    )
    return _create_region(padded_xy, side_px, padding_px)


def _sample_covering_region(
    plants_xyxy: np.ndarray,
    image_wh: tuple[int, int],
    side_px: int,
    padding_px: int,
    max_cover: float,
    rng: np.random.Generator,
) -> SiteRegion | None:
    """Sample the single site of a crowded image, raising the allowed cover of `plants_xyxy` up to `max_cover`."""
    for allowed_cover in (*np.arange(0, max_cover, 0.25), max_cover):
        region = _sample_grid_region(plants_xyxy, image_wh, side_px, padding_px, allowed_cover, rng)
        if region is not None:
            return region
    return None


# The sites of one image, by the paper's rule


def _get_target_site_count(plant_count: int, options: SiteOptions) -> int:
    """Return an image's number of sites: its `plant_count`, at least 1 and at most `options.most_per_photo`."""
    return max(1, min(plant_count, options.most_per_photo))


def list_site_sizes(weeds_xyxy: np.ndarray, min_side_px: int, max_side_px: int) -> list[int]:
    """Return the candidate site sides for an image with the weeds `weeds_xyxy`, at most `max_side_px`.

    The first is the median weed side, rounded to a multiple of `min_side_px`. It is doubled up to 1.3 times the
    longest weed side.
    """
    weed_sides = weeds_xyxy[:, 2:] - weeds_xyxy[:, :2] if len(weeds_xyxy) else np.array([min_side_px])
    rounded_median = round(np.median(weed_sides) / min_side_px) * min_side_px
    sides_px = [int(np.clip(rounded_median, min_side_px, max_side_px))]
    while 2 * sides_px[-1] <= min(1.3 * weed_sides.max(), max_side_px):
        sides_px.append(2 * sides_px[-1])
    return sides_px


def place_sites(
    plants_xyxy: np.ndarray,
    weeds_xyxy: np.ndarray,
    image_wh: tuple[int, int],
    options: SiteOptions,
    rng: np.random.Generator,
) -> list[SiteRegion]:
    """Sample the sites of one image of size `image_wh` (paper §2.2).

    They are about as large as `weeds_xyxy`, and intersect neither `plants_xyxy` nor each other. If none fits, one site
    may cover up to `options.most_cover` of a plant.
    """
    scale = scale_of(image_wh)
    min_side_px = max(int(np.ceil(options.smallest_px * scale)), MIN_SITE_SIDE_PX)
    max_side_px = max(int(np.ceil(options.largest_px * scale)), min_side_px)
    padding_px = int(np.ceil(options.padding_px * scale))
    sides_px = list_site_sizes(weeds_xyxy, min_side_px, max_side_px)
    halved_sides_px = [sides_px[0] // divisor for divisor in (2, 4, 8)] if options.shrink else []
    fallback_sides_px = [side_px for side_px in halved_sides_px if side_px >= min_side_px]

    regions = []
    occupied_xyxy = plants_xyxy
    for _ in range(_get_target_site_count(len(plants_xyxy), options)):
        for side_px in (*rng.permutation(sides_px), *fallback_sides_px):
            region = _sample_grid_region(occupied_xyxy, image_wh, int(side_px), padding_px, 0, rng)
            if region is not None:
                regions.append(region)
                occupied_xyxy = np.vstack([occupied_xyxy, region.padded_xyxy])
                break
    if regions:
        return regions
    covering_side_px = max(min_side_px, sides_px[0] // 2)
    region = _sample_covering_region(plants_xyxy, image_wh, covering_side_px, padding_px, options.most_cover, rng)
    return [] if region is None else [region]


# The sites of a training set


def compute_long_sides(weeds: Sequence[Instance], images: Sequence[AnnotatedImage]) -> np.ndarray:
    """Return the normalized long side of each of `weeds`. A detector resizes all `images` to the same size."""
    scales = {image.name: scale_of(image.size_wh) for image in images}
    return np.array([max(np.subtract(weed.box[2:], weed.box[:2])) / scales[weed.photo] for weed in weeds])


def compute_weed_scale(images: Iterable[AnnotatedImage], excluded_classes: Sequence[str], min_side_px: int) -> float:
    """Return the median normalized weed side in `images` divided by `min_side_px`, and at most 1.

    It scales the paper's minimum sizes down for a data set of smaller weeds. `excluded_classes` are not weeds.
    """
    weed_sides = [
        np.subtract(box[2:], box[:2]).mean() / scale_of(image.size_wh)
        for image in images
        for box, class_name in zip(image.boxes, image.classes, strict=True)
        if class_name not in excluded_classes
    ]
    return min(1.0, float(np.median(weed_sides)) / min_side_px) if weed_sides else 1.0


def _compute_site_size(normalized_side: float, image: AnnotatedImage, options: SiteOptions) -> tuple[int, int]:
    """Return the side and the padding, in pixels of `image`, of a site for a weed of `normalized_side`."""
    scale = scale_of(image.size_wh)
    clipped_side = min(max(normalized_side, options.smallest_px), options.largest_px)
    side_px = max(MIN_SITE_SIDE_PX, round(clipped_side * scale))
    padding_px = int(np.ceil(min(options.padding_px * scale, side_px * MAX_PADDING_FRACTION)))
    return side_px, padding_px


class _ReferenceSampler:
    """Samples references from `weeds`: a class with `sample_classes`, then one of its weeds uniformly."""

    def __init__(self, weeds: Sequence[Instance], sample_classes: ClassSampler) -> None:
        self.sample_classes = sample_classes
        self.indices_by_class = group_indices_by_class(weeds)
        self.boxes_per_class = {name: len(indices) for name, indices in self.indices_by_class.items()}

    def sample_indices(self, count: int, rng: np.random.Generator) -> list[int]:
        """Return `count` indices into `weeds`."""
        class_names = self.sample_classes(count, self.boxes_per_class, rng)
        return [self.indices_by_class[name][rng.integers(self.boxes_per_class[name])] for name in class_names]


def _plan_sites_sized_by_image(
    images: Sequence[AnnotatedImage],
    excluded_classes: Sequence[str],
    weed_sides: np.ndarray,
    reference_sampler: _ReferenceSampler,
    options: SiteOptions,
    seed: int,
) -> Iterator[PlannedSite]:
    """Yield sites that are about as large as the weeds of their image, as in the paper.

    An image with no weed uses the median of the normalized `weed_sides`.
    """
    median_weed_xyxy = np.array([[0, 0, 1, 1]]) * np.median(weed_sides)
    for image in images:
        rng = derive_rng(seed, image.name)
        weeds_xyxy = np.array([weed.box for weed in list_instances([image], excluded_classes)])
        if not len(weeds_xyxy):
            weeds_xyxy = median_weed_xyxy * scale_of(image.size_wh)
        regions = place_sites(image.boxes_xyxy, weeds_xyxy, image.size_wh, options, rng)
        reference_indices = reference_sampler.sample_indices(len(regions), rng)
        for region, reference_index in zip(regions, reference_indices, strict=True):
            yield PlannedSite(image, region, reference_index)


class _ImageLayout:
    """The sites that have been placed in one `image` so far."""

    def __init__(self, image: AnnotatedImage, options: SiteOptions) -> None:
        self.image = image
        self.options = options
        self.sites: list[PlannedSite] = []
        self.occupied_xyxy = image.boxes_xyxy
        self.min_failed_side = np.inf  # no site of at least this normalized side fits

    def add_free_site(self, reference_index: int, normalized_side: float, rng: np.random.Generator) -> bool:
        """Add a site of `normalized_side` at a free position. Return False if the image cannot hold it."""
        if len(self.sites) >= self.options.most_per_photo or normalized_side >= self.min_failed_side:
            return False
        side_px, padding_px = _compute_site_size(normalized_side, self.image, self.options)
        padded_px = side_px + 2 * padding_px
        padded_xy = sample_free_position((padded_px, padded_px), self.image.size_wh, self.occupied_xyxy, rng)
        region = _create_region(padded_xy, side_px, padding_px)
        if region is None:
            self.min_failed_side = normalized_side
            return False
        self.occupied_xyxy = np.vstack([self.occupied_xyxy, region.padded_xyxy])
        self.sites.append(PlannedSite(self.image, region, reference_index))
        return True

    def add_covering_site(self, reference_index: int, normalized_side: float, rng: np.random.Generator) -> None:
        """Add a site of `normalized_side` that covers at most `options.most_cover` of any plant, if there is one."""
        side_px, padding_px = _compute_site_size(normalized_side, self.image, self.options)
        region = _sample_covering_region(
            self.image.boxes_xyxy, self.image.size_wh, side_px, padding_px, self.options.most_cover, rng
        )
        if region is not None:
            self.sites.append(PlannedSite(self.image, region, reference_index))


def _plan_sites_sized_by_reference(
    images: Sequence[AnnotatedImage],
    weed_sides: np.ndarray,
    reference_sampler: _ReferenceSampler,
    options: SiteOptions,
    seed: int,
) -> Iterator[PlannedSite]:
    """Yield sites that are as large as their references, whose normalized long sides are `weed_sides`.

    A site that does not fit moves to another of `images`, and is downscaled only if that fails too. Dropping it
    instead would leave the classes of large plants with few sites.
    """
    layouts = [_ImageLayout(image, options) for image in images]
    rngs = [derive_rng(seed, image.name) for image in images]
    references_by_image = [
        reference_sampler.sample_indices(_get_target_site_count(len(image.boxes), options), rng)
        for image, rng in zip(images, rngs, strict=True)
    ]
    requests = [
        (reference_index, image_index)
        for image_index, reference_indices in enumerate(references_by_image)
        for reference_index in reference_indices
    ]
    requests.sort(key=lambda request: -weed_sides[request[0]])  # the largest first, while most space is free

    scale_factors = (1, *FALLBACK_SCALE_FACTORS) if options.shrink else (1,)
    for reference_index, image_index in requests:
        rng = rngs[image_index]
        candidate_indices = [image_index, *rng.integers(len(images), size=FALLBACK_IMAGE_COUNT)]
        for scale_factor, candidate_index in product(scale_factors, candidate_indices):
            if layouts[candidate_index].add_free_site(reference_index, weed_sides[reference_index] * scale_factor, rng):
                break

    for layout, reference_indices, rng in zip(layouts, references_by_image, rngs, strict=True):
        if not layout.sites and options.most_cover:
            layout.add_covering_site(reference_indices[0], weed_sides[reference_indices[0]] / 2, rng)
        yield from layout.sites


def _compute_repaint_region(image: AnnotatedImage, weed: Instance, options: SiteOptions) -> SiteRegion | None:
    """Return the region around `weed` if `image` is a close-up of it.

    Return None if the weed is too small, is longer than the image's short side, or has another plant in its region.
    """
    box_xyxy = np.array(weed.box)
    weed_side_px = (box_xyxy[2:] - box_xyxy[:2]).max()
    short_side_px = min(image.size_wh)
    if not max(CLOSE_UP_FRACTION * short_side_px, MIN_SITE_SIDE_PX) <= weed_side_px <= short_side_px:
        return None
    _, padding_px = _compute_site_size(options.largest_px, image, options)
    side_px = min(round(REPAINT_SIDE_RATIO * weed_side_px), short_side_px - 2 * padding_px)
    centered_xy = (box_xyxy[:2] + box_xyxy[2:] - side_px) / 2
    max_xy = np.subtract(image.size_wh, side_px + padding_px)
    x, y = centered_xy.clip(padding_px, max_xy).round().astype(int).tolist()
    region = SiteRegion(x, y, side_px, padding_px)
    covered_count = np.count_nonzero(compute_intersection_areas(region.padded_xyxy[np.newaxis], image.boxes_xyxy))
    return region if covered_count == 1 else None


def _plan_repaint_sites(
    images: Sequence[AnnotatedImage], weeds: Sequence[Instance], options: SiteOptions
) -> list[PlannedSite]:
    """Return one site for each of `images` that is a close-up of one of `weeds`. That weed is the site's reference."""
    images_by_name = {image.name: image for image in images}
    sites_by_image_name = {}
    for weed_index, weed in enumerate(weeds):
        image = images_by_name[weed.photo]
        region = _compute_repaint_region(image, weed, options)
        if region is not None:
            sites_by_image_name[image.name] = PlannedSite(image, region, weed_index, repaints=True)
    return list(sites_by_image_name.values())


def plan_training_set(
    images: Sequence[AnnotatedImage],
    excluded_classes: Sequence[str],
    options: SiteOptions,
    sample_classes: ClassSampler,
    seed: int,
) -> list[PlannedSite]:
    """Return the sites of the training `images`, in the order of `images`.

    `sample_classes` selects each site's class. Reference indices refer to `list_instances(images, excluded_classes)`.
    """
    weeds = list_instances(images, excluded_classes)
    weed_sides = compute_long_sides(weeds, images)
    reference_sampler = _ReferenceSampler(weeds, sample_classes)
    weed_scale = compute_weed_scale(images, excluded_classes, options.smallest_px)
    options = options.model_copy(update={"smallest_px": max(1, round(options.smallest_px * weed_scale))})

    if options.sized_by == "photo":
        sites = list(_plan_sites_sized_by_image(images, excluded_classes, weed_sides, reference_sampler, options, seed))
    else:
        sites = list(_plan_sites_sized_by_reference(images, weed_sides, reference_sampler, options, seed))

    names_with_sites = {site.image.name for site in sites}
    if options.repaint and len(names_with_sites) < len(images) / 2:
        repaint_sites = _plan_repaint_sites(images, weeds, options)
        sites += [site for site in repaint_sites if site.image.name not in names_with_sites]

    image_indices = {image.name: index for index, image in enumerate(images)}
    return sorted(sites, key=lambda site: image_indices[site.image.name])
