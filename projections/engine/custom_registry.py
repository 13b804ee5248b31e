"""The custom projections of one Ledger: those that its settings name, and those registered in code."""

import os
import sys
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any

from sendbook.ledger.domain.errors import ConfigError, quote_value
from sendbook.ledger.domain.outcome import clean_text
from sendbook.ledger.store.store import Store
from sendbook.projections.engine.custom_projection import Projection
from sendbook.projections.engine.custom_runner import CustomProjectionRunner, ProjectionHalted
from sendbook.projections.engine.runner import ProgressCallback


class ProjectionRegistry:
    """Imports and registers each "module:Class" of `import_paths`. No projection may use one of `reserved_names`."""

    def __init__(self, store: Store, reserved_names: Iterable[str], import_paths: Iterable[str]) -> None:
        self._store = store
        self._reserved_names = frozenset(reserved_names)
        self.runners: dict[str, CustomProjectionRunner[Any]] = {}
        for import_path in import_paths:
            self.register_projection(_import_projection(import_path))

    def register_projection(self, projection: object) -> CustomProjectionRunner[Any]:
        """Return the runner for a Projection class or instance. A higher version replaces a registered one."""
        projection_class = projection if isinstance(projection, type) else type(projection)
        class_name = projection_class.__name__
        if not issubclass(projection_class, Projection):
            raise ConfigError(f"{class_name} is not a subclass of sendbook.Projection.")
        name = str(getattr(projection_class, "name", ""))
        if name in self._reserved_names:
            raise ConfigError(f"projection {class_name}: the name {quote_value(name)} is that of a built-in view.")
        runner = self.runners.get(name)
        if runner is None or runner.projection.version < projection_class.version:
            instance = projection if isinstance(projection, Projection) else projection_class()
            runner = self.runners[name] = CustomProjectionRunner(self._store, instance)
        elif type(runner.projection) is not projection_class:
            registered_name = type(runner.projection).__name__
            raise ConfigError(f"{class_name} has the name of the projection {registered_name}, and no higher version.")
        return runner

    def prepare_runner[R](self, projection: type[Projection[R]], catch_up: bool) -> CustomProjectionRunner[R]:
        """Register `projection` and return its runner, ready to read. With `catch_up`, advance it to the head first."""
        runner: CustomProjectionRunner[R] = self.register_projection(projection)
        if catch_up:
            runner.advance_to_head()
        else:
            runner.check_readable()
        return runner

    def rebuild_projections(self, names: Iterable[str], progress: ProgressCallback | None) -> None:
        """Rebuild every projection in `names`, and then raise the first ProjectionHalted, if any."""
        errors = []
        for name in names:
            try:
                self.runners[name].rebuild_projection(progress)
            except ProjectionHalted as error:
                errors.append(error)
        if errors:
            raise errors[0]


def _import_projection(import_path: str) -> object:
    # The `sendbook` script does not put the working directory, which holds a project's modules, on sys.path.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return resolve_name(import_path)
    except Exception as error:
        cause = f"{type(error).__name__}: {clean_text(error)}"
        message = f'projections: can\'t load {quote_value(import_path)} as "module:Class" ({cause}).'
        raise ConfigError(message) from error
