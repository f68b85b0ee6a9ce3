"""`profile`, and the functions that talk to the active one."""

from __future__ import annotations

import atexit
import operator
import os
import threading
from collections.abc import Iterable
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any, Literal

from rollout_prof.record.faults import Faults
from rollout_prof.record.phase import record_to

if TYPE_CHECKING:
    from rollout_prof.integrations import Integrations
    from rollout_prof.record.ledger import Window
    from rollout_prof.record.session import Session

DETAIL_LEVELS = ("auto", "phases", "full")
DEFAULTS = {"role": "trainer", "rank": None, "run_id": None, "detail": "auto"}

_lock = threading.RLock()
_active: Profile | None = None
_session: Session | None = None


class Profile:
    """A context manager, with `start()` and `stop()` for code that cannot nest."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._faults = Faults()
        self._integrations: Integrations | None = None
        self._entered_again = 0

    def start(self) -> Profile:
        global _active
        if os.environ.get("ROLLOUT_PROF_DISABLE", "").lower() in ("1", "true", "yes"):
            return self
        with _lock:
            if _active is None:
                _active, self._faults = self, Faults()
                atexit.register(self.stop)
                with self._faults.contained("starting the profile"):
                    self._record()
            else:
                _active._be_joined_by(self._settings)
        return self

    def stop(self) -> None:
        self._stop(failed=False)

    def __enter__(self) -> Profile:
        self._entered_again += _active is self
        return self.start()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._entered_again:
            self._entered_again -= 1
        else:
            clean_exit = isinstance(error, SystemExit) and not error.code
            self._stop(failed=error is not None and not clean_exit)

    def _record(self) -> None:
        global _session
        # Imported here to keep `import rollout_prof` quick.
        from rollout_prof.integrations import Integrations
        from rollout_prof.record.identity import Identity
        from rollout_prof.record.session import Session

        identity = Identity(**{name: self._settings[name] for name in DEFAULTS})
        _session = Session(self._settings["out"], identity, self._faults, self._settings["detail"])
        self._integrations = Integrations(_session)
        self._integrations.install()

    def _be_joined_by(self, settings: dict[str, Any]) -> None:
        conflicts = [
            f"{name}={value!r}"
            for name, value in settings.items()
            if value not in (self._settings[name], DEFAULTS.get(name))
        ]
        if conflicts:
            message = f"a profile already records to {self._settings['out']}; ignoring"
            self._faults.warn("joined", f"{message} {', '.join(conflicts)}")

    def _stop(self, *, failed: bool) -> None:
        global _active, _session
        with _lock:
            if _active is not self:
                return
            session, _session, _active = _session, None, None
            atexit.unregister(self.stop)
            self._remove_integrations()
            if session:
                session.stop(failed=failed)

    def _remove_integrations(self) -> None:
        integrations, self._integrations = self._integrations, None
        if integrations:
            with self._faults.contained("removing patches"):
                integrations.remove()


def profile(
    out: str | os.PathLike[str],
    *,
    role: str = "trainer",
    rank: int | None = None,
    run_id: str | None = None,
    detail: Literal["auto", "phases", "full"] = "auto",
) -> Profile:
    """Record this process to the directory `out`, and time the libraries that it uses."""
    if detail not in DETAIL_LEVELS:
        raise ValueError(f"detail must be one of {', '.join(DETAIL_LEVELS)}, not {detail!r}")
    settings = {
        "out": os.path.abspath(os.path.expanduser(out)),
        "role": str(role),
        "rank": None if rank is None else operator.index(rank),
        "run_id": None if run_id is None else str(run_id),
        "detail": detail,
    }
    return Profile(settings)


class Step(ContextDecorator):
    # Not `@contextmanager`, which writes to the exception that passes through it.

    def __init__(self, number: int | None) -> None:
        self._number = number
        self._begun: list[tuple[Session | None, Window | None]] = []

    def __enter__(self) -> None:
        session = _session
        self._begun.append((session, session.begin_step(self._number) if session else None))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        session, window = self._begun.pop()
        if session and window and session is _session:
            session.end_step(window, finished=kind is None)


def step(number: int | None = None) -> Step:
    """Mark one RL iteration. Without `number`, steps count on from the last, or from 0."""
    return Step(number)


def sequences(prompt_lengths: Iterable[int], response_lengths: Iterable[int]) -> None:
    """Say what a generator that we do not know has produced: one pair of lengths a response."""
    if session := _session:
        from rollout_prof.record.sequences import record_sequences

        record_sequences(session, prompt_lengths, response_lengths)


def metrics() -> dict[str, float]:
    """This process's latest step whose times are all in. Empty until there is one."""
    session = _session
    return session.metrics() if session else {}


def _forget_in_child() -> None:
    """A forked child must not touch its parent's log, locks or device."""
    global _active, _session, _lock
    inherited, _active, _session, _lock = _active, None, None, threading.RLock()
    if inherited:
        record_to(None)
        inherited._remove_integrations()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
