# `gsm8k-1.7b` with votes of 32, a better-trained probe, and wider step searches.
# Runs that differ on a fifth of the 660 test problems can be told apart from about 3.5 points.
# It needs 4 GB on a GPU for its weights, and about 70 GB with the caches of its four processes.
extends: gsm8k-1.7b

data.group: null
data.clean: true  # test problem 633 has a variant in training
data.limit: {train: 1000, validation: 150, test: 660}

rollouts:
  samples: 8
  validation_samples: 32
  layers: &layers [18]  # of 24; each further layer would store 3 GB more
  sampling: &sampling {temperature: 0.7, max_tokens: 320, dtype: auto, batch: 16, cache_mb: 14000}

pools:
  test: {samples: 32}

verifiers:
  probe: {backbone: policy, layers: *layers}

search: {<<: *sampling, step_tokens: 96}

searches:
  greedy: {method: greedy, batch: 256}
  majority: &vote {method: sample, n: 32}
  weighted: {<<: *vote, verifier: probe, versus: majority}
  majority-early: {<<: *vote, early_stop: beta, stop_confidence: 0.85, versus: majority}
  best:
    verifier: probe
    versus: majority
    batch: 6  # they replay the pools, whose states are read in order
    choose_within: 2000  # half the tokens of the majority
    choose:
      early-70: &early {<<: *vote, early_stop: beta, stop_confidence: 0.7}
      early-80: {<<: *early, stop_confidence: 0.8}
      early-90: {<<: *early, stop_confidence: 0.9}
      fourteen: {method: sample, n: 14}
  steps:
    verifier: probe
    versus: best
    batch: 96
    cache_mb: 30000
    choose_within: 2000
    choose:
      beam: {method: beam, beam: 7, root_width: 14, width: 2}
      narrow-beam: {method: beam, beam: 4, width: 4}
      rebase: {method: rebase, n: 14}

compute: {processes: 4}
