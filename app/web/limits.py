"""Limits on concurrent requests and on body sizes, which bound the server's memory use."""

from dataclasses import dataclass

MIB = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Limits:
    """The request limits of one app."""

    requests: int = 1024
    """The maximum number of concurrent requests. Further requests get 503."""
    requests_per_key: int = 512
    """The maximum number of concurrent requests with one API key. Further requests get 429."""
    held_bytes: int = 96 * MIB
    """The maximum total size of the API request bodies in memory. Further requests get 503."""
    send_bytes: int = 36 * MIB
    """The maximum body size of a send. The default fits a notification's 25 MiB of content, in base64."""
    other_bytes: int = 2 * MIB
    """The maximum body size on the other routes."""
    body_seconds: float = 60
    """The timeout for receiving a body."""


@dataclass(slots=True)
class Budget:
    """The unused part of a limit. It has no lock, because only the event loop accesses it."""

    remaining: int
