"""Read a configuration file as text, with a size limit."""

from pathlib import Path

from schedd.config.diagnostics import ConfigError

MAX_FILE_BYTES = 16 << 20


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    if len(text) > max_bytes:
        raise ConfigError(f"{path}: the file is larger than the limit of {max_bytes >> 20} MiB")
    if "\0" in text:
        raise ConfigError(f"{path}: the file has NUL bytes, so it is binary or UTF-16: save it as UTF-8 text")
    return text
