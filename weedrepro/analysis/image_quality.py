"""Measure how closely generated weeds resemble real ones (paper §2.4): FID, KID, IS, MMD, t-SNE and site sizes.

`settings` imports QualityOptions, so torch, scikit-learn and SciPy are imported inside functions.
"""

import io
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from pydantic import Field, PositiveInt

from weedrepro.analysis.probe import CropFeatures, compute_probe_accuracy, normalize_features, pool_image_embeds
from weedrepro.dataset.annotations import Instance
from weedrepro.generator.options import EncoderOptions
from weedrepro.utils.io import load_weights_only, write_csv
from weedrepro.utils.options import Options
from weedrepro.utils.progress import set_progress_range, track_progress

if TYPE_CHECKING:
    import torch

QUALITY_COLUMNS = ["arm", "class", "metric", "value", "n", "features"]
CMMD_MODEL = "openai/clip-vit-large-patch14-336"
CMMD_KERNEL_SIGMA = 10
CMMD_SCALE = 1000
TSNE_PERPLEXITY = 40  # the value that the paper's authors use
MAX_SITE_SIZE_RATIO = 1.5  # between the median sizes of a class's sites and of its real instances

# Maps RGB images of any size to one array per output of a network, each with a row per image.
FeatureNetwork = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


class QualityOptions(Options):
    """The settings `quality.*`."""

    network: str  # the classifier for FID, KID and IS
    input_px: PositiveInt
    probe: str  # the key in `encoders` of the probe's encoder
    clip: str = ""  # the model for CMMD; if empty, MMD uses the probe's encoder
    per_class: int = Field(default=40, ge=2)
    examples: PositiveInt = 10  # the maximum number of classes for which a figure generates samples


class Crop(NamedTuple):
    """A real or generated RGB crop."""

    image: np.ndarray
    group: str  # of its source image, or of its reference's if it is generated


CropsByClass = dict[str, list[Crop]]


class MetricInputs(NamedTuple):
    """The network outputs that the metrics are computed from, with a row per crop."""

    classifier_features: np.ndarray
    logits: np.ndarray
    mmd_features: np.ndarray


def _create_identity_extractor(feature_count: int) -> "torch.nn.Module":
    """Return a feature extractor for torchmetrics that passes through `feature_count` precomputed features."""
    import torch

    extractor = torch.nn.Identity()
    vars(extractor)["num_features"] = feature_count
    return extractor


def compute_fid(real_features: np.ndarray, generated_features: np.ndarray) -> float:
    """Return the Fréchet distance between Gaussians fitted to `real_features` and `generated_features`."""
    import torch
    from torchmetrics.image import FrechetInceptionDistance

    features = np.concatenate([real_features, generated_features]).astype(float)
    if len(features) < features.shape[1]:
        # The distance is the same in the subspace that the samples span, and much cheaper to compute there.
        features = np.linalg.qr(features.T).R.T
    metric = FrechetInceptionDistance(_create_identity_extractor(features.shape[1]))
    metric.update(torch.from_numpy(features[: len(real_features)]), real=True)
    metric.update(torch.from_numpy(features[len(real_features) :]), real=False)
    return float(metric.compute())


def compute_kid(real_features: np.ndarray, generated_features: np.ndarray) -> float:
    """Return the KID between `real_features` and `generated_features`. Unlike FID it is unbiased, and can be < 0."""
    import torch
    from torchmetrics.image import KernelInceptionDistance

    extractor = _create_identity_extractor(real_features.shape[1])
    metric = KernelInceptionDistance(extractor, subsets=1, subset_size=min(len(real_features), len(generated_features)))
    metric.update(torch.from_numpy(real_features).double(), real=True)
    metric.update(torch.from_numpy(generated_features).double(), real=False)
    mean, _ = metric.compute()
    return float(mean)


def compute_inception_score(logits: np.ndarray) -> float:
    """Return the Inception Score of a classifier's `logits`, in a single split."""
    import torch
    from torchmetrics.image import InceptionScore

    metric = InceptionScore(_create_identity_extractor(logits.shape[1]), splits=1)
    metric.update(torch.from_numpy(logits))
    mean, _ = metric.compute()
    return float(mean)


