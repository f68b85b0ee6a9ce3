"""The full path of a span: whose it is, its device events, its memory and its effect on steps.

The timeline is the training thread's stack of open phases. Its spans never overlap, which is
why the breakdown adds up.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident
from time import perf_counter_ns

from rollout_prof.record.attributes import storable
from rollout_prof.record.beside import GC_TRACK, Caller
from rollout_prof.record.books import Books
from rollout_prof.record.owner import current_caller
from rollout_prof.record.phase import Phase
from rollout_prof.record.steps import STEP_PHASES
from rollout_prof.record.tree import Node
from rollout_prof.store.format import CONCURRENT, SIDE_STREAM, TIMELINE

# Reading memory costs some twenty spans, so a phase gets this many readings between two frames.
MEMORY_READINGS = 2
MAX_ATTRIBUTE_NOTES = 10_000  # in one window
GC = Phase("gc", automatic=True)


class Timeline:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._device = books.device
        self._beside = books.beside
        self._owner = books.owner
        self._busy: set[int] = set()
        self._collection: tuple[Node | None, int] | None = None
        # Where the training task was when it created another task.
        self._created_in: ContextVar[Node | None] = ContextVar("rollout_prof_node", default=None)
        # When the caller's latest rollout began, on the host.
        self.latest_rollout: ContextVar[int | None] = ContextVar("rollout_prof_start", default=None)
        self.top = books.tree.root
        self.thread = get_ident()
        self.open_beside = books.beside.open

    def current(self) -> Node:
        """The node that a phase opened by the caller would go under."""
        caller = current_caller()
        return self.top if self._holds_timeline(caller) else self._parent_beside(caller)

    def holds_caller(self) -> bool:
        """Whether the step waits for whatever the caller waits for."""
        return self._holds_timeline(current_caller())

    def already_times(self, phase: Phase) -> bool:
        """True inside our own span of this name: wrapped functions often call one another."""
        node = self.current() if self.open_beside or get_ident() != self.thread else self.top
        return node.automatic and node.name == phase.name

    def enter(self, phase: Phase) -> None:
        try:
            caller = current_caller()
            if phase.name in STEP_PHASES and caller != self._owner.caller:
                self._claim_if_free(phase)
            if self._holds_timeline(caller):
                with self.exclusive():
                    self._enter_on_timeline(phase, caller)
            else:
                if phase.name == "rollout":
                    self._books.steps.before(phase.name, self._parent_beside(caller))
                own = self._beside.own(caller)
                stream = self._device.usable_stream() if own and own.stream is not None else None
                self._enter_beside(phase, caller, self._parent_beside(caller), stream)
        except Exception as error:
            self._books.faults.report("recording a phase", error)

    def exit(self, phase: Phase) -> None:
        try:
            caller = current_caller()
            if self._beside.exit_own(phase, caller):
                return
            if self._holds_timeline(caller) or not self._beside.exit_any(phase):
                with self.exclusive():
                    self._exit_on_timeline(phase, caller)
        except Exception as error:
            self._books.faults.report("recording a phase", error)

    def poll(self, *, if_due: bool = False) -> None:
        """Read finished events: on the training thread, or on autograd's in a long backward."""
        on_its_thread = get_ident() == self.thread
        if self._device.cuda and (on_its_thread or (self._device.crowded and self.holds_caller())):
            with self.exclusive():
                self._device.poll(if_due=if_due)

    def claim(self) -> None:
        """Make the caller the training thread."""
        self._owner.claim()
        self.thread = get_ident()
        self._created_in.set(self.top if self._owner.caller[1] else None)

    def close_all(self) -> None:
        self._beside.close_all()
        while self.top.path:
            self._close_top()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps a garbage collection from recording itself in the midst of our own changes."""
        thread = get_ident()
        was_busy = thread in self._busy
        self._busy.add(thread)
        try:
            yield
        finally:
            if not was_busy:
                self._busy.discard(thread)

    def begin_collection(self) -> None:
        """Garbage collection interrupts anything, so this sets no context variable."""
        if get_ident() != self.thread:
            self._collection = (None, perf_counter_ns())
        elif get_ident() not in self._busy and (
            node := self._books.tree.child(self.top, GC, TIMELINE)
        ):
            self._open(node, GC, self._device.usable_stream() and self._device.compute_stream)
            self._collection = (node, 0)

    def end_collection(self) -> None:
        if self._collection is None:
            return
        (node, start), self._collection = self._collection, None
        if node is self.top:
            self._close_top()
        elif not node and (node := self._books.tree.child(self._books.tree.root, GC, CONCURRENT)):
            self._books.host.beside.append((node, GC_TRACK, start, perf_counter_ns()))

    def _holds_timeline(self, caller: Caller) -> bool:
        if self.open_beside and self._beside.own(caller):
            return False
        if caller == self._owner.caller:
            return True
        return "backward" in self.top.path and self._owner.lends_to(caller[0])

    def _claim_if_free(self, phase: Phase) -> None:
        """A profile may be started from one thread or task, and the training done in another."""
        first_to_train = phase.automatic and not self._books.steps.begun
        if not self.top.path and (first_to_train or self._owner.gone):
            self.claim()

    def _parent_beside(self, caller: Caller) -> Node:
        if span := self._beside.innermost():
            return span.node
        waits_for_caller = caller[0] == self.thread
        return self._created_in.get() or (self.top if waits_for_caller else self._books.tree.root)

    def _enter_beside(self, phase: Phase, caller: Caller, parent: Node, stream: object) -> None:
        place = CONCURRENT if stream is None else SIDE_STREAM
        if node := self._books.tree.child(parent, phase, place):
            self._note_start(phase, node, self._beside.enter(phase, node, caller, stream))

    def _enter_on_timeline(self, phase: Phase, caller: Caller) -> None:
        books, parent = self._books, self.top
        books.look_for_device()
        if phase.name in STEP_PHASES:
            books.steps.before(phase.name, parent)
        stream = self._device.usable_stream()
        if stream is not None and stream != self._device.compute_stream:
            self._enter_beside(phase, caller, parent, stream)
        elif node := books.tree.child(parent, phase, TIMELINE):
            if caller[1]:
                self._created_in.set(node)
            if node.recent_calls < MEMORY_READINGS and not node.per_module:
                node.memory_at_start = books.read_memory()
            self._note_start(phase, node, self._open(node, phase, stream))

    def _open(self, node: Node, phase: Phase, stream: object) -> int:
        if node.fast_phase:
            node.parent.fast_children.pop(node.fast_phase, None)
        node.fast_phase, node.opener, node.stream = None, phase, stream
        node.recent_calls += 1
        now = perf_counter_ns()
        if stream is not None:
            self._device.mark(stream, node.device_edges.append)
        self.top = node
        node.edges.append(now)
        return now

    def _note_start(self, phase: Phase, node: Node, start: int) -> None:
        if phase.name == "rollout":
            self.latest_rollout.set(start)
        window = self._books.steps.window
        if phase.attrs and window.notes < MAX_ATTRIBUTE_NOTES:
            window.notes += 1
            note = {"node": node.number, "start": start, "attrs": storable(phase.attrs)}
            self._books.outbox.add_record("attrs", note, essential=False)

    def _exit_on_timeline(self, phase: Phase, caller: Caller) -> None:
        node = self.top
        while node.path and node.opener is not phase:
            node = node.parent
        if not node.path:
            return  # opened before the profile began, or closed with a phase round it
        while self.top is not node.parent:
            self._close_top()
        if caller[1]:
            self._created_in.set(self.top)
        if phase.name == "backward" and caller == self._owner.caller:
            self._owner.end_loan()
        self._books.steps.after(node)
        if self._needs_only_the_clock(node, phase):
            node.fast_phase = phase
            node.parent.fast_children[phase] = node
        self.poll(if_due=bool(self.top.path))

    def _needs_only_the_clock(self, node: Node, phase: Phase) -> bool:
        if self._device.cuda or phase.attrs or phase.name in STEP_PHASES:
            return False
        may_end_a_step = self._books.steps.after_update and len(node.path) == 1
        return node.per_module or (node.recent_calls >= MEMORY_READINGS and not may_end_a_step)

    def _close_top(self) -> None:
        node, now = self.top, perf_counter_ns()
        self.top = node.parent
        node.edges.append(now)
        if node.stream is not None:
            self._device.mark(node.stream, node.device_edges.append)
            node.stream = None
        if at_start := node.memory_at_start:
            node.memory_at_start = None
            self._books.enter_memory(node, at_start)
