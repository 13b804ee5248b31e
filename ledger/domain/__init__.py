"""The aggregates, events and rules of delivery. There is no I/O: time and randomness are arguments.

Start with `lifecycle` (the transition table), `events` and `delivery` (the aggregate). The rules are pure functions
that take an aggregate and return events: see `attempts`, `receipt_rules`, `interventions` and `fallback`.
"""
