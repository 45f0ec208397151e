# GSM8K with SmolLM2-1.7B as it is, on a CPU: votes of four, early stopping and a step search.
# Runs that differ on a fifth of the 300 test problems can be told apart from about 5 points.
extends: custom

task: {name: gsm8k}

data:
  files:
    train: data/raw/gsm8k/train.jsonl
    test: data/raw/gsm8k/test.jsonl
  columns: {}
  group: question  # as for the published figures; no test problem used has a variant in training
  validation_size: 500
  limit: {train: 120, validation: 36, test: 300}

base: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct}

sft: {epochs: 0}

rollouts:
  samples: 4
  validation_samples: 6
  layers: auto
  sampling: &sampling {temperature: 0.7, max_tokens: 256, dtype: int8, batch: 20, cache_mb: 6000}

pools:
  test: {samples: 4}

verifiers:
  probe: {backbone: policy}

search: {<<: *sampling, step_tokens: 96, keep_draws: .progress/draws}

searches:
  greedy: {method: greedy, batch: 100}
  majority: &vote {method: sample, n: 4}
  weighted: {<<: *vote, verifier: probe, versus: majority}
  majority-early: &early {<<: *vote, early_stop: beta, stop_confidence: 0.85, wave: 1, versus: majority}
  best:
    <<: *early
    verifier: probe
    choose:
      early-60: {stop_confidence: 0.6}
      early-70: {stop_confidence: 0.7}
  steps:  # four steps at each depth, so about as many tokens as the votes
    verifier: probe
    versus: weighted
    choose:
      beam: {method: beam, beam: 2, root_width: 4, width: 2}
      rebase: {method: rebase, n: 4}

recommended: best
