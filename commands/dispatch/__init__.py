"""The dispatch cycle, which takes a delivery from the schedule to a claim, and from its result back to the log.

`Dispatcher.run_dispatch_cycle` runs three steps in one unit of work:

1. `record_results` appends the outcome of each earlier claim, and the event that follows from it.
2. `acquire_leases` leases schedule rows for the caller's free slots. `lease_allocator` chooses the rows.
3. `start_attempts` appends `AttemptStarted` for each leased delivery that may be sent, and returns a `Claim` for it.

Nothing here sends. The caller (`sendbook.worker`, or a user of `Ledger.claim`) receives the claims after the commit,
sends each message, and passes an `AttemptResult` to a later cycle. If none arrives, the lease expires, step 2 of any
dispatcher acquires the row, and step 3 records the attempt as uncertain.

`circuit_breaker` holds the pause and breaker checks that the steps share. `failure_counter` decides when a breaker
opens, `probes` chooses its probe, and `parked_partitions` keeps the rows that it holds out of the scans.
`destination_slots` limits the sends to each destination, and `crash_isolation` the resends after a crash.
"""
