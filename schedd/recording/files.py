"""The recording file format: gzip-compressed lines, the format version first and then `CHECKSUM TYPE JSON`.

Each file is self-contained and append-only, so a crash or a full disk corrupts at most its last entry.
"""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from schedd import __version__
from schedd.model.codec import EncodedJson, encode_json
from schedd.policy.context import PlanInputs
from schedd.recording.deltas import RecordingEntry, diff_inputs

FORMAT_VERSION = 1
RECORDING_DIRECTORY_NAME = "replay"
MAX_LINE_BYTES = 256 << 20
MAX_CONTENT_BYTES = 4 << 30

_MAGIC = b"schedd recording "
_FILE_NAME_PATTERN = re.compile(r"(\d{1,18})\.gz", re.ASCII)


class RecordingError(Exception):
    """A recording cannot be found or read. The message is shown to the admin."""


class FileHeader(NamedTuple):
    """The first entry of a file."""

    run_number: int
    """Identifies the daemon process that wrote the file. Later processes have higher numbers."""
    schedd_version: str = __version__


class PlanHeader(NamedTuple):
    """The entry that completes a plan's inputs."""

    iteration: int
    round_number: int
    """From 1. An iteration plans again after a start fails."""
    now: int
    active_count: int
    pending_count: int
    dialect: str = ""

    @classmethod
    def from_inputs(cls, inputs: PlanInputs, iteration: int, round_number: int = 1, dialect: str = "") -> PlanHeader:
        snapshot = inputs.snapshot
        return cls(iteration, round_number, inputs.now, len(snapshot.active), len(snapshot.pending), dialect)


class RecordingEncoder:
    def __init__(self, run_number: int) -> None:
        self._compressor = zlib.compressobj(level=1, wbits=31)
        self._header_bytes = self._compressor.compress(
            b"%b%d\n%b" % (_MAGIC, FORMAT_VERSION, _encode_line("origin", FileHeader(run_number)))
        )

    def encode_entries(self, entries: Iterable[RecordingEntry]) -> bytes:
        """Return the compressed bytes of `entries`, flushed so that they can be read without any later bytes."""
        blocks = [self._header_bytes, *(self._compressor.compress(_encode_line(*entry)) for entry in entries)]
        self._header_bytes = b""
        return b"".join([*blocks, self._compressor.flush(zlib.Z_SYNC_FLUSH)])


def _encode_line(entry_type: str, data: object) -> bytes:
    body = f"{entry_type} {data if isinstance(data, EncodedJson) else encode_json(data)}\n".encode()
    return b"%08x %b" % (zlib.crc32(body), body)


def encode_recording(inputs: PlanInputs, iteration: int) -> bytes:
    """Return a complete recording that contains only `inputs`."""
    return RecordingEncoder(0).encode_entries(
        [*diff_inputs(None, inputs), ("moment", PlanHeader.from_inputs(inputs, iteration))]
    )


def format_file_name(number: int) -> str:
    return f"{number:08}.gz"


def list_numbered_files(directory: Path) -> dict[int, Path]:
    """Return the recording files in `directory` by file number, oldest first."""
    matches = (_FILE_NAME_PATTERN.fullmatch(path.name) for path in directory.iterdir())
    return dict(sorted((int(match[1]), directory / match[0]) for match in matches if match))


def read_entries(source: Path | bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the type and JSON of each entry in `source`. Truncation is no error: the daemon may be writing."""
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            yield from _parse_entries(file)
    except EOFError:
        return
    except (gzip.BadGzipFile, zlib.error) as error:
        raise RecordingError(f"{describe_source(source)} is damaged or is not a recording: {error}") from None
    except OSError as error:
        raise RecordingError(f"cannot read {describe_source(source)}: {error.strerror}") from None
    except ValueError as error:
        raise RecordingError(f"{describe_source(source)} {error}") from None


def describe_source(source: Path | bytes) -> str:
    return str(source) if isinstance(source, Path) else "the daemon's response"


def _parse_entries(file: BinaryIO) -> Iterator[tuple[str, bytes]]:
    with gzip.open(file) as lines:
        first_line = lines.readline(len(_MAGIC) + 10)
        if first_line and not first_line.startswith(_MAGIC):
            raise ValueError("is not a schedd recording")
        if first_line and (version := first_line.removeprefix(_MAGIC).strip().decode("latin-1")) != str(FORMAT_VERSION):
            raise ValueError(
                f"is a recording of format {version}, and this schedd reads only format {FORMAT_VERSION}: "
                "replay it with the version that wrote it"
            )
        while line := lines.readline(MAX_LINE_BYTES):
            if len(line) == MAX_LINE_BYTES or lines.tell() > MAX_CONTENT_BYTES:
                raise ValueError(
                    f"decompresses to more than {MAX_LINE_BYTES >> 20} MiB per line or {MAX_CONTENT_BYTES >> 30} GiB"
                )
            if line[:9] != b"%08x " % zlib.crc32(body := line[9:]):
                raise ValueError("is damaged: an entry does not match its checksum")
            entry_type, _, data = body.partition(b" ")
            yield entry_type.decode("latin-1"), data
