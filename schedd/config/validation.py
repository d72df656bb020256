"""Convert pydantic's validation errors to messages in TOML terms."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from schedd.config.settings import Config

type ErrorLocation = tuple[str | int, ...]


def find_closest_name(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    names_by_lowercase = {candidate.lower(): candidate for candidate in names}
    matches = get_close_matches(name[:100].lower(), names_by_lowercase, n=1, cutoff=cutoff)
    return names_by_lowercase[matches[0]] if matches else None


def format_location(location: ErrorLocation) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def find_section_class(annotation: Any) -> type[BaseModel] | None:
    """Return the model class in `annotation`, looking inside unions, dicts and tuples."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_section_class, get_args(annotation))), None)


def iterate_errors(error: ValidationError) -> Iterator[tuple[ErrorLocation, str]]:
    for details in error.errors(include_url=False):
        location = tuple(part for part in details["loc"] if part != "[key]")
        if details["type"] == "extra_forbidden":
            yield location, _format_unknown_key_error(location)
        elif details["type"] == "value_error":
            yield location, str(details["ctx"]["error"])
        elif details["type"] == "missing":
            yield location, "this key is required"
        else:
            expected = _TYPE_ERROR_MESSAGES.get(details["type"]) or details["msg"].removeprefix("Input ")
            yield location, f"{expected}, not {details['input']!r:.60}"


_TYPE_ERROR_MESSAGES = {
    "tuple_type": "should be a list such as [a, b]",
    "dict_type": "should be a table",
    "model_type": "should be a table",
}


def _format_unknown_key_error(location: ErrorLocation) -> str:
    section: type[BaseModel] = Config
    parts = iter(location[:-1])
    for part in parts:
        if isinstance(part, str):
            annotation = section.model_fields[part].annotation
            section = find_section_class(annotation) or section
            if get_origin(annotation) is dict:
                next(parts, None)
    name = str(location[-1])
    section_names = [
        section_name
        for section_name, field in Config.model_fields.items()
        if (other_section := find_section_class(field.annotation)) and name in other_section.model_fields
    ]
    hint = f" ({name} belongs in [{'] or ['.join(section_names)}])" if section_names else ""
    return f"no such setting; the nearest is {find_closest_name(name, section.model_fields, cutoff=0)}{hint}"
