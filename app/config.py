"""Loads and validates a ledger's settings, from a TOML file or a dict of the same shape."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError

from sendbook.channels.base import Channel
from sendbook.channels.settings import Breaker, PositiveDuration, Retry, Settings
from sendbook.commands.channel_policy import ChannelPolicies, ChannelPolicy
from sendbook.ledger.domain.addresses import normalize_address
from sendbook.ledger.domain.errors import (
    ConfigError,
    InvalidInput,
    format_validation_error,
    quote_value,
    suggest_closest_match,
)
from sendbook.ledger.domain.message import Message
from sendbook.ledger.domain.notification import Target
from sendbook.ledger.domain.outcome import clean_text
from sendbook.ledger.domain.times import Duration, to_ms
lazy from sendbook.channels.function import FunctionChannel
lazy from sendbook.channels.registry import get_channel_class

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
ChannelSource = Channel | Callable[[Message], Any]


def _validate_public_url(url: str) -> str:
    if not re.fullmatch(r"https?://[!-~]+", url):
        raise ValueError("must be a URL that starts with https:// or http://, in ASCII and with no spaces")
    return url.rstrip("/")


class WorkerSettings(Settings):
    lease: Annotated[Duration, Field(ge=timedelta(milliseconds=100))] = timedelta(seconds=30)


class AlertSettings(Settings):
    """Alerts are always recorded. With a `channel` they are also sent."""

    channel: str | None = None
    to: str | None = None
    window: Annotated[Duration, Field(ge=timedelta(minutes=1))] = timedelta(minutes=5)
    min_attempts: Annotated[int, Field(ge=1)] = 20
    max_lag: PositiveDuration = timedelta(minutes=10)


class CheckpointSettings(Settings):
    """With `every`, workers sign checkpoints with the key in the file `key`, and write a copy of each to `folder`."""

    every: PositiveDuration | None = None
    key: str = "sendbook.key"
    folder: str | None = None


class Config(Settings):
    """`public_url` is where providers and recipients reach `sendbook serve`. `allow_only` applies to every channel."""

    public_url: Annotated[str, AfterValidator(_validate_public_url)] | None = None
    allow_only: tuple[str, ...] | None = None
    retention: PositiveDuration | None = None
    projections: tuple[str, ...] = ()
    alerts: AlertSettings = Field(default_factory=AlertSettings)
    checkpoints: CheckpointSettings = Field(default_factory=CheckpointSettings)
    worker: WorkerSettings = Field(default_factory=WorkerSettings)
    channels: dict[str, dict[str, Any]] = Field(default_factory=dict, repr=False)


_TOML_LOCATIONS: frozendict[type[Settings], str] = frozendict(
    {
        Config: "above the first [table]",
        Channel: "in [channels.NAME]",
        Retry: "in [channels.NAME.retry]",
        Breaker: "in [channels.NAME.breaker]",
        WorkerSettings: "in [worker]",
        AlertSettings: "in [alerts]",
        CheckpointSettings: "in [checkpoints]",
    }
)
_ENVIRONMENT_PREFIX = "env:"
_MAX_ERROR_LENGTH = 900


def load_config(source: ConfigSource, overrides: Mapping[str, ChannelSource]) -> tuple[Config, dict[str, Channel]]:
    """Return the settings and the channels. A channel in `overrides` replaces the one of the same name in `source`."""
    try:
        config = _parse_config(source)
        channels = {
            name: _build_channel(name, table, config)
            for name, table in config.channels.items()
            if name not in overrides
        }
    except ConfigError as error:
        source_name = os.fspath(source) if isinstance(source, str | os.PathLike) else "config"
        raise ConfigError(f"{source_name}: {clean_text(error, _MAX_ERROR_LENGTH)}") from None
    channels |= {name: _to_channel(name, channel) for name, channel in overrides.items()}
    for name in channels:
        try:
            Target.parse({"channel": name})
        except InvalidInput as error:
            raise ConfigError(f"the name {quote_value(str(name))} can't be used for a {error}") from None
    return config, channels


def read_config_without_channels(path: str) -> dict[str, Any]:
    """Return the file's settings except its channels, for commands that send nothing and so need no secrets."""
    try:
        return _drop_key(_read_toml(Path(path)), "channels")
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _parse_config(source: ConfigSource) -> Config:
    raw_config = {} if source is None else source if isinstance(source, Mapping) else _read_toml(Path(source))
    # A channel's variables are resolved when it is built, so an overridden channel needs none.
    settings = _resolve_environment(_drop_key(raw_config, "channels"), "")
    return _validate_settings(Config, {**settings, "channels": _get_channel_tables(raw_config)}, "")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError("it is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not valid TOML: {error}.") from None


