"""Prints results as a Markdown table, row by row."""


class MarkdownTable:
    def __init__(self, *headings):
        self.print_row(*headings)
        self.print_row(*["---"] * len(headings))

    def print_row(self, *cells):
        print("|", " | ".join("" if cell is None else str(cell) for cell in cells), "|", flush=True)


def format_milliseconds(seconds):
    return f"{seconds * 1000:,.{int(seconds < 0.1)}f} ms"


def format_megabytes(size):
    return f"{size >> 20:,} MB"


def format_ratio(larger, smaller):
    return f"{larger / smaller:.1f}x"
