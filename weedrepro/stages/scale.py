"""Resolve a run's image and tile sizes. A size of `auto` follows the plant sizes that notebook 01 measured."""

from pathlib import Path

from weedrepro.detector.options import (
    Hyperparameters,
    PlantSizes,
    select_detector_image_size,
    select_stored_image_size,
    select_tiling,
)
from weedrepro.settings import Settings
from weedrepro.utils.io import read_csv

PLANT_SIZES_FILE = "plant_sizes.csv"


def read_plant_sizes(tables_directory: Path) -> PlantSizes:
    """Read the size statistics that the dataset stage wrote to `tables_directory`."""
    table = read_csv(tables_directory / PLANT_SIZES_FILE, PlantSizes._fields)
    (row,) = table[list(PlantSizes._fields)].itertuples(index=False)
    return PlantSizes(*row)


def photo_px(settings: Settings, tables_directory: Path) -> int:
    """Return the long side that the run's images were downscaled to. `tables_directory` is read only for `auto`."""
    if settings.photos.long_side_px != "auto":
        return settings.photos.long_side_px
    return select_stored_image_size("auto", read_plant_sizes(tables_directory), settings.photos.plant_px)


def hyperparameters(settings: Settings, tables_directory: Path) -> Hyperparameters:
    """Return `settings.detector` with `imgsz` and the tiling resolved from the plant sizes in `tables_directory`."""
    values = settings.detector.model_dump(exclude={"start"})
    if values["imgsz"] == "auto":
        sizes = read_plant_sizes(tables_directory)
        stored_sizes = sizes._replace(photo_px=min(sizes.photo_px, photo_px(settings, tables_directory)))
        values["imgsz"] = select_detector_image_size(stored_sizes, settings.photos.plant_px)
    if values["tile"]:
        sizes = read_plant_sizes(tables_directory)
        tiling = select_tiling(values["tile"], values["tiles_per_epoch"], values["imgsz"], sizes)
        values |= {"tile": tiling.tile_px, "tiles_per_epoch": tiling.tiles_per_epoch}
    return Hyperparameters(**values)


def describe_scale(settings: Settings, tables_directory: Path) -> str:
    """Return a paragraph on the plant sizes in `tables_directory`, and the sizes that the detector therefore uses."""
    sizes = read_plant_sizes(tables_directory)
    detector = hyperparameters(settings, tables_directory)
    origin = "selected automatically" if settings.detector.imgsz == "auto" else "set by detector.imgsz"
    sentences = [
        f"A typical plant spans {sizes.typical:.1%} of its image's long side, which is {sizes.photo_px} px.",
        f"The detector's input size is {detector.imgsz} px ({origin}),"
        f" at which that plant measures {sizes.typical * detector.imgsz:.0f} px.",
    ]
    if detector.tile:
        sample_kind = f"tiles of {detector.tile} px" if detector.tile < detector.imgsz else "whole images"
        sentences.append(f"It trains on {detector.epochs * detector.tiles_per_epoch:,} {sample_kind}.")
    return " ".join(sentences)
