"""A tenant's session, when the operator has sent that tenant's messages on a channel that is not granted."""

import pytest

from sendbook import Outcome
from sendbook.web.console.routes import PAGE_HANDLERS


@pytest.fixture
def ledger(open_ledger, provider, public_key, tmp_path):
    channels = {name: provider.make_channel() for name in ("email", "hidden-used", "hidden-unused")}
    return open_ledger({"checkpoints": {"key": str(tmp_path / "sendbook.key")}}, channels=channels)


def test_no_page_names_channel_that_is_not_granted(ledger, make_signed_in_client, create_dead_letter):
    id = create_dead_letter("a", Outcome.content_rejected("400"), tenant="shop", channel="hidden-used")
    ledger.pause("hidden-used")
    ledger.pause("hidden-unused")
    targets = [{"channel": channel, "to": "b@example.com"} for channel in ("email", "hidden-used")]
    ledger.send(key="b", targets=targets, body="Hello", tenant="shop")
    ledger.checkpoint()
    client = make_signed_in_client("admin", tenant="shop", channels=["email"])
    preview = client.get_url(client.get_page("/dead-letters").find_link("other-"))
    ids = [id, *(delivery.id for delivery in ledger.deliveries("b"))]
    pages = [preview, *(client.get_page(path.format(id=id)) for path in PAGE_HANDLERS for id in ids)]
    single_retry = client.post_form(f"/deliveries/{id}/retry")
    bulk_retry = client.submit_form(preview, "Retry 1 delivery")
    assert (single_retry.status, ledger.status(id).status) == (403, "failed") and "not granted" in bulk_retry.notice
    assert [page.response.url for page in (*pages, single_retry, bulk_retry) if "hidden-used" in page.source] == []
    assert [page.response.url for page in pages if "hidden-unused" in page.source or page.status >= 500] == []
    assert "hidden-used" in make_signed_in_client("admin", tenant="shop").get_page(f"/deliveries/{id}").source
