"""The `keygen`, `checkpoint`, `verify`, `prove` and `check-proof` commands."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import sendbook
from sendbook.cli import context, output, parameters
from sendbook.cli.common_options import options
from sendbook.cli.output import pluralize
from sendbook.cli.parameters import build_option
from sendbook.config import load_config, read_config_without_channels
from sendbook.ledger.domain.errors import NotFound
from sendbook.ledger.proofs.key_files import get_public_key_path, read_adjacent_verifier
from sendbook.ledger.proofs.report import Verification
lazy from sendbook.client import open_output_file

_SigningKey = Annotated[str | None, build_option("The signing key. By default, sendbook.key.", "FILE")]
_PublicKey = Annotated[
    str | None,
    build_option("The public key, or its file. By default, sendbook.key.pub.", "KEY", "--public-key", "--key"),
]


def generate_signing_key(
    key: _SigningKey = None,
    name: Annotated[str, typer.Option(help="Who signs, such as example.com/sendbook.")] = "sendbook",
) -> None:
    """Make the key that signs checkpoints."""
    key_path = key or _get_configured_key_path()
    public_key = sendbook.keygen(key_path, name)
    public_key_path = str(get_public_key_path(key_path))
    result = {"key_file": key_path, "public_key_file": public_key_path, "public_key": public_key}
    output.print_result(result, public_key)
    advice = f"Keep it secret, and apart from the database. Give auditors {public_key_path}."
    output.print_stderr(f"Wrote {key_path}. {advice}")


def sign_checkpoint(
    key: _SigningKey = None,
    file: Annotated[str | None, build_option("Write it here.", "FILE", "--out", "--output", "-o")] = None,
    latest: Annotated[bool, typer.Option("--latest", help="Print the last one signed. Needs no key.")] = False,
) -> None:
    """Sign the log as it stands, and print a checkpoint to keep elsewhere."""
    with context.open_ledger("settings") as ledger:
        checkpoint = ledger.latest_checkpoint() if latest else ledger.checkpoint(key)
        if checkpoint is None:
            raise NotFound("no checkpoint has been signed yet. `sendbook checkpoint` signs one.")
        if file:
            with open_output_file(ledger, file) as output_file:
                output_file.write(checkpoint.note)
            output.print_result(checkpoint, f"Wrote a checkpoint of {pluralize(checkpoint.size, 'event')} to {file}.")
        elif options.json:
            output.print_json(checkpoint)
        else:
            _print_verbatim(checkpoint.note)


def verify_ledger(
    checkpoint: Annotated[str | None, build_option("Also prove that the log extends this one.", "FILE")] = None,
    public_key: _PublicKey = None,
) -> None:
    """Check the log, its content and the views. Exits with 1 if anything is wrong."""
    with context.open_ledger("settings") as ledger, output.track_progress("Verifying") as on_progress:
        report = ledger.verify(checkpoint, public_key=public_key, progress=on_progress)
    output.print_result(report, *_describe_verification(report, has_checkpoint=checkpoint is not None))
    if not report.ok:
        raise typer.Exit(1)


def _describe_verification(report: Verification, has_checkpoint: bool) -> Iterator[str]:
    events = pluralize(report.events, "event")
    if not report.ok:
        yield from map(str, report.problems)
        yield f"Verification failed: {pluralize(len(report.problems) + report.unlisted, 'problem')} in {events}."
        return
    yield f"Verified {events}, with their content, the views and the schedule. The Merkle root is {report.root}"
    if not has_checkpoint:
        yield "Not covered: a consistent rewrite of the log. Only --checkpoint, with one held elsewhere, can show that."
        return
    yield f"The log extends the checkpoint of {pluralize(report.checkpointed, 'event')}."
    if uncovered_count := report.events - report.checkpointed:
        yield f"Not covered: the {pluralize(uncovered_count, 'event')} after it, which could have been rewritten."


def write_proof(
    id: parameters.Id,
    file: Annotated[
        str | None, build_option("By default ID.proof.json, and - to print it.", "FILE", "--out", "--output", "-o")
    ] = None,
    content: Annotated[bool, typer.Option("--content", help="Also reveal its key, addresses and message.")] = False,
    tenant: parameters.Tenant = None,
    key: _SigningKey = None,
) -> None:
    """Write a file of evidence that a notification's events are in the log."""
    with context.open_ledger("settings") as ledger:
        proof = ledger.prove(id, tenant=tenant, content=content, key=key)
        proof_json = proof.model_dump_json(indent=None if options.json else 2, ensure_ascii=True) + "\n"
        if file == "-":
            _print_verbatim(proof_json)
            return
        file = file or f"{proof.id}.proof.json"
        with open_output_file(ledger, file) as output_file:
            output_file.write(proof_json)
    output.print_result(
        {"file": file, "id": proof.id, "events": len(proof.events), "statement": proof.statement},
        f"Wrote the proof of {pluralize(len(proof.events), 'event')} to {file}.",
        proof.statement,
    )


def check_proof(
    file: Annotated[str, typer.Argument(metavar="FILE", help="What `sendbook prove` wrote.")],
    public_key: _PublicKey = None,
) -> None:
    """Check a proof, with the public key and no database."""
    public_key = public_key or str(read_adjacent_verifier(_get_configured_key_path()))
    proof = sendbook.check_proof(Path(file), public_key)
    history = [f"{output.format_value(line.at)}  {line.text}" for line in proof.events]
    output.print_result(proof, f"The proof holds for {proof.id}.", *history)
    # A stored message is one line of JSON fields, followed by the body.
    fields_json, _, body = (proof.message or "{}").partition("\n")
    output.print_fields(
        {
            "Key": proof.key,
            "Content": None if fields_json == "{}" else fields_json,
            "Body": body or None,
            "Log": proof.origin,
            "Events in it": proof.size,
            "Signed by": proof.signed_by,
        }
    )
    output.print_text(proof.statement)


def _get_configured_key_path() -> str:
    config_path = context.find_config_path()
    config, _ = load_config(read_config_without_channels(config_path) if config_path else None, {})
    return config.checkpoints.key


def _print_verbatim(text: str) -> None:
    """Write `text` as UTF-8, bypassing the terminal's encoding and line endings, because signatures cover the bytes."""
    sys.stdout.buffer.write(text.encode())
