"""The phases that integrations open, other than those that carry an engine's label."""

from rollout_prof.record.phase import Phase

BACKWARD = Phase("backward", automatic=True)
CACHE_ACQUIRE = Phase("cache_acquire", automatic=True)
CACHE_MANAGE = Phase("cache_manage", automatic=True)
CACHE_RELEASE = Phase("cache_release", automatic=True)
DECODE = Phase("decode", automatic=True)
EMPTY_CACHE = Phase("empty_cache", automatic=True)
GRAPH_CAPTURE = Phase("graph_capture", automatic=True)
LORA_FUSE = Phase("lora_fuse", automatic=True)
LORA_UNFUSE = Phase("lora_unfuse", automatic=True)
MODULE_GATHER = Phase("param_gather", automatic=True, per_module=True)
MODULE_RELEASE = Phase("param_release", automatic=True, per_module=True)
PARAM_GATHER = Phase("param_gather", automatic=True)
PARAM_RELEASE = Phase("param_release", automatic=True)
POST_PROCESS = Phase("post_process", automatic=True)
PREFILL = Phase("prefill", automatic=True)
PROMPT_EXPANSION = Phase("prompt_expansion", automatic=True)
SCHEDULE = Phase("schedule", automatic=True)
