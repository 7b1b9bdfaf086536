"""Define, load and validate a run's settings. The defaults are the paper's, and a profile lists what differs."""

from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import yaml
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError

from weedrepro.analysis.image_quality import QualityOptions
from weedrepro.dataset.sources import AUTO_LEAVE_OUT, derive_source_names
from weedrepro.dataset.splits import SplitOptions
from weedrepro.detector.options import Hyperparameters
from weedrepro.errors import UserError, suggest_closest_name
from weedrepro.generator.options import AdapterOptions, BaseOptions, EncoderOptions, FastOptions, SamplerOptions
from weedrepro.synthesis.options import LabelOptions, OnlinePasteOptions, SiteOptions
from weedrepro.utils.io import load_yaml
from weedrepro.utils.options import RESULT_NEUTRAL, Names, Options, parse_list
from weedrepro.workflow.machine import ComputeOptions, has_gpu

PROFILES_DIRECTORY = Path(__file__).parent / "profiles"
# The settings that `Settings.is_papers_method` compares with the profile `paper`.
METHOD_SETTINGS = {
    "classes",
    "photos",
    "split",
    "leave_out",
    "base",
    "adapter",
    "sites",
    "sampler",
    "blend_over",
    "labels",
    "detector",
}
LIST_SETTINGS = ("arms", "crops", "data_shares", "leave_out")  # those that `key+=value` can extend
UNION_MEMBER_LABELS = ("constrained-int", "literal['auto']")  # pydantic puts these into the location of an error
PAPER_ENCODERS = ("clip", "bioclip")

Fraction = Annotated[float, Field(gt=0, lt=1)]
# YAML's spellings of null mean an empty name.
OptionalClassName = Annotated[str, BeforeValidator(lambda name: "" if name in ("null", "~") else name)]


class ImageSettings(Options):
    """The `photos` settings: the working resolution, and the size of the simulated data set."""

    long_side_px: Annotated[int, Field(ge=64)] | Literal["auto"] = 1024
    plant_px: int = Field(default=36, ge=16)  # with `auto`, the size of a plant that spans a tenth of its image
    simulated: PositiveInt = 320  # the number of images


class EncoderSettings(EncoderOptions):
    """An entry of `encoders`: an image encoder, and the adapter weights that training starts from."""

    adapter: str
    kb_per_crop: Annotated[PositiveInt, RESULT_NEUTRAL] = 658  # of image embeddings, for --dry-run; ViT-H/14's

    @property
    def options(self) -> EncoderOptions:
        """The settings that define the encoder itself."""
        return EncoderOptions(**self.model_dump(exclude={"adapter", "kb_per_crop"}))


class FreshPasteSettings(OnlinePasteOptions):
    """The `fresh_paste` settings, for online copy-paste."""

    plain_ending: bool = True  # the final epochs, without mosaics, paste fewer instances and swap no background
    backgrounds: str = ""  # a directory of weed-free images

    @property
    def composing(self) -> OnlinePasteOptions:
        """The settings that apply to the augmentation of one image."""
        return OnlinePasteOptions(**self.model_dump(include=set(OnlinePasteOptions.model_fields)))


class DetectorSettings(Hyperparameters):
    """The `detector` settings: the training hyperparameters, and the initial weights `start`."""

    imgsz: Annotated[int, Field(ge=64, multiple_of=32)] | Literal["auto"] = 1024  # type: ignore[assignment]
    start: str


