"""Text helpers for the daemon and the commands. This module imports nothing, so that commands start quickly."""


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, so that it cannot control a terminal or forge a line of output."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
