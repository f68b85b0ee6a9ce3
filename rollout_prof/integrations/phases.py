"""The phases that integrations open, other than those that carry an engine's label."""

from functools import lru_cache

from rollout_prof.record.phase import Phase

BACKWARD = Phase("backward", automatic=True)
CACHE_ACQUIRE = Phase("cache_acquire", automatic=True)
CACHE_MANAGE = Phase("cache_manage", automatic=True)
CACHE_RELEASE = Phase("cache_release", automatic=True)
COPY_OUT = Phase("copy_out", automatic=True, per_module=True)
DECODE = Phase("decode", automatic=True)
EMPTY_CACHE = Phase("empty_cache", automatic=True)
FP8_AMAX = Phase("fp8_amax", automatic=True, per_module=True)
FP8_CAST = Phase("fp8_cast", automatic=True, per_module=True)
FP8_PRECOMPUTE = Phase("fp8_amax", automatic=True)
GRAPH_CAPTURE = Phase("graph_capture", automatic=True)
LORA_FUSE = Phase("lora_fuse", automatic=True)
LORA_UNFUSE = Phase("lora_unfuse", automatic=True)
MODULE_GATHER = Phase("param_gather", automatic=True, per_module=True)
MODULE_RELEASE = Phase("param_release", automatic=True, per_module=True)
OOM_RETRY = Phase("oom_retry", automatic=True)
OOM_SYNC = Phase("oom_sync", automatic=True, per_module=True)
OPTIMIZER = Phase("optimizer", automatic=True)
PARAM_CAST = Phase("param_cast", automatic=True, per_module=True)
PARAM_GATHER = Phase("param_gather", automatic=True)
PARAM_RELEASE = Phase("param_release", automatic=True)
POST_PROCESS = Phase("post_process", automatic=True)
PREFILL = Phase("prefill", automatic=True)
PROMPT_EXPANSION = Phase("prompt_expansion", automatic=True)
SCHEDULE = Phase("schedule", automatic=True)


@lru_cache(maxsize=10_000)
def of_module(name: str, module: str) -> Phase:
    return Phase(name, automatic=True, per_module=True, module=module)
