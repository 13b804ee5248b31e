"""The result models and exceptions of checkpoints, proofs and verification."""

from datetime import datetime
from typing import Literal, override

from pydantic import BaseModel, computed_field

from sendbook.ledger.domain.errors import SendbookError

MAX_PROBLEMS = 100
Check = Literal["log", "rules", "content", "tree", "checkpoint", "view", "schedule"]


class NotCheckpointed(SendbookError):
    """No checkpoint covers the events yet, and no signing key is available."""


class InconsistentLog(SendbookError):
    """The log does not extend a previously signed checkpoint, so nothing was signed or proved."""


class SignedCheckpoint(BaseModel, frozen=True, defer_build=True):
    """`note` is the signed text, to be stored externally. `origin`, `size` and `root` are parsed from it.

    `at` is the signing time, which the signature does not cover.
    """

    origin: str
    size: int
    root: str
    at: datetime
    note: str

    @override
    def __str__(self) -> str:
        return self.note


class Problem(BaseModel, frozen=True, defer_build=True):
    """A failed check. `position` is the affected event, the start of a range that `text` gives, or None if unknown."""

    check: Check
    position: int | None
    text: str

    @override
    def __str__(self) -> str:
        return self.text


class Verification(BaseModel, defer_build=True):
    """The result of `verify`. It is truthy if there are no problems.

    `checkpointed` is the size of the given checkpoint, if the log extends it. A rewrite of later events is
    undetectable. `unlisted` counts the problems beyond the first MAX_PROBLEMS.
    """

    events: int = 0
    root: str = ""
    checkpointed: int = 0
    views: list[str] = []
    problems: list[Problem] = []
    unlisted: int = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def add_problem(self, check: Check, position: int | None, text: str) -> None:
        # Checkpoint problems matter most to an auditor, so other problems cannot exhaust their limit.
        if len(self.problems) < MAX_PROBLEMS or (check == "checkpoint" and len(self.problems) < 2 * MAX_PROBLEMS):
            self.problems.append(Problem(check=check, position=position, text=text))
        else:
            self.unlisted += 1

    def has_problems(self, *checks: Check) -> bool:
        return any(problem.check in checks for problem in self.problems)
