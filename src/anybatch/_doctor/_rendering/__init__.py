"""_rendering."""

from anybatch._doctor._rendering._contents import ReportContents
from anybatch._doctor._rendering._html import render_html
from anybatch._doctor._rendering._previews import Previews
from anybatch._doctor._rendering._text import format_table, render_text

__all__ = ["Previews", "ReportContents", "format_table", "render_html", "render_text"]
