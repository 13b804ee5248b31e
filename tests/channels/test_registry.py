import subprocess
import sys

import pytest

from sendbook.channels import Webhook
from sendbook.channels.registry import BUILT_IN_CHANNELS, get_channel_class, list_channel_types
from sendbook.ledger.domain.errors import ConfigError


def test_star_import_loads_no_adapter_and_no_http_client():
    program = "import sys; from sendbook.channels import *; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "sendbook.channels.base" in loaded
    adapter_modules = {f"sendbook.channels.{built_in.module}" for built_in in BUILT_IN_CHANNELS.values()}
    assert not loaded & {"pyreqwest", *adapter_modules}


def test_unknown_type_error_suggests_a_match_or_lists_the_types():
    with pytest.raises(ConfigError, match='Did you mean "webhook"'):
        get_channel_class("webhok")
    with pytest.raises(ConfigError, match="The types are webhook, smtp"):
        get_channel_class("zzz")


def test_missing_extra_error_includes_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "sendbook.channels.push.webpush", raising=False)
    monkeypatch.setitem(sys.modules, "http_ece", None)
    with pytest.raises(ConfigError, match=r'http_ece.*pip install "\.\[webpush\]"'):
        get_channel_class("webpush")
    with pytest.raises(ConfigError, match=r'pip install "\.\[webpush\]"'):
        from sendbook.channels import WebPush  # noqa: F401


def test_entry_point_can_add_a_type_but_not_replace_a_built_in(tmp_path, monkeypatch):
    (tmp_path / "pager_plugin.py").write_text("from sendbook.channels import Channel\nclass Pager(Channel): pass\n")
    (info := tmp_path / "pager-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: pager\nVersion: 1.0\n")
    entries = "pager = pager_plugin:Pager\nwebhook = pager_plugin:Pager\nbroken = pager_plugin:Gone\nodd = json:loads"
    (info / "entry_points.txt").write_text(f"[sendbook.channels]\n{entries}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert list_channel_types().count("pager") == list_channel_types().count("webhook") == 1
    assert get_channel_class("pager").__name__ == "Pager" and get_channel_class("webhook") is Webhook
    with pytest.raises(ConfigError, match="could not be loaded from pager_plugin:Gone"):
        get_channel_class("broken")
    with pytest.raises(ConfigError, match="not a subclass"):
        get_channel_class("odd")
