# UVM under a real shift: a probe that learned on MAWPS meets SVAMP's variations and GSM8K.
# Runs that differ on a tenth of the 200 SVAMP problems can be told apart from about 4.5 points.
extends: mawps

data.files:
  train: data/raw/mawps/all.jsonl
  svamp: data/raw/svamp/SVAMP.json
  grade-school: data/raw/gsm8k/test.jsonl
data.limit: {train: 400, svamp: 200, grade-school: 100}

pools:
  test: {samples: 8}

heads:
  uvm: {verifier: probe}

search: {temperature: 0.7, max_tokens: 128, step_tokens: 64, dtype: auto, batch: 48, cache_mb: 1600,
         keep_draws: .progress/draws, verifier: uvm}

searches:
  mawps: &vote {method: sample, n: 5}
  mawps-lcb: &lcb {<<: *vote, aggregate: lcb}
  svamp: {<<: *vote, split: svamp}
  svamp-lcb: {<<: *lcb, split: svamp}
  gsm8k: {<<: *vote, split: grade-school}
  gsm8k-lcb: {<<: *lcb, split: grade-school}

  svamp-beam: &beam {method: beam, beam: 2, root_width: 4, width: 3, split: svamp}
  svamp-thompson: {<<: *beam, select: thompson, versus: svamp-beam}

recommended: mawps
