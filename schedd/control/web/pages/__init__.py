"""The dashboard's pages. Like a query, a page handler runs off the event loop."""

from schedd.control.web.pages import job, nodes, overview, queue, timeline  # noqa: F401 (they register their pages)
from schedd.control.web.pages.layout import PAGES

__all__ = ["PAGES"]
