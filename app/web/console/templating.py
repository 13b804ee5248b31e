"""The Jinja environment. All output is autoescaped, and no template marks a value as safe."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from sendbook.web.console import formatting, status_explanations

TEMPLATES = Environment(
    loader=PackageLoader("sendbook.web.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters.update(
    format_number="{:,}".format,
    format_count=formatting.format_count,
    format_relative_time=formatting.format_relative_time,
    format_duration=formatting.format_duration_label,
)
TEMPLATES.globals.update(
    status_badges=status_explanations.STATUS_BADGES,
    describe_status=status_explanations.describe_status,
    describe_cause=status_explanations.describe_cause,
)
