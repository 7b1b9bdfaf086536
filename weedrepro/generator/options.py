"""The generator's settings and constants. This module does not import torch, so that a profile loads quickly."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from weedrepro.utils.options import RESULT_NEUTRAL, Options

# The paper's text prompt, which is the same for every species (§2.2).
PROMPT = (
    "Please generate a top-down illustration of a field with a realistic depiction of plants "
    "under various lighting conditions"
)
# The approximate margin that a site's circular mask and padding leave around a plant, as a fraction of its size.
SITE_MARGIN = 0.1

# The values that the notebooks' worked example is computed and plotted for.
EXAMPLE_TIMESTEPS = (0, 300, 450, 600, 750, 950)
EXAMPLE_GUIDANCE_SCALES = (0, 1, 2, 4, 8)
EXAMPLE_NOISE_SEEDS = (0, 1)

SchedulerName = Literal["dpmpp_sde", "dpmpp_2m_sde", "dpmpp_2m_sde_karras", "ddim", "ddpm"]


class EncoderOptions(Options):
    """An image encoder: the `model` id or directory, and the `library` that loads it."""

    label: Annotated[str, RESULT_NEUTRAL]
    library: Literal["transformers", "open_clip", "timm"]
    model: str
    input_px: NonNegativeInt = 0  # 0 uses the model's input size and preprocessing
    tokens: Literal["patches", "pooled"] = "patches"

    @model_validator(mode="after")
    def _validate_tokens(self) -> Self:
        """Check that `library` can return the kind of embedding that `tokens` selects."""
        if self.tokens == "pooled" and self.library != "open_clip":
            raise ValueError(f"tokens=pooled requires library=open_clip, not library={self.library}")
        return self

    @property
    def name(self) -> str:
        """The name of this encoder in the metadata of an adapter file."""
        return f"{self.model} (pooled)" if self.tokens == "pooled" else self.model


class LocatedEncoderOptions(EncoderOptions):
    """An encoder whose files were resolved. `digest` identifies it, so the path in `model` cannot change a result."""

    model: Annotated[str, RESULT_NEUTRAL]
    digest: str  # of the files and of `tokens`


class TrainingOptions(Options):
    """The hyperparameters of `training.Trainer`."""

    epochs: NonNegativeInt = 50
    batch_size: PositiveInt = 8
    learning_rate: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.01
    clip_gradients: bool = True  # to a norm of 1
    optimiser: Literal["adamw", "muon"] = "adamw"
    schedule: Literal["constant", "linear"] = "constant"


class DenoisingOptions(TrainingOptions):
    """The hyperparameters of training with the diffusion loss."""

    dropout: float = Field(default=0.05, ge=0, le=1 / 3)  # probability of dropping the image, the text, and both
    noise_bias: PositiveFloat = 1.0  # timesteps follow Beta(noise_bias, 1), so a value above 1 favors high noise
    tint_noise: NonNegativeFloat = 0.0  # the standard deviation of the offset noise; see `training.sample_noise`


class SamplerOptions(Options):
    """The settings of inpainting. In diffusers' terms, `solver` is the scheduler and `denoise` is the strength."""

    solver: SchedulerName = "dpmpp_sde"
    steps: PositiveInt = 20
    guidance: NonNegativeFloat = 2.0
    adapter_weight: NonNegativeFloat = 0.8
    denoise: float = Field(default=1.0, gt=0, le=1)  # below 1, the initial image contains the pasted reference
    keep_ground: bool = False  # composite only the generated plant onto the original background
    mask_blur: NonNegativeFloat = 6.5  # the sigma of a Gaussian blur, in pixels at a resolution of 512
    negative_prompt: str = "blur, text, watermark, CGI, Unreal, Airbrushed, Digital"
    batch_size: Annotated[PositiveInt, RESULT_NEUTRAL] = 4  # at the native resolution; halved after out-of-memory
    guided_share: float = Field(default=1.0, ge=0, le=1)  # initial fraction of steps with guidance; others cost half
    smallest_canvas_px: NonNegativeInt = 0  # above 0, the resolution follows the site's size down to this minimum


class FastOptions(Options):
    """The values by which the fast sampler differs from the exact one."""

    use: bool = False
    trial_sites: int = Field(default=48, ge=2)
    # Seven evenly spaced steps of SD 1.5's schedule end at sigma 0.44, which blurs. Karras sigmas end at 0.029.
    solver: SchedulerName = "dpmpp_2m_sde_karras"
    steps: PositiveInt = 7
    guidance: NonNegativeFloat = 3.0  # compensates for fewer steps, which follow the reference less closely
    guided_share: float = Field(default=1.0, ge=0, le=1)  # lower values lose the species on the compact base
    smallest_canvas_px: int = Field(default=512, ge=256)  # SD 1.5 is trained for 512 px

    def apply_to_sampler(self, exact_options: SamplerOptions) -> SamplerOptions:
        """Return a copy of `exact_options` with the fast sampler's values."""
        return exact_options.model_copy(update=self.model_dump(exclude={"use", "trial_sites"}))


class BaseOptions(Options):
    """The base `model`, and the optional fine-tuning of its autoencoder and UNet."""

    model: str
    autoencoder: TrainingOptions = TrainingOptions(epochs=0)
    unet: DenoisingOptions = DenoisingOptions(epochs=0)


class AdapterOptions(DenoisingOptions):
    """The hyperparameters of adapter training, and the selection of its target and reference crops."""

    crop: Literal["inside", "around"] = "inside"
    reference: Literal["itself", "same_class"] = "itself"
    plain_ground: bool = False  # a uniform background in the targets, as `sampler.keep_ground` uses; also for the base
    most_crops: NonNegativeInt = 0  # above 0, the maximum crop count; the largest classes are subsampled first
    min_crop_px: NonNegativeInt = 0  # smaller crops are not trained on, unless their class has too few larger ones
