from datetime import UTC, datetime, timedelta

import pytest

from sendbook.web.console.charts import PLOT_BOTTOM_PX, PLOT_TOP_PX, Series, build_chart
from sendbook.web.console.overview import WINDOWS


@pytest.mark.parametrize("window", WINDOWS)
def test_charts_and_table_match_ledger_stats(ledger, admin, clock, create_dead_letter, window):
    ledger.send_many({"key": key, "channel": "once", "body": "x"} for key in "abc")
    clock.advance("90s")
    create_dead_letter("d")
    page = admin.get_page("/", window=window)
    assert page.get_texts(".stat-tiles strong") == ["4", "3", "0", "0", "None", "1"]
    assert [svg["aria-label"] for svg in page.html.select("svg")] == [
        "Throughput of once. 4 attempts for 4 recorded.",
        "Outcomes of once. 3 accepted, 0 to be retried, 1 failed or expired.",
        "Queue lag of once. Longest wait past the due time: 1.5 min.",
    ]
    assert page.get_texts("tbody tr:last-child td") == ["4", "3", "0", "1", "1.5 min"]


def test_queue_lag_alert_is_shown_except_to_tenants(ledger, make_signed_in_client, clock):
    ledger.send(key="a", channel="email", tenant="shop", body="x")
    clock.advance("1h")
    [alert] = [alert for alert in ledger.alerts() if alert.kind == "ageing-queue"]
    assert alert.text in make_signed_in_client("read").get_page("/").get_text(".alerts")
    assert alert.text not in make_signed_in_client("read", tenant="shop").get_page("/").get_text()


def test_empty_ledger_shows_empty_state(admin):
    assert "Nothing has been recorded yet" in admin.get_page("/").get_text()


def test_bar_segments_are_proportional_with_minimum_height():
    series = [Series("Accepted", "success", [4000, 2000]), Series("Failed", "error", [0, 1])]
    full_bar, half_bar = build_chart("Outcomes", "", [datetime.now(UTC)] * 2, series).bars
    plot_height = PLOT_BOTTOM_PX - PLOT_TOP_PX
    assert [segment.height for segment in (*full_bar.segments, *half_bar.segments)] == [plot_height, plot_height / 2, 1]
    assert half_bar.segments[1].y + 1 == half_bar.segments[0].y


def test_queue_lag_of_paused_channel_is_charted_without_attempts(ledger, admin, clock):
    ledger.pause("email")
    ledger.send(key="a", channel="email", body="x")
    clock.advance("20m")
    assert admin.get_page("/").get_texts("tbody tr:last-child td")[-1] == "20 min"


def test_missing_worker_is_shown_on_every_page_that_shows_holds(ledger, admin):
    assert "no worker is running" in admin.get_page("/").get_text()
    assert admin.get_page("/channels").get_texts("section .badge.warning") == ["No worker"] * 2
    delivery_path = f"/deliveries/{ledger.send(key='a', channel='email', body='x').id}"
    assert "email has no worker" in admin.get_page("/").get_text(".alerts")
    assert admin.get_page("/channels").get_texts("[aria-label=email] .badge.error") == ["No worker"]
    assert "No worker is running for this channel" in admin.get_page(delivery_path).get_text()
    ledger.claim("email")
    assert admin.get_page("/channels").get_texts("[aria-label=email] .badge") == ["Not held"]
    assert "No worker" not in admin.get_page(delivery_path).get_text()


def test_pause_shows_the_deliveries_that_expired_under_it(ledger, admin, clock):
    ledger.pause("email")
    ledger.send(key="a", channel="email", body="x", expires_at=clock.now + timedelta(minutes=1))
    clock.advance("2m")
    for path in ("/", "/channels"):
        assert "1 delivery expired meanwhile" in admin.get_page(path).get_text()
