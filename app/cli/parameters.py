"""Arguments and options that several commands share.

Typer derives an option's name from the parameter that it annotates, so renaming a parameter changes the interface.
"""

from typing import Annotated, Any

import typer

DEFAULT_PORT = 8025


def build_option(help: str, metavar: str = "TEXT", *names: str) -> Any:
    """Return an option that takes a value, and whose default is omitted from the help."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


Id = Annotated[str, typer.Argument(metavar="ID", help="A delivery's ID, or its notification's ID or key.")]
Tenant = Annotated[str | None, build_option("Only this tenant's.", "NAME")]
Channel = Annotated[str | None, build_option("Only on this channel.", "NAME")]
Category = Annotated[str | None, build_option("Only in this category.", "NAME")]
Cause = Annotated[str | None, build_option("Only those that ended for this cause.")]
Since = Annotated[str | None, build_option("Recorded at or after this time, as in 2027-01-31T09:00:00Z.", "TIME")]
Until = Annotated[str | None, build_option("Recorded before this time.", "TIME")]
AsOf = Annotated[str | None, build_option("Answer with what was known at this time.", "TIME")]
Actor = Annotated[str | None, build_option("Who is doing this. By default, your user name.", "NAME")]
Reason = Annotated[str | None, build_option("Why. It is kept in the history.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]
Limit = Annotated[
    int | None, typer.Option(min=0, max=10**9, help="At most this many. A table shows 100, and --json all.")
]