def _drop_key(table: Mapping[str, Any], excluded_key: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != excluded_key}


def _get_channel_tables(raw_config: Mapping[str, Any]) -> Mapping[str, Any]:
    tables: Mapping[str, Any] = raw_config.get("channels", {})
    is_well_formed = isinstance(tables, Mapping) and all(isinstance(table, Mapping) for table in tables.values())
    other_values = _drop_key(raw_config, "channels").values()
    has_misplaced_channel = any(isinstance(value, Mapping) and "type" in value for value in other_values)
    if has_misplaced_channel or not is_well_formed:
        raise ConfigError("each channel is a table with a name of your choice, as in [channels.orders].")
    return tables


def _resolve_environment(value: Any, key_prefix: str) -> Any:
    """Return a copy of `value` with each "env:NAME" replaced by that variable. Errors start with `key_prefix`."""
    if isinstance(value, Mapping):
        return {key: _resolve_environment(item, f"{key_prefix}{key}.") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_resolve_environment(item, key_prefix) for item in value]
    if isinstance(value, str) and value.startswith(_ENVIRONMENT_PREFIX):
        name = value.removeprefix(_ENVIRONMENT_PREFIX)
        # An empty variable counts as unset, because an empty secret would silently disable signing.
        if not (resolved := os.environ.get(name.strip())):
            raise ConfigError(f"{key_prefix.rstrip('.')}: the environment variable {quote_value(name)} is not set.")
        return resolved
    return value


def _validate_settings[S: Settings](model: type[S], table: Mapping[str, Any], error_prefix: str) -> S:
    try:
        return model.model_validate(table)
    except ValidationError as error:
        key_path = next((detail["loc"] for detail in error.errors() if detail["type"] == "extra_forbidden"), ())
        message = _describe_unknown_setting(model, *map(str, key_path)) if key_path else format_validation_error(error)
        raise ConfigError(error_prefix + message) from None


def _describe_unknown_setting(model: type[Settings], *key_path: str) -> str:
    """Return an error message that suggests a similar name, or else the table in which the setting belongs."""
    *table_names, name = key_path
    table_model: Any = model
    for table_name in table_names:
        field = getattr(table_model, "model_fields", {}).get(table_name)
        table_model = field and field.annotation
    hints = (f" It belongs {location}." for owner, location in _TOML_LOCATIONS.items() if name in owner.model_fields)
    suggestion = suggest_closest_match(name, getattr(table_model, "model_fields", ())) or next(hints, "")
    return f"unknown setting {quote_value('.'.join(key_path))}.{suggestion}"


def _build_channel(name: str, table: dict[str, Any], config: Config) -> Channel:
    table = _resolve_environment(table, f"channels.{name}.")
    if not isinstance(table.get("type"), str):
        raise ConfigError(f'[channels.{name}] needs a type, such as type = "webhook".')
    try:
        channel_class = get_channel_class(table["type"])
    except ConfigError as error:
        raise ConfigError(f"[channels.{name}] {error}") from None
    if config.public_url and "receipt_url" in channel_class.model_fields:
        table.setdefault("receipt_url", f"{config.public_url}/receipts/{name}")
    return _validate_settings(channel_class, _drop_key(table, "type"), f"[channels.{name}] ")


def _to_channel(name: str, source: ChannelSource) -> Channel:
    if isinstance(source, Channel):
        return source
    if isinstance(source, type) or not callable(source):
        raise ConfigError(f"channel {quote_value(name)} must be an instance of a Channel, or a function.")
    return FunctionChannel(function=source)


def get_group_channels(channels: Mapping[str, Channel], suppression_group: str | None) -> frozenset[str]:
    """Return the names of the channels in `suppression_group`, or none if it is None."""
    return frozenset(
        name for name in channels if suppression_group and channels[name].suppression_group == suppression_group
    )


def build_channel_policies(config: Config, channels: Mapping[str, Channel]) -> ChannelPolicies:
    policies = ChannelPolicies()
    for name, channel in channels.items():
        allow_only = config.allow_only if channel.allow_only is None else channel.allow_only
        policies[name] = ChannelPolicy(
            retry=channel.retry.to_profile(),
            capabilities=channel.promises,
            validate_target=channel.check,
            get_destination=channel.destination,
            uses_address=channel.uses_address,
            concurrency=channel.concurrency,
            rate_limit=channel.rate_limit,
            breaker_failures=channel.breaker.failures,
            breaker_cooldown_ms=to_ms(channel.breaker.cooldown),
            allow_only=None if allow_only is None else tuple(map(normalize_address, allow_only)),
            medium=channel.medium,
            suppression_group=channel.suppression_group,
            group_channels=get_group_channels(channels, channel.suppression_group),
            get_unsent_fields=channel.get_unsent_fields,
        )
    return policies
