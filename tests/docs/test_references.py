"""The reference pages list every command, setting, public name, event, field and method."""

import dataclasses
import inspect
import json
import re

import pytest

import sendbook
from sendbook import Channel, Message, Outcome, OutcomeKind, Promises, Status, events
from sendbook.channels import Breaker, ReceiptRequest, Retry
from sendbook.channels.guard import GuardedChannel
from sendbook.channels.http import HttpChannel, HttpResponse
from sendbook.channels.settings import Settings
from sendbook.cli import COMMANDS
from sendbook.config import AlertSettings, CheckpointSettings, Config, WorkerSettings
from sendbook.keywords import Filters, NotificationFields, ReceiptFields
from sendbook.ledger.domain import lifecycle
from sendbook.ledger.store.schema import CURRENT_FORMAT
from sendbook.projections.queries.search import SearchQuery
from tests.docs.pages import parse_table_rows, read_page, read_section


def find_undocumented_names(names, page_name):
    text = read_page(page_name)
    return [name for name in names if not re.search(rf"[`.]{re.escape(name)}(?![\w-])", text)]


def list_public_names(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def list_documented_members(heading):
    """Return the member names in the first column of the tables under `heading` in the channel API."""
    rows = parse_table_rows(read_section("channel-api.md", heading))
    return {name for row in rows for name in re.findall(r"`(?:async |Outcome\.)?(\w+)[`(]", row[0])}


def parse_documented_defaults(section):
    """Return the second column of the field table in `section`, by field name."""
    return {name: row[1] for row in parse_table_rows(section) for name in re.findall(r"`(\w+)`", row[0])}


def format_default(field):
    if field.is_required():
        return "required"
    return f"`{json.dumps(field.default) if isinstance(field.default, str) else field.default}`"


def format_call(name, function):
    """Return `name` followed by the parameters of `function`, without `self` and annotations."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{'async ' if inspect.iscoroutinefunction(function) else ''}{name}{inspect.Signature(parameters)}"


def test_cli_page_lists_every_command():
    assert find_undocumented_names([name for group in COMMANDS.values() for name in group], "cli.md") == []


def test_configuration_page_lists_every_setting():
    models = (Config, WorkerSettings, AlertSettings, CheckpointSettings, Channel, Retry, Breaker)
    assert find_undocumented_names([name for model in models for name in model.model_fields], "configuration.md") == []


def test_python_page_lists_every_export_method_and_notification_field():
    names = [*sendbook.__all__, *list_public_names(sendbook.Ledger), *sendbook.Notification.model_fields]
    assert find_undocumented_names(names, "python.md") == []


def test_keyword_typed_dicts_match_their_models():
    models = {NotificationFields: sendbook.Notification, ReceiptFields: sendbook.Receipt, Filters: SearchQuery}
    for keywords, model in models.items():
        assert keywords.__annotations__.keys() == model.model_fields.keys()


def test_lifecycle_diagram_matches_transition_table():
    assert f"```mermaid\n{lifecycle.render_diagram()}\n```" in read_page("lifecycle.md")


def test_lifecycle_page_lists_every_status_outcome_and_delivery_event():
    first_cells = " ".join(row[0] for row in parse_table_rows(read_page("lifecycle.md")))
    event_types = set(lifecycle.EVIDENCE_EVENT_TYPES).union(*lifecycle.TRANSITIONS.values())
    assert [name for name in (*Status, *OutcomeKind, *event_types) if f"`{name}`" not in first_cells] == []


def test_events_page_has_one_section_for_each_exported_event():
    exported_types = [getattr(events, name).type for name in events.__all__ if name != "Event"]
    assert sorted(re.findall(r"(?m)^### `(.*)`$", read_page("events.md"))) == sorted(exported_types)


@pytest.mark.parametrize("class_name", [name for name in events.__all__ if name != "Event"])
def test_event_section_gives_class_stream_fields_and_defaults(class_name):
    event_class = getattr(events, class_name)
    section = read_section("events.md", f"`{event_class.type}`")
    assert re.match(rf"\n`{class_name}`, in an? [a-z, ]+ stream", section)
    documented_defaults = parse_documented_defaults(read_section("events.md", "Events") + section)
    assert documented_defaults == {name: format_default(field) for name, field in event_class.model_fields.items()}


@pytest.mark.parametrize(
    ("heading", "expected_members"),
    [
        ("Channel", list_public_names(Channel) - list_public_names(Settings)),
        ("GuardedChannel", list_public_names(GuardedChannel) - list_public_names(HttpChannel)),
        ("HttpResponse", list_public_names(HttpResponse)),
        ("Message", {field.name for field in dataclasses.fields(Message)}),
        ("Outcome", list_public_names(Outcome)),
        ("Promises", set(Promises._fields)),
        ("ReceiptRequest", list_public_names(ReceiptRequest)),
    ],
    ids=lambda value: value if isinstance(value, str) else "members",
)
def test_channel_api_lists_every_member(heading, expected_members):
    assert list_documented_members(heading) == expected_members


@pytest.mark.parametrize("cls", [Channel, GuardedChannel, HttpResponse, Outcome])
def test_channel_api_signatures_match_source(cls):
    section = read_section("channel-api.md", cls.__name__).replace("`Outcome.", "`")
    section = re.sub(r": (?:str \\\| None|[A-Z]\w+)(?=[,)])", "", section)  # Remove the parameters' annotations.
    members = {name: getattr(cls, name) for name in list_documented_members(cls.__name__)}
    calls = [format_call(name, member) for name, member in members.items() if inspect.isroutine(member)]
    assert calls
    assert [call for call in calls if f"`{call}`" not in section] == []


def test_docs_state_current_ledger_format():
    assert f"The current ledger format is {CURRENT_FORMAT}." in read_page("backup.md")
    assert f"which is currently {CURRENT_FORMAT}." in read_section("production.md", "Upgrading")
