"""The template environment, the stylesheet and the HTML components of pages. All text is escaped."""

from collections.abc import Iterable, Sequence
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

STYLESHEET = (files(__package__) / "static" / "style.css").read_text(encoding="utf-8")

templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or as an integer from 100 up."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 3):.3g}"


templates.filters["number"] = format_number


def render_macro(name: str, **arguments: object) -> Markup:
    """Call the macro `name` of components.html."""
    return Markup(getattr(templates.get_template("components.html").module, name)(**arguments))


def render_card(title: str, *body: str, note: str = "") -> Markup:
    return render_macro("card", title=title, note=note, caller=lambda: Markup().join(body))


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    """Render a table in which each of `rows` is a label followed by numbers."""
    return render_macro("number_table", header=header, rows=rows)


def render_columns(*cards: Markup) -> Markup:
    """Render `cards` side by side if the page is wide enough."""
    return Markup('<div class="columns">{}</div>').format(Markup().join(cards))


def render_standalone_page(title: str, *blocks: Markup, subtitle: str = "") -> str:
    """Render an HTML document that references no other file."""
    template = templates.get_template("standalone.html")
    return template.render(title=title, subtitle=subtitle, blocks=blocks, stylesheet=Markup(STYLESHEET))
