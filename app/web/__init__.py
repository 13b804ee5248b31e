"""The HTTP service: an ASGI app that runs standalone or mounted in another app. Requires the `server` extra."""

from sendbook.web.app import create_app
from sendbook.web.limits import Limits

__all__ = ["Limits", "create_app"]
