# Spending only what a word problem needs: a larger model when unsure, and a vote that stops early.
extends: mawps

data.validation_size: 150
data.test_size: 200
data.limit: {train: 400, svamp: 200}

rollouts:
  samples: 6
  validation_samples: 32
  layers: auto
  sampling: &sampling {temperature: 0.7, max_tokens: 128, batch: 8, dtype: auto}

pools: {}

search: *sampling

searches:
  small: {method: greedy, verifier: probe, batch: 64}
  large: {method: greedy, policy: HuggingFaceTB/SmolLM2-1.7B-Instruct, batch: 64, versus: small}
  escalated: {escalate: [small, large], wanted_loss: 0.05, versus: large}
  sure: {escalate: [small, large], wanted_loss: 0.05, least_confidence: 0.9, versus: large}

  vote: &vote {method: sample, n: 32, verifier: probe}
  early: {<<: *vote, early_stop: beta, versus: vote}
  sure-vote: {<<: *vote, calibrate: true, least_confidence: 0.9, versus: vote}
  svamp-vote: {<<: *vote, split: svamp}
  svamp-early: {<<: *vote, early_stop: beta, split: svamp, versus: svamp-vote}

recommended: escalated

compute: {}
