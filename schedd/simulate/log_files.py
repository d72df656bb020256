"""Open job log files and detect their format."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from schedd.pbs.torque.node_spec import NodeNames
from schedd.simulate.accounting import AccountingReader
from schedd.simulate.records import JobLog, SimulationInputError
from schedd.simulate.swf import SwfReader

MAX_LINE_LENGTH = 16 << 20
"""An accounting record lists every core of its job."""
_FORMAT_DETECTION_LINE_COUNT = 1000
_GZIP_MAGIC = b"\x1f\x8b"


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each non-blank line of `path` with its `file:line` location. `path` may be gzipped or a pipe."""
    try:
        with path.open("rb") as raw_file:
            binary = gzip.GzipFile(fileobj=raw_file) if raw_file.peek(2).startswith(_GZIP_MAGIC) else raw_file
            with io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace") as text:
                for line_number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH), ""), 1):
                    if line_number == 1 and "\0" in line:
                        raise SimulationInputError(
                            f"{path} is not a job log or a list of nodes: it is binary or UTF-16"
                        )
                    if len(line) == MAX_LINE_LENGTH:
                        raise SimulationInputError(f"{path}:{line_number}: the line is longer than the limit of 16 MiB")
                    if line := line.strip():
                        yield line, f"{path}:{line_number}"
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise SimulationInputError(f"{path}: the gzip file is corrupt or truncated") from None
    except OSError as error:
        raise SimulationInputError(f"{path}: {error.strerror}") from None


def read_log(paths: Sequence[Path], node_names: NodeNames | None = None) -> JobLog:
    """Read one SWF file, or any number of accounting logs, from `paths`. A directory stands for the files in it."""
    log = JobLog()
    swf, accounting = SwfReader(log), AccountingReader(log, node_names or NodeNames())
    reader: SwfReader | AccountingReader = accounting
    files = [file for path in paths for file in _list_log_files(path)]
    for file in files:
        lines = read_lines(file)
        first_lines = list(islice(lines, _FORMAT_DETECTION_LINE_COUNT))
        if any(swf.can_parse(line) for line, _ in first_lines):
            if len(files) > 1:
                raise SimulationInputError(f"{file} is an SWF log, which cannot be combined with other files")
            reader = swf
        # A server leaves an empty file for a day on which nothing happened.
        elif (first_lines or len(files) == 1) and not any(accounting.can_parse(line) for line, _ in first_lines):
            raise SimulationInputError(
                f"{file} is not a job log: it has neither the lines of 18 numbers of the Standard Workload "
                "Format nor the accounting records of TORQUE or OpenPBS"
            )
        for line, location in chain(first_lines, lines):
            reader.read_line(line, location)
    reader.finalize_log()
    return log


def _list_log_files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = sorted(entry for entry in path.iterdir() if entry.is_file() and not entry.name.startswith("."))
    except OSError as error:
        raise SimulationInputError(f"{path}: {error.strerror}") from None
    if not files:
        raise SimulationInputError(f"{path} contains no job log: the directory is empty")
    return files
