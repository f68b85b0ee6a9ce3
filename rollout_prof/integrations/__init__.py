"""One file for each library: what to wrap, under which phase name.

Each file has `targets(kit)`, which maps a module's name to what to wrap in it. A module is
wrapped when the job imports it, or at once if it already has.
"""

from __future__ import annotations

from types import ModuleType

from rollout_prof.integrations import (
    c10d,
    composer,
    deepspeed_engine,
    deepspeed_rollout,
    deepspeed_zero,
    fairscale,
    fsdp1,
    fsdp2,
    hugging_face,
    plain_loop,
    pytorch,
    torchao,
)
from rollout_prof.integrations.garbage import GarbageCollections
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.record.imports import ImportWatcher
from rollout_prof.record.patching import Target
from rollout_prof.record.session import Session

LIBRARIES = (
    *(pytorch, c10d, hugging_face, deepspeed_zero, deepspeed_engine, deepspeed_rollout),
    *(fsdp1, fsdp2, torchao, fairscale, composer, plain_loop),
)


class Integrations:
    def __init__(self, session: Session) -> None:
        self._kit = Kit(session)
        self._table: Table = {}
        for library in LIBRARIES:
            for name, entries in library.targets(self._kit).items():
                self._table.setdefault(name, []).extend(entries)
        self._watcher = ImportWatcher(list(self._table), self._wrap_module)
        self._collections = GarbageCollections(session)

    def install(self) -> None:
        self._watcher.start()
        self._collections.start()

    def remove(self) -> None:
        self._collections.stop()
        self._watcher.stop()
        self._kit.patcher.remove_all()

    def _wrap_module(self, module: ModuleType) -> None:
        for entry in self._table.get(module.__name__, ()):
            if isinstance(entry, Target):
                self._kit.patcher.install(module, entry)
            else:
                with self._kit.session.faults.contained(f"wrapping {module.__name__}"):
                    entry(module)
