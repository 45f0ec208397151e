# Thinking only as long as a problem needs. benchmarks/gsm_plus.py writes the last two files.
# Runs that differ on a tenth of the 200 test problems can be told apart from about 4 points.
extends: custom

task: {name: gsm8k}  # its worked examples are left out for a search that thinks

data:
  files:
    train: data/raw/gsm8k/train.jsonl
    validation: data/raw/gsm-plus/validation.jsonl
    test: data/raw/gsm-plus/test.jsonl
  columns: {}
  limit: {train: 60}

base: {model: HuggingFaceTB/SmolLM3-3B}

sft: {epochs: 0}

rollouts:  # no verifier here learns from them
  problems: 4
  samples: 1
  validation_samples: 1
  sampling: &quick {temperature: 0.6, max_tokens: 512, batch: 48, cache_mb: 6000}

checks: {alike_labels: warn}

step_labels:
  forced:
    rule: forced
    per_problem: 1
    sampling: &long {<<: *quick, max_tokens: 2560, thinking_budget: 2048, batch: 40}

verifiers:
  settled: {backbone: policy, kind: process, step_labels: forced}

search: {<<: *quick, method: sample, n: 1}

searches:
  quick: {method: greedy, verifier: self-certainty}
  full: &full {<<: *long, thinking: true, versus: quick}
  agreement: {<<: *full, thinking_exit: agreement, versus: full}
  # The two costs are 60% and 35% of what `full` samples on validation.
  exit: {<<: *full, thinking_exit: probe, verifier: settled, wanted_cost: 540, versus: full}
  # On validation, this costs as much as `exit`. With `only`, it is a baseline and is never advised.
  budget: {<<: *full, thinking_budget: 352, only: ".", versus: exit}
  escalated: {escalate: [quick, agreement], wanted_cost: 316, versus: full}

recommended: escalated
