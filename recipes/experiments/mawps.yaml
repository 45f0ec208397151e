# Word problems with SmolLM2-360M as it is, on a CPU. It trains a probe on the model's own states.
extends: custom

task:
  name: mawps

data:
  files:
    train: data/raw/mawps/all.jsonl
    svamp: data/raw/svamp/SVAMP.json
  columns: {}
  group: pattern  # many questions differ only in their names and numbers
  per_group: 1
  validation_size: 80
  test_size: 300
  limit: {train: 400, svamp: 60}

base: {model: HuggingFaceTB/SmolLM2-360M-Instruct}

sft: {epochs: 0}

rollouts:
  samples: 6
  validation_samples: 12
  layers: auto
  sampling: &sampling {temperature: 0.7, max_tokens: 128, batch: 13, cache_mb: 1100, dtype: auto}

pools:
  test: {samples: 12}
  svamp: {samples: 8}

verifiers:
  probe: {backbone: policy}

search: *sampling

searches:
  greedy: {method: greedy, batch: 80}
  majority: &vote {method: sample, n: 12}
  best:
    verifier: probe
    versus: majority
    choose:
      weighted: *vote
      odds: {<<: *vote, normalise: odds}
      odds-squared: {<<: *vote, normalise: odds, sharpness: 2}
      best-of-n: {<<: *vote, aggregate: best}
      weighted-8: {method: sample, n: 8}  # about as many tokens as the beam
      beam: {method: beam, beam: 2, width: 4, batch: 20}
  weighted: {<<: *vote, verifier: probe, versus: majority}
  majority-8: {method: sample, n: 8, versus: best}
  self-certainty: {<<: *vote, verifier: self-certainty, normalise: odds, versus: majority}
  majority-early: {<<: *vote, early_stop: beta, versus: majority}
  weighted-early: {<<: *vote, verifier: probe, early_stop: beta, stop_confidence: 0.8, versus: majority}
  svamp-majority: {method: sample, n: 8, split: svamp}
  svamp-weighted: {method: sample, n: 8, split: svamp, verifier: probe}

recommended: best

compute: {processes: 2}
