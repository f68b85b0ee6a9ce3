"""The latest step as a flat dictionary."""

from __future__ import annotations

from collections import Counter

from rollout_prof.record.books import Books
from rollout_prof.store.format import CONCURRENT, DEVICE, HOST, TIMELINE
from rollout_prof.store.names import display_path, keys_of, path_of


def step_metrics(books: Books) -> dict[str, float]:
    clock, ledger = (DEVICE, books.on_device) if books.device.cuda else (HOST, books.host)
    window = ledger.last_step
    if window is None or window.step is None:
        return {}
    nodes = books.tree.infos[:]
    keys = keys_of(nodes)
    seconds: Counter[str] = Counter()
    attributed = in_rollouts = 0
    for number, node in enumerate(nodes):
        node_clock = HOST if node.place == CONCURRENT else clock
        time = window.times.get(node_clock, {}).get(number)
        if time is None or node.echo:
            continue
        seconds[f"phase/{display_path(keys[number])}_s"] += time
        if node.place == TIMELINE:
            attributed += time if node.parent == 0 else 0
            above = path_of(keys[number][:-1])
            if node.name == "rollout" and "rollout" not in above and "reward" not in above:
                in_rollouts += time
    seconds["step_s"] = window.lengths[clock]
    seconds["unattributed_s"] = max(0, window.lengths[clock] - attributed)

    values = {"step": float(window.step), **{name: ns / 1e9 for name, ns in seconds.items()}}
    values.update({f"tokens/{name}": float(count) for name, count in window.tokens.items()})
    if in_rollouts and "generated" in window.tokens:
        values["tokens/generated_per_s"] = window.tokens["generated"] / (in_rollouts / 1e9)
    if books.peak_memory is not None:
        values["memory/peak_bytes"] = float(books.peak_memory)
    return {f"rollout_prof/{name}": value for name, value in values.items()}
