"""Templates are not type-checked. With StrictUndefined, rendering one detects its undefined names."""

import re
from importlib.resources import files

from jinja2 import StrictUndefined

from sendbook.web.console.routes import PAGE_HANDLERS
from sendbook.web.console.templating import TEMPLATES


def test_every_template_renders_with_strict_undefined(ledger, admin, create_dead_letter, monkeypatch):
    assert TEMPLATES.undefined is StrictUndefined
    id = create_dead_letter("a", ref="order-1", tenant="shop", category="orders", kind="shipped")
    ledger.suppress("a@example.com", tenant="shop", reason="Requested")
    ledger.pause("*", reason="Maintenance")
    ledger.checkpoint()
    get_template, loaded_names = TEMPLATES.get_template, set()

    def record_and_get_template(name, *arguments):
        loaded_names.add(name)
        return get_template(name, *arguments)

    monkeypatch.setattr(TEMPLATES, "get_template", record_and_get_template)
    for path in (*PAGE_HANDLERS, "/sign-in"):
        assert admin.get_page(path.format(id=id), channel="once", cause="attempts-exhausted").status == 200, path
    assert admin.get_page("/unknown").status == 404
    assert admin.get_page("/", window="invalid").status == 400
    assert admin.post_form("/sign-out", csrf="invalid").status == 403
    assert loaded_names == set(TEMPLATES.list_templates())


def test_every_literal_css_class_in_templates_is_defined():
    stylesheets = [path for path in (files("sendbook.web.console") / "static").iterdir() if path.name.endswith(".css")]
    defined_classes = set(re.findall(r"\.([a-z][\w-]*)", "".join(path.read_text() for path in stylesheets)))
    for name in TEMPLATES.list_templates():
        source, _, _ = TEMPLATES.loader.get_source(TEMPLATES, name)
        used_classes = set(" ".join(re.findall(r'class="([^"{]*)', source)).split())
        assert used_classes <= defined_classes, name
