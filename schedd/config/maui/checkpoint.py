"""Parse the job and reservation records of maui.ck. They resemble XML, but Maui escapes nothing."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_RECORD_START = re.compile(r"(?:JOB|RESERVATION)\s")
_HEADER = re.compile(r"[A-Za-z]+\s+\S+\s+\d+\s+<")
_RECORD = re.compile(r"(?:JOB|RESERVATION)\s+(\S+)\s+\d+\s+<(job|res)(\s.*)></\2>", re.DOTALL)
# Maui sorts attributes by name, so only these can follow the free text of Messages.
_MESSAGES = re.compile(r'\sMessages=".*?"(?=(?:\s+QOSReq="[^"]*")?(?:\s+(?:Req|S)\w+="[^"]*")*\s*\Z)', re.DOTALL)
_ATTRIBUTE = re.compile(r'\s+(\w+)="(.*?)"(?=\s+\w+="|\s*\Z)')


class CheckpointRecord(NamedTuple):
    element: str
    """`job` or `res`."""
    name: str
    attributes: dict[str, str]


def split_records(text: str) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each job and reservation record in `text`."""
    lines = [line.strip() for line in text.split("\n")]
    for index, line in enumerate(lines):
        if not _RECORD_START.match(line):
            continue
        end_index = index + 1
        while (
            'Messages="' in line
            and not lines[end_index - 1].endswith("</job>")
            and end_index < len(lines)
            and not _HEADER.match(lines[end_index])
        ):
            end_index += 1
        yield index + 1, "\n".join(lines[index:end_index])
        lines[index:end_index] = [""] * (end_index - index)


def parse_record(text: str) -> CheckpointRecord:
    """Parse one record from `split_records`, without its Messages. Raise ValueError if it is malformed."""
    if (match := _RECORD.fullmatch(text)) is None:
        raise ValueError("it is truncated or not in Maui 3's format")
    name, element, attribute_text = match.groups()
    attribute_text = _MESSAGES.sub("", attribute_text, count=1).rstrip()
    attributes, offset = {}, 0
    while offset < len(attribute_text):
        if (attribute := _ATTRIBUTE.match(attribute_text, offset)) is None:
            raise ValueError(f'{attribute_text[offset : offset + 40].strip()!r} is not NAME="VALUE"')
        attributes[attribute[1]], offset = attribute[2], attribute.end()
    return CheckpointRecord(element, name, attributes)
