"""Error messages for common mistakes in a config file."""

from pathlib import Path

import pytest

ORDERS_TABLE = '[channels.orders]\ntype = "webhook"\n'
UNNAMED_CHANNEL_MESSAGE = "each channel is a table with a name of your choice, as in [channels.orders]."


@pytest.mark.parametrize(
    ("config_toml", "expected_suffix"),
    [
        ('[channel.orders]\ntype = "webhook"', 'unknown setting "channel". Did you mean "channels"?'),
        ('[orders]\ntype = "webhook"', UNNAMED_CHANNEL_MESSAGE),
        ('[channels]\ntype = "webhook"', UNNAMED_CHANNEL_MESSAGE),
        ('[[channels]]\ntype = "webhook"', UNNAMED_CHANNEL_MESSAGE),
        (f'{ORDERS_TABLE}ulr = "x"', '[channels.orders] unknown setting "ulr". Did you mean "url"?'),
        (f"{ORDERS_TABLE}retry.max_atempts = 3", 'unknown setting "retry.max_atempts". Did you mean "max_attempts"?'),
        (f"{ORDERS_TABLE}max_attempts = 3", 'unknown setting "max_attempts". It belongs in [channels.NAME.retry].'),
        (f'{ORDERS_TABLE}retry.timeout = "3s"', 'unknown setting "retry.timeout". It belongs in [channels.NAME].'),
        (f'{ORDERS_TABLE}retention = "90d"', 'unknown setting "retention". It belongs above the first [table].'),
        ('lease = "3s"', 'unknown setting "lease". It belongs in [worker].'),
        ('db = "shop.db"', 'unknown setting "db".'),
        ('public_url = "example.com"', "starts with https:// or http://, in ASCII and with no spaces."),
    ],
)
def test_invalid_config_error_names_setting_and_remedy(run_cli, config_toml, expected_suffix):
    Path("sendbook.toml").write_text(config_toml)
    assert run_cli("channels").get_error_line().endswith(expected_suffix)
