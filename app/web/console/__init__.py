"""The console: server-rendered pages on which support staff and operators investigate and retry deliveries."""

from sendbook.web.console.routes import mount_console

__all__ = ["mount_console"]
