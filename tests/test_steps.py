"""The formulas that the notebooks show match the model, and a user can replace the loss and the guidance."""

import importlib
import re

import nbformat
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from hypothesis import given
from hypothesis import strategies as st
from pipeline_fixtures import SYNTHETIC_ARM

from weedrepro.errors import UserError
from weedrepro.generator import steps
from weedrepro.report import FIGURE_CAPTIONS
from weedrepro.report.html import render_notebook
from weedrepro.stages import STAGES
from weedrepro.stages.adapters import train_adapters
from weedrepro.stages.generation import generate_all, load_generated_sites
from weedrepro.stages.painting import read_patch
from weedrepro.stages.worked_example import worked_example
from weedrepro.utils.io import NOTEBOOKS_DIRECTORY


@pytest.fixture
def import_suggested_function(tmp_path, monkeypatch):
    """A function that saves a function from a notebook's "Try this" section as a user's module, and imports it."""

    def import_function(notebook_name, function_name):
        text = nbformat.read(NOTEBOOKS_DIRECTORY / f"{notebook_name}.ipynb", 4).cells[-1].source
        (source,) = re.findall(rf"  (def {function_name}\(.*?)  ```", text, re.DOTALL)
        module_name = f"custom_{function_name}"
        (tmp_path / f"{module_name}.py").write_text(source.replace("\n  ", "\n"), encoding="utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        return getattr(importlib.import_module(module_name), function_name)

    return import_function


@given(st.integers(10, 99), st.sampled_from(["epsilon", "v_prediction"]))
def test_notebook_formulas_match_diffusers(step_index, prediction_type):
    scheduler = DDIMScheduler(prediction_type=prediction_type, clip_sample=False)
    scheduler.set_timesteps(100)
    timestep = torch.tensor(10 * step_index)
    alpha_bar = scheduler.alphas_cumprod[timestep]
    latents, noise = torch.randn(2, 1, 4, 2, 2, generator=torch.Generator().manual_seed(step_index))
    noisy_latents = steps.add_noise(latents, noise, alpha_bar)
    assert torch.allclose(noisy_latents, scheduler.add_noise(latents, noise, timestep), atol=1e-6)

    target = steps.training_target(latents, noise, alpha_bar, prediction_type)
    predictions = (torch.zeros_like(target), target / 2)  # at a guidance scale of 2, these combine to `target`
    denoised_latents = steps.denoising_step(
        noisy_latents, timestep, lambda *_: predictions, steps.classifier_free_guidance, 2, scheduler.step
    )
    expected = steps.add_noise(latents, noise, scheduler.alphas_cumprod[timestep - 10])  # the notebook's DDIM formula
    assert torch.allclose(denoised_latents, expected, atol=1e-3)


def test_worked_example_matches_its_captions(prepare_toy_run):
    example = worked_example(prepare_toy_run())
    attention_output = steps.decoupled_attention(
        example.queries, (example.text_keys, example.text_values), (example.image_keys, example.image_values), 1
    )
    assert attention_output == pytest.approx(example.attended, abs=1e-4)

    uncond_loss, cond_loss = (steps.squared_error(pred[-2], example.target[-2], 0) for pred in example.predicted)
    assert cond_loss < 0.97 * uncond_loss

    inside_mask = np.s_[12:52, 12:52]
    last_prediction = example.guesses[-1][inside_mask].astype(int)
    assert np.abs(last_prediction - example.by_scale[2, 0][inside_mask]).mean() < 3


def test_custom_loss_trains_the_adapter_in_a_variant(prepare_toy_run, import_suggested_function):
    run = prepare_toy_run()
    default_losses = train_adapters(run).loss
    custom_losses = train_adapters(run, loss=import_suggested_function("02_adapter_training", "noisy_steps_first")).loss
    assert run.folder.name == "toy-simulated-noisy_steps_first"
    assert 0 < custom_losses[0] < 0.95 * default_losses[0]  # the same batch, with weights below 1
    with pytest.raises(UserError, match="loss must return a tensor of one finite number"):
        train_adapters(run, loss=lambda prediction, target, alpha_bar: (prediction - target) ** 2)


def ignore_prompt(noise_pred_uncond, noise_pred_cond, scale):
    return noise_pred_uncond


def generate_patch_values(run, **generation_steps):
    """Generate the patches of `run`, and return all their pixel values as one vector."""
    train_adapters(run)
    generate_all(run, **generation_steps)
    patches = [read_patch(result.location, site)[0] for result, site in load_generated_sites(run, 1, SYNTHETIC_ARM)]
    return np.concatenate(patches, axis=None)


def test_custom_guidance_generates_the_weeds_in_a_variant(prepare_toy_run, import_suggested_function):
    run = prepare_toy_run()
    default_values = generate_patch_values(run)
    custom_values = generate_patch_values(run, guidance=import_suggested_function("03_generation", "rescaled"))
    assert run.folder.name == "toy-simulated-rescaled"
    assert (custom_values != default_values).any()

    unguided_values = generate_patch_values(prepare_toy_run("sampler.guidance=0"))
    assert (unguided_values != default_values).any()
    # The custom function is called even at a scale of 1, where the default needs no unconditional prediction.
    unconditional_values = generate_patch_values(prepare_toy_run("sampler.guidance=1"), guidance=ignore_prompt)
    assert (unconditional_values == unguided_values).all()

    with pytest.raises(UserError, match="guidance must return a tensor with the shape"):
        generate_all(run, guidance=lambda noise_pred_uncond, noise_pred_cond, scale: noise_pred_uncond.mean())


def test_every_saved_figure_has_a_caption():
    assert set(FIGURE_CAPTIONS) == {name for stage in STAGES.values() for name in (*stage.charts, *stage.pictures)}


def test_formula_is_rendered_as_mathml_with_its_text_escaped(tmp_path):
    cell = nbformat.v4.new_markdown_cell("# T\n\n$$\n\\sqrt{a_t}\n$$\n\nand $\\text{<script>}$")
    notebook_path = tmp_path / "00_formula.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), notebook_path)
    body = render_notebook(notebook_path).body
    assert "<msqrt>" in body
    assert "<script" not in body
