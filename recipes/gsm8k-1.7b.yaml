# GSM8K with SmolLM2-1.7B as it is, on a CPU: votes, early stopping and a beam, with a probe.
# Runs that differ on a fifth of the 300 test problems can be told apart from about 5 points.
extends: custom

task: {name: gsm8k}

data:
  files:
    train: data/raw/gsm8k/train.jsonl
    test: data/raw/gsm8k/test.jsonl
  columns: {}
  validation_size: 500
  limit: {train: 150, validation: 50, test: 300}

base: {model: HuggingFaceTB/SmolLM2-1.7B-Instruct}

sft: {epochs: 0}

rollouts:
  samples: 4
  validation_samples: 8
  layers: auto
  sampling: &sampling {temperature: 0.7, max_tokens: 256, dtype: int8, batch: 20, cache_mb: 6000}

pools:
  test: {samples: 8}

verifiers:
  probe: {backbone: policy}

search: {<<: *sampling, step_tokens: 96, keep_draws: .progress/draws}

searches:
  greedy: {method: greedy, batch: 100}
  majority: {method: sample, n: 8}
  weighted: {method: sample, n: 8, verifier: probe, versus: majority}
  beam: {method: beam, beam: 2, root_width: 4, width: 3, verifier: probe, versus: majority}
  best:  # each takes about half the tokens of the majority
    verifier: probe
    versus: majority
    choose:
      early: {method: sample, n: 8, early_stop: beta, stop_confidence: 0.7, wave: 1}
      four: {method: sample, n: 4}

recommended: best
