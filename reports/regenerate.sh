#!/bin/sh
# Makes every report in this folder again, from new runs. Run it as `make reports`.
set -eu
program="${BIN:-.venv/bin}/rollout-prof"
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT

publish() {
    mkdir -p "reports/$1"
    "$program" report "$runs/$1" -o "reports/$1/report.txt"
    for format in md json csv; do
        "$program" report "$runs/$1" --format "$format" -o "reports/$1/report.$format"
    done
    "$program" trace "$runs/$1" --steps "$2" -o "reports/$1/trace.json.gz"
}

"$program" demo -o "$runs/demo" >/dev/null
publish demo 1:4

for type in bf16 fp8; do
    OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo "${BIN:-.venv/bin}/torchrun" --nproc-per-node 2 \
        --master-addr 127.0.0.1 --local-addr 127.0.0.1 \
        reports/fp8_job.py "$runs/fsdp2-$type" $([ "$type" = fp8 ] && echo --fp8)
    publish "fsdp2-$type" 1:2
done

"$program" demo -o "$runs/smollm2" --model HuggingFaceTB/SmolLM2-135M-Instruct >/dev/null
publish smollm2 1:2