def compute_mmd(real_features: np.ndarray, generated_features: np.ndarray) -> float:
    """Return the squared MMD between `real_features` and `generated_features`, by CMMD's formula.

    That is the biased estimator, with a Gaussian kernel on unit vectors, times CMMD_SCALE.
    """

    def normalize_in_float64(features: np.ndarray) -> np.ndarray:
        return features.astype(float) / np.linalg.norm(features, axis=1, keepdims=True)

    def compute_mean_kernel(first: np.ndarray, second: np.ndarray) -> float:
        return np.exp((first @ second.T - 1) / CMMD_KERNEL_SIGMA**2).mean()  # for unit vectors, |a - b|² = 2 - 2ab

    real = normalize_in_float64(real_features)
    generated = normalize_in_float64(generated_features)
    within_sets = compute_mean_kernel(real, real) + compute_mean_kernel(generated, generated)
    return float(CMMD_SCALE * (within_sets - 2 * compute_mean_kernel(real, generated)))


def _create_feature_network(
    forward: Callable[["torch.Tensor"], Sequence["torch.Tensor"]], input_px: int
) -> FeatureNetwork:
    """Return a network that resizes images to `input_px`, and calls `forward` on uint8 batches in NCHW layout."""
    import torch

    from weedrepro.utils.device import get_device, get_inference_batch_size, map_batches

    @torch.no_grad()
    def run_batch(images: Sequence[np.ndarray]) -> Sequence[torch.Tensor]:
        resized = [Image.fromarray(image).resize((input_px, input_px), Image.Resampling.BICUBIC) for image in images]
        return forward(torch.from_numpy(np.array(resized)).permute(0, 3, 1, 2).to(get_device()))

    def run_network(images: Sequence[np.ndarray]) -> list[np.ndarray]:
        batch_outputs = map_batches(run_batch, images, get_inference_batch_size(input_px, get_device()))
        return [torch.cat(batches).float().cpu().numpy() for batches in zip(*batch_outputs, strict=True)]

    return run_network


def _load_fid_inception(weights_path: Path) -> "torch.nn.Module":
    """Load the standard FID InceptionV3 from `weights_path`. It returns pooled features and logits."""
    import torch
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    # torch-fidelity unpickles its argument without restriction, so it only gets the result of a restricted load.
    weights_file = io.BytesIO()
    torch.save(load_weights_only(weights_path), weights_file)
    weights_file.seek(0)
    return FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"], weights_file)


