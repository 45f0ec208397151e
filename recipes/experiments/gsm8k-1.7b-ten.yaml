# `gsm8k-1.7b` with votes of ten, and without its step search.
# Runs that differ on a fifth of the 300 test problems can be told apart from about 5 points.
extends: gsm8k-1.7b

searches:
  greedy: {method: greedy, batch: 100}
  weighted: &vote {method: sample, n: 10, verifier: probe, batch: 12, versus: majority}
  majority: {method: sample, n: 10, batch: 12}
  majority-early: {method: sample, n: 10, early_stop: beta, stop_confidence: 0.85, wave: 1,
                   versus: majority}
  weighted-early: {<<: *vote, early_stop: beta, stop_confidence: 0.8, wave: 1}  # as in `mawps`
  five: {<<: *vote, n: 5, versus: greedy}
  best:
    <<: *vote
    choose_within: 570  # half the tokens of the majority
    choose:
      early-80: &early {early_stop: beta, stop_confidence: 0.8, wave: 1}
      early-70: {<<: *early, stop_confidence: 0.7}
      early-60: {<<: *early, stop_confidence: 0.6}
      five: {n: 5}
