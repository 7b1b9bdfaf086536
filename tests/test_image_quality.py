"""The image quality metrics, and their feature networks with the real architectures and random weights."""

import numpy as np
import pytest
import torch
from architectures import save_fid_network
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist

from weedrepro.analysis.image_quality import (
    compute_fid,
    compute_inception_score,
    compute_kid,
    compute_mmd,
    load_classifier,
    load_clip,
)
from weedrepro.stages.models import FID_WEIGHTS


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def images(rng):
    return [rng.integers(0, 256, (side_px, side_px, 3), np.uint8) for side_px in (299, 40)]


@pytest.mark.filterwarnings("ignore")  # the covariance of few samples is singular
@pytest.mark.parametrize("sample_count", [10, 200], ids=["fewer samples than features", "more samples than features"])
def test_fid_equals_its_formula(sample_count, rng):
    real = rng.normal(size=(sample_count, 48))
    generated = rng.normal(0.3, 1.2, (sample_count, 48))
    real_covariance = np.cov(real.T)
    generated_covariance = np.cov(generated.T)
    mean_term = np.sum((real.mean(axis=0) - generated.mean(axis=0)) ** 2)
    geometric_mean = sqrtm(real_covariance @ generated_covariance).real
    covariance_term = np.trace(real_covariance + generated_covariance - 2 * geometric_mean)
    assert compute_fid(real, generated) == pytest.approx(mean_term + covariance_term, rel=1e-4)


def test_kid_is_near_zero_only_for_samples_of_one_distribution(rng):
    first, second = rng.normal(size=(2, 200, 48))
    assert abs(compute_kid(first, second)) < 0.02
    assert compute_kid(first, second + 0.3) > 0.02


def test_inception_score_equals_the_number_of_confidently_predicted_classes():
    assert compute_inception_score(50 * np.eye(7, dtype=np.float32)) == pytest.approx(7)


def test_mmd_equals_its_formula_on_normalized_features(rng):
    def compute_mean_kernel(first, second):
        return np.exp(-cdist(first, second, "sqeuclidean") / 200).mean()

    features = rng.normal(size=(2, 20, 8))
    real, generated = features / np.linalg.norm(features, axis=2, keepdims=True)
    within_sets = compute_mean_kernel(real, real) + compute_mean_kernel(generated, generated)
    expected = 1000 * (within_sets - 2 * compute_mean_kernel(real, generated))
    assert compute_mmd(3 * real, generated) == pytest.approx(expected)


def test_load_classifier_matches_the_standard_fid_network(images, tmp_path):
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    assert f"https://github.com/{FID_WEIGHTS}" == URL_INCEPTION_V3
    inception = save_fid_network(tmp_path / "inception.pth")
    expected_features = inception(torch.from_numpy(images[0]).permute(2, 0, 1)[None])[0]
    features, logits = load_classifier(tmp_path / "inception.pth", 299)(images)
    assert logits.shape == (2, 1008)
    assert features[0] == pytest.approx(expected_features[0].numpy(), abs=1e-5)


def test_load_clip_matches_the_image_features_of_transformers(images, tmp_path):
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    text_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision_config = text_config | {"image_size": 28, "patch_size": 14}
    model = CLIPModel(CLIPConfig(text_config=text_config, vision_config=vision_config, projection_dim=6))
    processor = CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = model.get_image_features(**processor(images, return_tensors="pt")).pooler_output.detach().numpy()
    (features,) = load_clip(tmp_path)(images)
    assert features == pytest.approx(expected, abs=0.02)
