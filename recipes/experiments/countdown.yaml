# The three papers where their premise holds: a pretrained model, and puzzles that an early step decides.
extends: custom

task: {name: countdown, options: {puzzles: 4400, cards: 20}}

data: {files: {}, columns: {}, validation_size: 200, test_size: 400, practice: 3200, seed: 1}

base: {model: HuggingFaceTB/SmolLM2-135M-Instruct}

sft: {lora: {rank: 32, alpha: 64}, per_problem: 2, replay: 3200, epochs: 1, batch_size: 8,
      schedule: linear, checkpoints: 1}

rollouts:
  problems: 1500
  samples: 8
  branches: 4
  validation_samples: 8
  layers: auto
  sampling: &sampling {temperature: 0.8, dtype: auto, batch: 32}

step_labels:
  rolled-out: {problems: 400, per_problem: 4, completions: 4, sampling: *sampling}

verifiers:
  value: &probe {backbone: policy}
  outcome: {<<: *probe, kind: outcome}
  process: {<<: *probe, kind: process, step_labels: rolled-out}
  td: &td {<<: *probe, td_lambda: 0.5}
  td-2: {<<: *td, per_problem: 8, seed: 1}
  small-numbers: {<<: *probe, uncertainty: {components: 10}, exclude: &large '3\d ->'}

pairs:
  consistent:
    problems: 200
    search: {<<: *sampling, method: beam, beam: 2, root_width: 12, width: 4, depth: 2, verifier: value}

embedders:
  steps: {pairs: consistent, model: sentence-transformers/all-MiniLM-L6-v2, batch_size: 64}

iteration:
  collect: {problems: 1000, search: {<<: *sampling, method: widening, root_width: 6, width: 2, budget: 600}}
  distil: {}
  reverify: {}
  evaluate: {cross: false}
rounds:
  r1: {after: .}

baselines:
  rejection: {method: rejection, tokens: 400000, sampling: *sampling}

search: {<<: *sampling, budget: 900, verifier: value, aggregate: best}

searches:
  greedy: {method: greedy, batch: 64}
  best-of-n:  # its coverage is what sampling until an exact checker passes would solve
    method: sample
    choose: {cool: {temperature: 0.5}, usual: {}, warm: {temperature: 1.0}, vote: {aggregate: weighted}}
  tree:
    versus: best-of-n
    choose:
      widening: {method: widening, root_width: 6, width: 2}
      beam: &beam {method: beam, beam: 3, root_width: 20, width: 4}
      best-first: {method: best-first, root_width: 20, width: 4}

  beam: {<<: *beam, versus: best-of-n}
  merged: {<<: *beam, merge: embedding, embedder: steps, versus: beam}
  td: {<<: *beam, verifier: td, versus: beam}
  ensemble: {<<: *beam, verifier: [td, td-2], versus: beam}
  outcome: {<<: *beam, verifier: outcome, versus: beam}
  process: {<<: *beam, verifier: process, versus: beam}
  shifted: &shifted {<<: *beam, verifier: small-numbers, only: *large}
  shifted-thompson: {<<: *shifted, select: thompson, versus: shifted}

recommended: tree