def load_classifier(model_path: Path, input_px: int) -> FeatureNetwork:
    """Return a network that outputs pooled features and logits of images resized to `input_px`.

    `model_path` is the directory of a timm model, or the weights file of the standard FID InceptionV3.
    """
    from weedrepro.utils.device import create_autocast, get_device, load_timm_model, normalize_images

    if model_path.is_file():
        return _create_feature_network(_load_fid_inception(model_path).to(get_device()), input_px)
    model = load_timm_model(str(model_path))

    def classify_batch(images: "torch.Tensor") -> list["torch.Tensor"]:
        with create_autocast(images.device):
            pixel_values = normalize_images(images, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
            feature_maps = model.forward_features(pixel_values)
        feature_maps = feature_maps.float()
        return [model.forward_head(feature_maps, pre_logits=True), model.forward_head(feature_maps, pre_logits=False)]

    return _create_feature_network(classify_batch, input_px)


def load_clip(model_directory: Path) -> FeatureNetwork:
    """Return a network that outputs the projected CLIP embedding of the uncropped image, as CMMD specifies."""
    from transformers import AutoImageProcessor, CLIPModel

    from weedrepro.utils.device import get_device, normalize_images

    processor = AutoImageProcessor.from_pretrained(model_directory)
    model = CLIPModel.from_pretrained(model_directory).float().to(get_device())

    def embed_batch(images: "torch.Tensor") -> list["torch.Tensor"]:
        output = model.vision_model(pixel_values=normalize_images(images, processor.image_mean, processor.image_std))
        return [model.visual_projection(output.pooler_output)]

    return _create_feature_network(embed_batch, model.config.vision_config.image_size)


def _embed_crops(
    crops_by_class: CropsByClass, encode_images: Callable[[Sequence[np.ndarray]], np.ndarray]
) -> CropFeatures:
    """Return the pooled output of `encode_images` for all of `crops_by_class`, without reporting progress."""
    crops = [crop for class_crops in crops_by_class.values() for crop in class_crops]
    classes = [class_name for class_name, class_crops in crops_by_class.items() for _ in class_crops]
    with set_progress_range(0, 0):
        features = pool_image_embeds(encode_images([crop.image for crop in crops]))
    return CropFeatures(features, np.array(classes), np.array([crop.group for crop in crops]))


def _extract_metric_inputs(
    crops_by_class: CropsByClass,
    probe_features: CropFeatures,
    sample_sizes: dict[str, int],
    classifier: FeatureNetwork,
    clip: FeatureNetwork | None,
) -> dict[str, MetricInputs]:
    """Return the metrics' inputs for the first `sample_sizes` crops of each class, and for their union, `all`.

    Without `clip`, the features for MMD are taken from `probe_features`, which are those of `crops_by_class`.
    """
    inputs_by_class = {}
    for class_name, sample_size in sample_sizes.items():
        images = [crop.image for crop in crops_by_class[class_name][:sample_size]]
        classifier_features, logits = classifier(images)
        if clip:
            (mmd_features,) = clip(images)
        else:
            mmd_features = probe_features.features[probe_features.classes == class_name][:sample_size]
        inputs_by_class[class_name] = MetricInputs(classifier_features, logits, mmd_features)
    if inputs_by_class:
        inputs_by_class["all"] = MetricInputs(*map(np.concatenate, zip(*inputs_by_class.values(), strict=True)))
    return inputs_by_class


def build_quality_table(
    reference_crops: CropsByClass,
    crops_by_arm: dict[str, CropsByClass],
    validation_crops: CropsByClass,
    classifier_path: Path,
    clip_directory: Path | None,
    encoder: EncoderOptions,
    encoder_files: Path,
    input_px: int,
) -> pd.DataFrame:
    """Return QUALITY_COLUMNS for every metric, arm and class. `label_feature_networks` completes the table.

    Args:
        reference_crops: The real crops that each arm is compared with.
        crops_by_arm: The crops to evaluate. Those of the baseline arm are other real crops.
        validation_crops: Further real crops. The probe is fitted on all real crops.
        classifier_path: The network for FID, KID and IS; see `load_classifier`.
        clip_directory: The model for MMD. If it is None, MMD uses the probe's encoder.
        encoder: The options of the probe's encoder.
        encoder_files: The directory of the probe's encoder.
        input_px: The input size of the classifier.
    """
    from weedrepro.analysis.comparisons import BASELINE
    from weedrepro.generator.encoders import load_encoder

    warnings.filterwarnings("ignore", module="torchmetrics")  # about its buffers, and the deviation of one subset
    classifier = load_classifier(classifier_path, input_px)
    image_encoder = load_encoder(encoder, encoder_files)
    clip = load_clip(clip_directory) if clip_directory else None
    mmd_role = "clip" if clip else "probe"

    # FID's bias grows as the sample shrinks, so within a class every arm gets the same sample size.
    min_counts = {name: min(len(crops.get(name, [])) for crops in crops_by_arm.values()) for name in reference_crops}
    sample_sizes = {class_name: count for class_name, count in min_counts.items() if count > 1}
    real_features = [
        _embed_crops(crops, image_encoder.encode) for crops in (reference_crops, validation_crops) if crops
    ]
    reference_inputs = _extract_metric_inputs(reference_crops, real_features[0], sample_sizes, classifier, clip)

    features_by_arm = {}
    rows = []
    for arm in track_progress([arm for arm, crops in crops_by_arm.items() if crops]):
        features_by_arm[arm] = _embed_crops(crops_by_arm[arm], image_encoder.encode)
        arm_inputs = _extract_metric_inputs(crops_by_arm[arm], features_by_arm[arm], sample_sizes, classifier, clip)
        for class_name, inputs in arm_inputs.items():
            reference = reference_inputs[class_name]
            metrics = [
                ("fid", compute_fid(reference.classifier_features, inputs.classifier_features), "network"),
                ("kid", compute_kid(reference.classifier_features, inputs.classifier_features), "network"),
                ("is", compute_inception_score(inputs.logits), "network"),
                ("mmd", compute_mmd(reference.mmd_features, inputs.mmd_features), mmd_role),
            ]
            rows += [(arm, class_name, metric, value, len(inputs.logits), role) for metric, value, role in metrics]

    if BASELINE in features_by_arm:
        real_features.append(features_by_arm[BASELINE])
    accuracies = compute_probe_accuracy(CropFeatures.concatenate(real_features), features_by_arm)
    for arm, class_name, accuracy, crop_count in accuracies.to_numpy():
        rows.append((arm, class_name, "probe_accuracy", accuracy, crop_count, "probe"))
    return pd.DataFrame(rows, columns=QUALITY_COLUMNS).round(4)


def label_feature_networks(table: pd.DataFrame, options: QualityOptions, encoder: EncoderOptions) -> pd.DataFrame:
    """Return the quality `table` with each network's role in `features` replaced by its name in the settings.

    The names in `options` and `encoder` are in no fingerprint, so a stored result must not contain them.
    """
    names_by_role = {
        "network": f"{Path(options.network).name} at {options.input_px} px",
        "probe": f"{encoder.label} at {encoder.input_px} px",
        "clip": Path(options.clip).name,
    }
    mmd_name = "cmmd" if options.clip == CMMD_MODEL else "mmd"
    return table.replace({"features": names_by_role, "metric": {"mmd": mmd_name}})


def embed_plants(
    output_directory: Path, *, instances: list[Instance], encoder: EncoderOptions, encoder_files: Path
) -> None:
    """Job: write `embedding.csv`, a t-SNE map of the features that `encoder` gives the crops of `instances`.

    Its column `neighbour_agrees` says whether an instance's nearest neighbor by cosine similarity has the same class.
    """
    from sklearn.manifold import TSNE

    from weedrepro.generator.encoders import load_encoder

    batches = load_encoder(encoder, encoder_files).encode_batches([instance.crop() for instance in instances])
    features = normalize_features(np.concatenate([pool_image_embeds(image_embeds) for image_embeds in batches]))
    image_ids = np.array([instance.photo for instance in instances])
    classes = np.array([instance.class_name for instance in instances])
    # Instances in one image have the same soil and lighting, so a neighbor must come from another image.
    similarities = np.where(image_ids[:, None] == image_ids, -np.inf, features @ features.T)
    neighbor_agrees = classes[similarities.argmax(axis=1)] == classes
    perplexity = min(TSNE_PERPLEXITY, (len(instances) - 1) / 3)
    x, y = TSNE(perplexity=perplexity, random_state=0).fit_transform(features).T
    table = pd.DataFrame({"photo": image_ids, "class": classes, "x": x, "y": y, "neighbour_agrees": neighbor_agrees})
    write_csv(table, output_directory / "embedding.csv")


def summarize_site_sizes(sizes: pd.DataFrame) -> pd.DataFrame:
    """Return `class, kind, count, p10, median, p90` of `sizes`, which has `class, kind, side`.

    `kind` is `real` for a real instance, and `planned` for a site.
    """
    column_names = {"count": "count", "10%": "p10", "50%": "median", "90%": "p90"}
    statistics = sizes.groupby(["class", "kind"]).side.describe([0.1, 0.5, 0.9])
    summary = statistics[list(column_names)].rename(columns=column_names)
    return summary.astype({"count": int}).round(2).reset_index()


def list_site_size_warnings(summary: pd.DataFrame) -> list[str]:
    """Return a warning for each class in `summary` that has no site, or sites of another size than its real instances.

    `summary` comes from `summarize_site_sizes`. For such a class, a comparison of arms says little about the method.
    """
    medians = summary.pivot_table("median", "class", "kind")
    messages = []
    for class_name, ratio in (medians.planned / medians.real).items():
        if pd.isna(ratio):
            messages.append(f"No site was planned for {class_name}, so the arms that use sites add none of it.")
        elif not 1 / MAX_SITE_SIZE_RATIO <= ratio <= MAX_SITE_SIZE_RATIO:
            cause = "The images have little unoccupied space" if ratio < 1 else "Sites have a minimum size"
            messages.append(
                f"The sites of {class_name} are {ratio:.1f} times the size of its real weeds, so may not help. {cause}."
            )
    return messages