class Settings(Options):
    """All settings of a run."""

    profile: str
    data: Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
    seed: int = 0
    replications: PositiveInt = 3
    gain_that_matters: PositiveFloat = 1.26  # the minimum effect size in points of mAP@50:95; the paper's gain
    arms: Names = Field(min_length=1)
    table: Names = ()  # arms that the tables list even if they are not run; by default, the profile's
    rehearse: bool = True
    classes: dict[str, OptionalClassName] = {}  # renames classes; an empty name drops the class
    leave_out: Names = ()  # `load_settings` defaults it to `auto`, which a run then records
    crops: Names = ()  # classes that are not weeds; by default, those of `leave_out`
    keep: Names = ()  # jobs whose stored results are reused even if their code has changed
    photos: ImageSettings = ImageSettings()
    split: SplitOptions = SplitOptions()
    base: BaseOptions
    encoders: dict[str, EncoderSettings]
    adapter: AdapterOptions = AdapterOptions()
    sites: SiteOptions = SiteOptions()
    sampler: SamplerOptions = SamplerOptions()
    fast: FastOptions = FastOptions()
    blend_over: Literal["square", "mask"] = "square"
    labels: LabelOptions = LabelOptions()
    fresh_paste: FreshPasteSettings = FreshPasteSettings()
    detector: DetectorSettings
    data_shares: Annotated[tuple[Fraction, ...], BeforeValidator(parse_list)] = ()  # of the training images
    quality: QualityOptions
    compute: ComputeOptions = ComputeOptions()

    @property
    def synthetic_arms(self) -> dict[str, str]:
        """The encoder name of each synthetic arm."""
        return {arm: arm.removeprefix("synthetic_") for arm in self.arms if arm.startswith("synthetic_")}

    @property
    def planned_sampler(self) -> SamplerOptions:
        """The sampler settings, with the `fast` settings applied if `fast.use` is set."""
        return self.fast.apply_to_sampler(self.sampler) if self.fast.use else self.sampler

    @property
    def data_name(self) -> str:
        """The data set's name in run directories and figures."""
        return "+".join(derive_source_names(self.data))

    @property
    def is_papers_method(self) -> bool:
        """Whether every setting that affects a score is as in the profile `paper`. A model's directory is ignored."""
        encoder_names = [name for name in self.synthetic_arms.values() if name in PAPER_ENCODERS]
        return _extract_method(self, encoder_names) == _extract_method(load_settings("paper"), encoder_names)


def _extract_method(settings: Settings, encoder_names: Sequence[str]) -> dict[str, Any]:
    """Return the `settings` that affect a score, including those of `encoder_names`, with models by base name."""
    method = settings.model_dump(include=METHOD_SETTINGS, exclude={"sampler": {"batch_size"}})
    method["leave_out"] = set(settings.leave_out) - {AUTO_LEAVE_OUT}  # the paper's data have no crop class
    method["base"]["model"] = Path(settings.base.model).name
    method["detector"]["start"] = Path(settings.detector.start).name
    method["fast"] = settings.fast.use
    method["encoders"] = {
        name: (Path(encoder.model).name, Path(encoder.adapter).name, encoder.tokens, encoder.input_px)
        for name, encoder in settings.encoders.items()
        if name in encoder_names
    }
    return method


