"""The models that the job trains or samples from: their labels, passes, switches and rollouts.

A model's class is wrapped, not the model: hooks on it would be copied by `deepcopy`, break
`pickle`, and be traced by `torch.compile`.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rollout_prof.integrations.generation import Generation, Generations
from rollout_prof.integrations.phases import DECODE, PREFILL
from rollout_prof.integrations.tokens import Lengths, lengths_from_generate
from rollout_prof.record.patching import Around, Patcher, Target
from rollout_prof.record.phase import Phase
from rollout_prof.record.sequences import record_sequences
from rollout_prof.record.session import Session
from rollout_prof.record.tree import Node

LABEL_ATTRIBUTE = "rollout_prof_label"
ROOT_MODULE = "(root)"
WRAPPER_NAMES = frozenset(
    {"_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module", "_orig_mod"}
)
PASSES = frozenset({"prefill", "decode", "forward", "log_probs", "backward", "graph_capture"})
NAMES_ITS_PASSES = frozenset({"reward", "validation", "log_probs", "prefill", "decode"})


@dataclass
class Model:
    engine: Callable[[], Any] = lambda: None  # a weak reference
    repeats_another_rank: Callable[[], bool] = lambda: False
    kind: str = ""
    default_label: str | None = None
    phases: dict[tuple[str, str | None], Phase] = field(default_factory=dict)


class Models:
    def __init__(self, session: Session, patcher: Patcher, generations: Generations) -> None:
        self._session = session
        self._patcher = patcher
        self._generations = generations
        self._models: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._tracked_classes: tuple[type, ...] = ()
        self._engine_classes: tuple[type, ...] = ()
        self._engines_by_class: Counter[str] = Counter()
        self._manual_rollout: int | None = None

    def track(self, module: Any) -> Model:
        if module not in self._models:
            self._models[module] = Model(kind=type(module).__name__)
            if not isinstance(module, self._tracked_classes):
                self._wrap_passes(type(module))
            generate = Target("generate", self._generate_if_tracked, optional=True)
            self._patcher.install(type(module), generate)
            self._patcher.follow_bound_methods(module)
        return self._models[module]

    def share_with_parts(self, module: Any) -> None:
        """A method such as DeepSpeed-Chat's `forward_value` calls the model inside directly."""
        parts = [part for part in module.modules() if self.is_tracked(part)]
        self._models.update(dict.fromkeys(parts, self._models[module]))

    def track_class(self, kind: type) -> None:
        """Every instance is a model, or part of one."""
        self._tracked_classes += (kind,)
        self._wrap_passes(kind)

    def never_track(self, kind: type) -> None:
        self._engine_classes += (kind,)

    def track_outermost(self, modules: list[Any]) -> None:
        children = {id(child) for module in modules for child in module._modules.values()}
        for module in modules:
            if id(module) in children or isinstance(module, self._engine_classes):
                continue
            if next(module.parameters(), None) is not None:
                self.track(module)

    def is_tracked(self, module: Any) -> bool:
        return isinstance(module, self._tracked_classes) or module in self._models

    def name_of(self, module: Any) -> str:
        """Its name in the outermost model that we know."""
        if module not in self._names:
            models = list(self._models)
            names = [n for model in models for n, part in model.named_modules() if part is module]
            parts = max(names, key=len, default="").split(".")
            self._names[module] = ".".join(part for part in parts if part not in WRAPPER_NAMES)
        return self._names[module] or ROOT_MODULE

    def phase(self, name: str, module: Any) -> Phase:
        """The phase `name`, labelled for `module`."""
        model = self.track(module)
        engine = model.engine()
        label = vars(engine if engine is not None else module).get(LABEL_ATTRIBUTE)
        label = label or vars(module).get(LABEL_ATTRIBUTE)
        if (name, label) not in model.phases:
            if engine is not None and not model.default_label:
                # In order of first use, which is the same on every rank.
                kind = model.kind
                self._engines_by_class[kind] += 1
                count = self._engines_by_class[kind]
                model.default_label = kind if count == 1 else f"{kind}#{count}"
            made_up = bool(not label and model.default_label)
            model.phases[name, label] = Phase(
                name, label or model.default_label, automatic=True, default_label=made_up
            )
        return model.phases[name, label]

    def switch(self, module: Any, /, mode: bool = True, *args: Any, **kwargs: Any) -> Phase | None:
        if not self.is_tracked(module) or module.training == mode:
            return None
        return self.phase("switch_to_train" if mode else "switch_to_generate", module)

    def forward_pass(self, module: Any, /, *args: Any, **kwargs: Any) -> Phase | None:
        if not self.is_tracked(module):
            return None
        around = self._session.timeline.current()
        if around.automatic and around.name in PASSES:
            return None
        if generation := self._generations.current:
            generates = around.name == "rollout" and any(module is m for m in generation.models)
            return generation.next_pass() if generates else None
        if sys.modules["torch"].is_grad_enabled():
            return self.phase("forward", module)
        if around.automatic or _holds_rollouts(around):
            return self.phase("log_probs", module)
        return self._manual_pass() if around.name == "rollout" else None

    def generate(self, module: Any, /, *args: Any, **kwargs: Any) -> Around:
        """Round a Hugging Face style `generate`."""
        if generation := self._generations.current:
            self.track(module)
            generation.models.append(module)  # a wrapper, such as PEFT's, calls the model inside
            yield
            return
        with self._generations.begin(self.phase("rollout", module), module) as generation:
            if kwargs.get("stopping_criteria") or kwargs.get("stop_strings"):
                generation.stop_flags = []
            result = yield
            lengths = lengths_from_generate(module, args, kwargs, result, generation.stop_flags)
            if lengths:
                self.count_tokens(module, generation, lengths)

    def count_tokens(
        self, module: Any, generation: Generation, lengths: Lengths, **facts: Any
    ) -> None:
        judges = "reward" in self._session.timeline.current().path
        record_sequences(
            self._session,
            lengths.prompts,
            lengths.responses,
            prompt_count=lengths.prompt_count,
            prompt_width=lengths.prompt_width,
            response_width=lengths.response_width,
            apart=judges or self.track(module).repeats_another_rank(),
            running=generation.running,
            **facts,
        )

    def _wrap_passes(self, kind: type) -> None:
        self._patcher.install(kind, Target("__call__", self.forward_pass))
        self._patcher.install(kind, Target("train", self.switch))

    def _generate_if_tracked(self, module: Any, /, *args: Any, **kwargs: Any) -> Around:
        if module in self._models:
            yield from self.generate(module, *args, **kwargs)

    def _manual_pass(self) -> Phase:
        """The user's own decoding loop, inside the user's `rollout` phase."""
        rollout = self._session.timeline.latest_rollout.get()
        is_first, self._manual_rollout = rollout != self._manual_rollout, rollout
        return PREFILL if is_first else DECODE


def _holds_rollouts(node: Node) -> bool:
    """A user's phase round a whole iteration says nothing about one forward pass in it."""
    return node.name not in NAMES_ITS_PASSES and any(
        child.name == "rollout" for child in list(node.children.values())
    )
