"""Options for site planning, labeling and online copy-paste.

Every `*_px` option is a length in an image whose long side is 1024 px, as in the paper. `scale_of` converts it.
"""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from weedrepro.utils.options import Options

PAPER_IMAGE_PX = 1024
PAPER_MIN_SITE_PX = 64
MAX_HUE = 179  # in OpenCV
REJECTED_LABEL_SOURCES = ("replaced", "dropped")  # the `label_source` of a weed that the labeling rule rejects


def scale_of(size_wh: tuple[int, int]) -> float:
    """Return the factor that converts a length in the paper's 1024 px images to pixels of an image of `size_wh`."""
    return max(size_wh) / PAPER_IMAGE_PX


class SiteOptions(Options):
    """The `sites` settings: the number and size of the insertion sites."""

    most_per_photo: PositiveInt = 4
    sized_by: Literal["photo", "reference"] = "photo"  # match the weeds of the site's image, or the site's reference
    smallest_px: PositiveInt = PAPER_MIN_SITE_PX
    largest_px: PositiveInt = 512
    padding_px: PositiveInt = 10
    shrink: bool = False  # retry a site that does not fit at smaller sizes
    # The maximum fraction of a real box that a site may cover, in an image with no free position.
    most_cover: float = Field(default=0.0, ge=0, le=1)
    repaint: bool = False  # if most images have no free position, regenerate the plants of close-ups in place


class LabelOptions(Options):
    """The `labels` settings: the thresholds of the automatic labeling rule."""

    hue: tuple[NonNegativeInt, NonNegativeInt] = (30, 80)  # inclusive, on OpenCV's scale of 0 to 180
    least_saturation: int = Field(default=0, ge=0, le=255)
    least_area: float = Field(default=0.2, ge=0, le=1)  # of the color box, as a fraction of the padded site
    least_side_px: NonNegativeInt = 30
    trust_above: float = Field(default=0.25, ge=0, le=1)
    replace_below: float = Field(default=0.10, ge=0, le=1)
    # Replace a rejected weed with its real reference, or leave its site unchanged.
    rejected: Literal["replaced", "dropped"] = "replaced"
    least_iou: float = Field(default=0.25, ge=0, le=1)
    # The fraction of the site that the largest connected region of plant pixels must cover. The paper has no minimum.
    min_plant_fraction: float = Field(default=0.0, ge=0, le=1)

    @property
    def accepts_every_pixel(self) -> bool:
        """Whether the color thresholds classify every pixel as plant."""
        return self.hue[0] == 0 and self.hue[1] >= MAX_HUE and self.least_saturation == 0


class MatteLabelOptions(LabelOptions):
    """The thresholds for a class that `hue` cannot segment, whose plant pixels come from the learned matte."""

    plant_colors: tuple[float, ...] = Field(repr=False)  # the result of `matting.fit_plant_color_histogram`

    @property
    def accepts_every_pixel(self) -> bool:
        return False


class OnlinePasteOptions(Options):
    """The `fresh_paste` settings that `pasting.paste_instances` reads."""

    most_plants: PositiveInt = 8  # each load pastes between 0 and this many instances
    # The probability that a load uses a background image instead, if the instance bank has any.
    background_share: float = Field(default=0.25, ge=0, le=1)
