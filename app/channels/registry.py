"""Map the config file's channel type names to classes. An adapter is imported only when it is requested."""

from importlib import import_module
from importlib.metadata import entry_points
from typing import NamedTuple

from sendbook.channels.base import Channel
from sendbook.ledger.domain.errors import ConfigError, quote_value, suggest_closest_match

ENTRY_POINT_GROUP = "sendbook.channels"


class BuiltInChannel(NamedTuple):
    module: str
    class_name: str


BUILT_IN_CHANNELS = frozendict(
    {
        "webhook": BuiltInChannel("webhook", "Webhook"),
        "smtp": BuiltInChannel("email.smtp", "Smtp"),
        "ses": BuiltInChannel("email.ses", "Ses"),
        "postmark": BuiltInChannel("email.postmark", "Postmark"),
        "resend": BuiltInChannel("email.resend", "Resend"),
        "twilio": BuiltInChannel("sms.twilio", "Twilio"),
        "fcm": BuiltInChannel("push.fcm", "Fcm"),
        "webpush": BuiltInChannel("push.webpush", "WebPush"),
        "ntfy": BuiltInChannel("push.ntfy", "Ntfy"),
        "apprise": BuiltInChannel("chat.apprise", "Apprise"),
    }
)


def list_channel_types() -> list[str]:
    """Return the built-in type names, followed by those that other packages register."""
    return [*BUILT_IN_CHANNELS, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN_CHANNELS.keys())]


def get_channel_class(type_name: str) -> type[Channel]:
    """Import and return the class for `type_name`. Raise ConfigError if it is unknown or cannot be imported."""
    channel_class = _load_built_in(type_name) if type_name in BUILT_IN_CHANNELS else _load_entry_point(type_name)
    if not (isinstance(channel_class, type) and issubclass(channel_class, Channel)):
        raise ConfigError(f"channel type {quote_value(type_name)} is not a subclass of sendbook.channels.Channel.")
    return channel_class


def _load_built_in(type_name: str) -> object:
    module, class_name = BUILT_IN_CHANNELS[type_name]
    try:
        return getattr(import_module(f"sendbook.channels.{module}"), class_name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f'channel type "{type_name}" needs the module {error.name}, which is not installed. '
            f'In a clone of Sendbook, run: pip install ".[{type_name}]"'
        ) from error


def _load_entry_point(type_name: str) -> object:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=type_name):
        try:
            return entry_point.load()
        except Exception as error:
            cause = f"{type(error).__name__} {quote_value(str(error))}"
            message = f'channel type "{type_name}" could not be loaded from {entry_point.value}: {cause}.'
            raise ConfigError(message) from error
    type_names = list_channel_types()
    hint = suggest_closest_match(type_name, type_names) or f" The types are {', '.join(type_names)}."
    raise ConfigError(f"unknown channel type {quote_value(type_name)}.{hint}")
