"""The pydantic base class and the field types that every group of settings uses."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict

# Marks a field that cannot change a result, as in `label: Annotated[str, RESULT_NEUTRAL]`. Such a field is in no
# fingerprint and creates no variant, so a job must not write its value into a result.
RESULT_NEUTRAL = "result-neutral"


def parse_list(value: object) -> object:
    """Convert a comma-separated string or a list to a list of unique strings. Return any other `value` unchanged."""
    if isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, list):
        return list(dict.fromkeys(map(str, value)))
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(parse_list)]


class Options(BaseModel):
    """An immutable group of settings that is validated on creation and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    def dump_result_settings(self, **dump_arguments: Any) -> dict[str, Any]:
        """Return `model_dump(**dump_arguments)` without the `RESULT_NEUTRAL` fields, at any depth."""
        return self.select_result_settings(self.model_dump(**dump_arguments))

    @classmethod
    def select_result_settings(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, a dump of this class, without the `RESULT_NEUTRAL` fields. Unknown keys are kept."""
        fields = cls.model_fields
        return {
            name: _select_nested_settings(fields[name].annotation, value) if name in fields else value
            for name, value in values.items()
            if name not in fields or RESULT_NEUTRAL not in fields[name].metadata
        }


def _select_nested_settings(annotation: Any, value: Any) -> Any:
    """Apply `select_result_settings` to `value` if `annotation` is an `Options` class or a dict of them."""
    if not isinstance(value, dict):
        return value
    if get_origin(annotation) is dict:
        return {key: _select_nested_settings(get_args(annotation)[1], item) for key, item in value.items()}
    if isinstance(annotation, type) and issubclass(annotation, Options):
        return annotation.select_result_settings(value)
    return value
