"""The value of `hostlist` or `excludenodes`: host names and ranges, as in `n1:n3+gpu[01-04,07]`."""

import re

MAX_HOST_COUNT = 1 << 16

_ENTRY_PATTERN = re.compile(r"(?:[^\s,:+&|\[]|\[[^\]]*\]?)+")
_NAME_PATTERN = re.compile(r"([\w.-]*)(?:\[([\d,-]+)\]([\w.-]*))?", re.ASCII)
_RANGE_PATTERN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)


def parse_host_list(resource: str, text: str) -> frozenset[str]:
    """Raise ValueError, naming `resource`, if `text` is malformed or lists too many hosts."""
    hosts: list[str] = []
    for entry in _ENTRY_PATTERN.findall(text):
        if (match := _NAME_PATTERN.fullmatch(entry)) is None:
            raise ValueError(f"{entry!r} in {resource} is not a host name or a range such as n[1-4]")
        prefix, ranges, suffix = match.groups()
        if ranges is None:
            hosts.append(prefix)
            continue
        for item in ranges.split(","):
            bounds = _RANGE_PATTERN.fullmatch(item)
            indexes = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else range(0)
            if not bounds or not indexes:
                raise ValueError(f"{item!r} in {resource} is not a number or an ascending range")
            if len(hosts) + len(indexes) > MAX_HOST_COUNT:
                raise ValueError(f"{resource} lists more than {MAX_HOST_COUNT} hosts")
            hosts += (f"{prefix}{index:0{len(bounds[1])}}{suffix}" for index in indexes)
    return frozenset(hosts)
