"""The only access that tests and benchmarks have to a Ledger's private attributes."""


def get_store(ledger):
    return ledger._store


def get_view_runner(ledger):
    return ledger._view_runner


def prepare_intent(ledger, notification):
    return ledger._prepare_intent(notification)


def count_queued_sends(ledger):
    """Return the number of callers that wait for the next group commit."""
    return len(ledger._group_commit._queue)


def get_own_dispatcher(ledger):
    return ledger._own_dispatcher


def create_dispatcher(ledger):
    return ledger._create_dispatcher()


def build_maintenance_tasks(ledger):
    return ledger._build_maintenance_tasks()


def set_maintenance_tasks(ledger, tasks):
    ledger._build_maintenance_tasks = lambda: tasks


def wrap_maintenance_tasks(ledger, wrap_task):
    """Make the ledger's workers run `wrap_task(task)` in place of each maintenance task."""
    build_tasks = ledger._build_maintenance_tasks
    ledger._build_maintenance_tasks = lambda: [wrap_task(task) for task in build_tasks()]


def is_schedule_empty(ledger):
    return get_store(ledger).schedule.is_empty()


def get_backend_name(database):
    return "sqlite" if database.is_in_process else "postgres"


def is_behind_pooler(database):
    return get_backend_name(database) == "postgres" and database.server.is_pooled


def get_pinned_connection(database):
    """Return the connection of this thread's open transaction, or None."""
    return database._pool.pinned_connection
