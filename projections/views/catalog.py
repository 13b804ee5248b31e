"""The list of built-in views."""

from sendbook.projections.engine.view import View
from sendbook.projections.views.alerts import AlertsView
from sendbook.projections.views.dead_letters import DeadLettersView
from sendbook.projections.views.deliveries import DeliveriesView
from sendbook.projections.views.holds import HoldsView
from sendbook.projections.views.stats import StatsView
from sendbook.projections.views.suppressions import SuppressionsView


def create_built_in_views() -> list[View]:
    return [DeliveriesView(), DeadLettersView(), SuppressionsView(), HoldsView(), StatsView(), AlertsView()]
