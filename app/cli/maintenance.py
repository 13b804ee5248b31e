"""The `rebuild`, `migrate`, `copy` and `mark-restored` commands."""

from typing import Annotated

import typer

from sendbook.cli import context, output, parameters
from sendbook.cli.common_options import options
from sendbook.cli.output import pluralize
from sendbook.commands.migrate import format_grant_step, migrate_database


def rebuild_views(
    view: Annotated[str | None, typer.Argument(metavar="[VIEW]", help="By default, all and the schedule.")] = None,
) -> None:
    """Replay the log into new views. It is safe while workers run, and sends nothing."""
    with context.open_ledger("settings") as ledger, output.track_progress("Replaying") as on_progress:
        result = ledger.rebuild(view, progress=on_progress)
    output.print_result(result, f"Rebuilt from {pluralize(result.events, 'event')}: {', '.join(result.views)}.")


def migrate_ledger() -> None:
    """Create a ledger, or bring one up to this release's format."""
    result, key_names = migrate_database(options.db)
    if result.from_format == result.to_format:
        message = f"The ledger already has format {result.to_format}."
    elif result.from_format:
        message = f"Migrated from format {result.from_format} to {result.to_format}."
    else:
        message = "Created the ledger."
    steps = [format_grant_step(key_names)] if key_names else []
    output.print_result({**result._asdict(), "keys_without_channels": key_names}, message, *steps)


def copy_ledger(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A new SQLite file, or a postgresql:// address.")],
    move: Annotated[
        bool, typer.Option("--move", help="Stop this ledger permanently, so that the copy can send no duplicates.")
    ] = False,
    actor: parameters.Actor = None,
) -> None:
    """Back up the ledger while it runs, or move it to another database."""
    with context.open_ledger() as ledger, output.track_progress("Copying") as on_progress:
        result = ledger.copy(target, move=move, actor=actor, progress=on_progress)
    if move:
        advice = ["The original can no longer send. Use the copy everywhere, and run `sendbook resume '*'` on it."]
    else:
        advice = [
            "Its open work is marked as possibly sent by the original. To move a ledger, use --move.",
            "To send from it, stop the original's workers, and then run `sendbook resume '*'` on the copy.",
        ]
    output.print_result(
        result,
        f"Copied {pluralize(result.events, 'event')} to {result.target}. Both have the Merkle root {result.root}",
        f"The copy is paused, with {pluralize(result.open_deliveries, 'open delivery', 'open deliveries')}.",
        *advice,
    )


def mark_restored(actor: parameters.Actor = None) -> None:
    """Pause a ledger that another tool restored, and mark its open work as possibly sent."""
    with context.open_ledger() as ledger:
        result = ledger.mark_restored(actor=actor)
    deliveries = pluralize(result.deliveries, "delivery", "deliveries")
    output.print_result(
        result,
        f"Marked {deliveries} and {pluralize(result.inbox_rows, 'inbox row')} as possibly sent by the original.",
        "The ledger is paused. To send from it, run `sendbook resume '*'`.",
    )
