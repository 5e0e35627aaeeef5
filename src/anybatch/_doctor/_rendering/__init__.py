"""Turns a report's contents into text and HTML. `Report` calls this package, which does not know `Report`.

_contents  `ReportContents`, the data to show
_text      plain text
_html      the page, from the template in `page/`
_previews  the samples, thumbnails and batches that the page shows
_charts    the coordinates of its charts
"""

from anybatch._doctor._rendering._contents import ReportContents
from anybatch._doctor._rendering._html import render_html
from anybatch._doctor._rendering._previews import Previews
from anybatch._doctor._rendering._text import format_costs, render_text

__all__ = ["Previews", "ReportContents", "format_costs", "render_html", "render_text"]
