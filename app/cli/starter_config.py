"""The `init` command."""

import base64
import os
import secrets

from sendbook.cli import output
from sendbook.cli.common_options import options
from sendbook.ledger.domain.errors import ConfigError

_CONFIG_TEMPLATE = """\
# Sendbook's settings. Any text can be "env:NAME", which reads it from that environment variable.

[channels.orders]
type = "webhook"
url = "http://127.0.0.1:9000/hooks"  # Put your receiver's URL here.
# The receiver checks each request's signature with this. Before you share this file, change it to "env:ORDERS_SECRET".
secret = "whsec_{secret}"

# The defaults keep trying for more than a day.
# [channels.orders.retry]
# max_attempts = 26
# base = "5s"
# cap = "4h"
# expire_after = "3d"
"""


def write_starter_config() -> None:
    """Write a starter config file. One that is there already is left alone."""
    path = options.config_path
    try:
        # Only the owner may read the file, because it contains a secret.
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise ConfigError(f"{path} exists already. Edit it, or name another file with --config.") from None
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(_CONFIG_TEMPLATE.format(secret=base64.b64encode(secrets.token_bytes(32)).decode()))
    output.print_result(
        {"config": path},
        f"Wrote {path}. Put your receiver's URL in it, then try:",
        """  sendbook send --key order-1042-shipped --channel orders --body '{"order": 1042}'""",
        "  sendbook work --drain",
        "  sendbook history order-1042-shipped",
    )