def _merge_dicts(base: dict[str, Any], updates: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `updates` applied. Nested dicts are merged, and any other value is replaced."""
    merged = base | updates
    for key, value in updates.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge_dicts(base[key], value)
    return merged


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse `text`, and name `origin` in any error. Scalars stay strings until pydantic converts them."""
    try:
        return load_yaml(text)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from error


def _read_profile(profile: str, built_in_only: bool = False) -> dict[str, Any]:
    """Return the values of `profile`, a built-in name or a path, merged onto the built-in profile that it extends."""
    built_in_paths = {path.stem: path for path in sorted(PROFILES_DIRECTORY.glob("*.yaml"))}
    path = built_in_paths.get(profile, Path(profile))
    if not path.is_file() or (built_in_only and profile not in built_in_paths):
        raise UserError(f"There is no profile '{profile}'. {suggest_closest_name(profile, list(built_in_paths))}")
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. It could start with the line `extends: cpu`.")
    inherited = _read_profile(str(values.pop("extends")), built_in_only=True) if "extends" in values else {}
    return _merge_dicts(inherited, values) | {"profile": path.stem}


def _apply_override(values: dict[str, Any], override: str) -> dict[str, Any]:
    """Return `values` with `override` applied: `key=value` sets a value, and `key+=value` extends a list."""
    key, separator, text = override.partition("=")
    if not separator:
        raise UserError(f"--set takes key=value, as in detector.epochs=20, not '{override}'.")
    value: Any = _parse_yaml(text, override) if text.startswith("[") else text
    key = key.strip()
    if key.endswith("+"):
        key = key.removesuffix("+").strip()
        if key not in LIST_SETTINGS:
            raise UserError(f"'{override}': only {', '.join(LIST_SETTINGS)} can be added to.")
        value = [*cast(list, parse_list(values.get(key, []))), *cast(list, parse_list(value))]
    max_splits = 1 if key.startswith("classes.") else -1  # a class name may contain a dot, as in "Amaranthus sp."
    for name in reversed(key.split(".", max_splits)):
        value = {name: value}
    return _merge_dicts(values, value)


def _list_setting_keys(model: type[Options], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every field of `model` and of its nested groups, after `prefix`."""
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            yield from _list_setting_keys(field.annotation, f"{prefix}{name}.")


def _describe_validation_error(error: ValidationError) -> Iterator[str]:
    """Yield a message for each unknown, missing or invalid setting in `error`."""
    known_keys = [*_list_setting_keys(Settings), *_list_setting_keys(EncoderSettings, "encoders.NAME.")]
    for issue in error.errors():
        key = ".".join(str(part) for part in issue["loc"] if part not in UNION_MEMBER_LABELS)
        if issue["type"] == "extra_forbidden":
            yield f"There is no setting {key}. {suggest_closest_name(key, known_keys)}"
        elif issue["type"] == "missing":
            yield f"{key}: {issue['msg']}."
        else:
            yield f"{key}: {issue['msg']}, not {issue['input']!r}."


def validate_settings(values: dict[str, Any], origin: str) -> Settings:
    """Return `values` as `Settings`, or raise a `UserError` that names `origin` and each invalid key."""
    try:
        settings = Settings(**values)
    except ValidationError as error:
        raise UserError("\n  ".join([f"In the settings of {origin}:", *_describe_validation_error(error)])) from None
    for encoder in [*settings.synthetic_arms.values(), settings.quality.probe]:
        if encoder not in settings.encoders:
            suggestion = suggest_closest_name(encoder, list(settings.encoders))
            raise UserError(f"{origin} has no encoder '{encoder}'. {suggestion}")
    return settings


def update_settings(settings: Settings, updates: dict[str, Any]) -> Settings:
    """Return a validated copy of `settings` with the nested dict `updates` merged in."""
    return validate_settings(_merge_dicts(settings.model_dump(), updates), f"the profile {settings.profile}")


def apply_overrides(settings: Settings, overrides: Sequence[str]) -> Settings:
    """Return a validated copy of `settings` with `overrides`, in the syntax of `--set`, applied in order."""
    return update_settings(settings, reduce(_apply_override, overrides, settings.model_dump(mode="json")))


def select_default_profile(data: str | Sequence[str] | None) -> str:
    """Return `demo` if `data` is empty or simulated, and otherwise `gpu` or `cpu` to match this machine."""
    if not data or data in ("simulated", ["simulated"]):
        return "demo"
    return "gpu" if has_gpu() else "cpu"


def load_settings(
    profile: str | None = None, data: str | Sequence[str] | None = None, overrides: Sequence[str] = ()
) -> Settings:
    """Return the settings of `profile`, a built-in name or a YAML path, with `data` and `overrides` applied."""
    profile = profile or select_default_profile(data)
    values = _read_profile(profile)
    if data:
        values["data"] = data
    values.setdefault("table", values.get("arms", ()))
    values.setdefault("leave_out", [AUTO_LEAVE_OUT])
    return validate_settings(reduce(_apply_override, overrides, values), f"the profile {profile}")
