"""Run a trained detector: preprocessing, forward pass, non-maximum suppression (NMS) and box scaling.

Scoring follows Ultralytics' validator, and counting follows `yolo predict agnostic_nms=True`. They differ only in how
they pad an image and in their NMS options.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from ultralytics.data.augment import LetterBox
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.nms import non_max_suppression
from ultralytics.utils.ops import scale_boxes

from weedrepro.dataset.annotations import BOX_COLUMNS, AnnotatedImage
from weedrepro.detector.dataset import resize_long_side
from weedrepro.detector.model import prepare_for_inference
from weedrepro.detector.options import COUNTING_NMS_IOU, MAX_DETECTIONS, PADDING_VALUE, STRIDE
from weedrepro.utils.device import get_device, get_inference_batch_size, map_batches
from weedrepro.utils.progress import track_progress

DETECTION_COLUMNS = ["photo", "class", "confidence", *BOX_COLUMNS]
VALIDATION_BORDER_PX = STRIDE // 2  # Ultralytics' validator pads each side of an image by at least this


class Detection(NamedTuple):
    """One predicted box, in pixels."""

    class_name: str
    confidence: float
    x0: float
    y0: float
    x1: float
    y1: float


class _NetworkInput(NamedTuple):
    """A resized and padded image, with the arguments of Ultralytics' `scale_boxes` that undo both for its boxes."""

    image_rgb: np.ndarray
    unpadded_hw: tuple[int, int]  # the image's extent in the coordinates that `scale_boxes` returns
    ratio_pad: tuple[tuple[float, float], tuple[int, int]] | None  # (gain yx, padding xy); None for a letterbox
    box_dtype: torch.dtype


def _preprocess_for_scoring(image_rgb: np.ndarray, image_px: int) -> _NetworkInput:
    """Resize `image_rgb` to the long side `image_px`, add the validator's border, and pad it to the stride."""
    resized_rgb = resize_long_side(image_rgb, image_px)
    height, width = resized_rgb.shape[:2]
    border_px = VALIDATION_BORDER_PX
    pad_widths = [(border_px, border_px + -height % STRIDE), (border_px, border_px + -width % STRIDE), (0, 0)]
    padded_rgb = np.pad(resized_rgb, pad_widths, constant_values=PADDING_VALUE)
    # Dividing by the resized size normalizes the boxes to the unit square.
    return _NetworkInput(padded_rgb, (1, 1), ((height, width), (border_px, border_px)), torch.float64)


def _preprocess_for_counting(image_rgb: np.ndarray, image_px: int) -> _NetworkInput:
    """Letterbox `image_rgb` to the long side `image_px`. Boxes are scaled in float32, as by `yolo predict`."""
    padded_rgb = LetterBox((image_px, image_px), auto=True, stride=STRIDE)(image=image_rgb)
    return _NetworkInput(padded_rgb, (image_rgb.shape[0], image_rgb.shape[1]), None, torch.float32)


@torch.inference_mode()
def _detect_batch(
    model: DetectionModel, inputs: Sequence[_NetworkInput], size_wh: tuple[int, int], **nms_arguments: Any
) -> list[list[Detection]]:
    """Return the detections in each of `inputs`, which have one shape, in pixels of an image of `size_wh`.

    `nms_arguments` are passed to Ultralytics' `non_max_suppression`.
    """
    device = next(model.parameters()).device
    batch_nhwc = torch.from_numpy(np.stack([network_input.image_rgb for network_input in inputs])).to(device)
    predictions = model(batch_nhwc.permute(0, 3, 1, 2) / 255)[0]

    detections_by_image = []
    for network_input, prediction in zip(inputs, predictions, strict=True):
        # NMS runs per image, because it drops the rest of a batch when it exceeds its time limit.
        kept = non_max_suppression(prediction[None], max_det=MAX_DETECTIONS, **nms_arguments)[0].cpu()
        padded_xyxy = kept[:, :4].to(network_input.box_dtype)
        unpadded_xyxy = scale_boxes(
            network_input.image_rgb.shape[:2], padded_xyxy, network_input.unpadded_hw, network_input.ratio_pad
        )
        boxes_xyxy = unpadded_xyxy.numpy() * np.tile(np.divide(size_wh, network_input.unpadded_hw[::-1]), 2)
        detections = [
            Detection(model.names[int(class_id)], confidence, *box_xyxy)
            for box_xyxy, (confidence, class_id) in zip(boxes_xyxy.tolist(), kept[:, 4:].tolist(), strict=True)
        ]
        detections_by_image.append(detections)
    return detections_by_image


def predict_detections(
    model: DetectionModel,
    images: Sequence[AnnotatedImage],
    image_px: int,
    *,
    confidence_threshold: float,
    iou_threshold: float,
    multi_label: bool,
) -> pd.DataFrame:
    """Return a table of `DETECTION_COLUMNS` with the detections in `images`, in each image's own pixels.

    Args:
        model: The detector. It is fused in place.
        images: The images. Their boxes are ignored.
        image_px: The long side that each image is resized to.
        confidence_threshold: The minimum confidence of a detection.
        iou_threshold: The IoU above which NMS suppresses the less confident of two boxes of one class.
        multi_label: Whether a box may be reported under several classes, as it is for scoring.
    """
    model = prepare_for_inference(model)

    def detect_images(batch: Sequence[AnnotatedImage]) -> list[tuple]:
        """Return the table rows of `batch`, whose images have one size."""
        inputs = [_preprocess_for_scoring(image.read(), image_px) for image in batch]
        detections_by_image = _detect_batch(
            model,
            inputs,
            batch[0].size_wh,
            conf_thres=confidence_threshold,
            iou_thres=iou_threshold,
            multi_label=multi_label,
        )
        return [
            (image.name, *detection)
            for image, detections in zip(batch, detections_by_image, strict=True)
            for detection in detections
        ]

    rows = []
    batch_size = 2 * get_inference_batch_size(image_px, get_device())
    for start in track_progress(range(0, len(images), batch_size)):
        for _, same_size_images in groupby(images[start : start + batch_size], lambda image: image.size_wh):
            for batch_rows in map_batches(detect_images, list(same_size_images), batch_size):
                rows += batch_rows
    return pd.DataFrame(rows, columns=DETECTION_COLUMNS)


def detect_plants(
    model: DetectionModel, image_rgb: np.ndarray, size_wh: tuple[int, int], image_px: int, confidence_threshold: float
) -> list[Detection]:
    """Return one detection per plant in `image_rgb` above `confidence_threshold`, rounded for output.

    `model` is the result of `prepare_for_inference`, and runs at the long side `image_px`. The boxes are scaled to
    `size_wh`, the image's size before any reduced decoding. NMS is class-agnostic: of two boxes on one plant, the more
    confident is kept even if their classes differ.
    """
    inputs = [_preprocess_for_counting(image_rgb, image_px)]
    (detections,) = _detect_batch(
        model, inputs, size_wh, conf_thres=confidence_threshold, iou_thres=COUNTING_NMS_IOU, agnostic=True
    )
    return [
        Detection(class_name, round(confidence, 4), *np.round(box_xyxy, 1).tolist())
        for class_name, confidence, *box_xyxy in detections
    ]
