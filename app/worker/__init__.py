"""The worker: claims deliveries, calls their channels and records the outcomes.

A worker uses an event loop and three threads:

- The event loop runs `Worker`, and the sends of its `AttemptExecutor`.
- The dispatch thread runs each dispatch cycle, which records results and claims deliveries in one commit.
- `Heartbeat` renews the leases of the claims that have no recorded result.
- `MaintenanceRunner` runs periodic tasks, such as draining the inbox and advancing the views.
"""
