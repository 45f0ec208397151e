# The three papers where their premise holds: a pretrained model, and puzzles that an early step decides.
extends: custom

task: {name: countdown, options: {puzzles: 4400, cards: 20}}

data: {files: {}, columns: {}, validation_size: 200, test_size: 400, practice: 3200, seed: 1}

base: {model: HuggingFaceTB/SmolLM2-135M-Instruct}

sft: {lora: {rank: 32, alpha: 64}, per_problem: 2, replay: 3200, epochs: 1, batch_size: 8,
      schedule: linear, checkpoints: 1}

rollouts:
  problems: 1000
  samples: 8
  branches: 4
  validation_samples: 8
  layers: auto
  sampling: &sampling {temperature: 0.8, dtype: auto, batch: 32}

step_labels:
  rolled-out: {problems: 150, per_problem: 4, completions: 3, sampling: *sampling}

verifiers:
  value: &probe {backbone: policy, layers: [22], penalties: [1.0, 0.1]}
  outcome: {<<: *probe, kind: outcome}
  process: {<<: *probe, kind: process, step_labels: rolled-out}
  td: &td {<<: *probe, td_lambda: 0.5}
  td-2: {<<: *td, layers: [26], per_problem: 8, seed: 1}
  small-targets: {<<: *probe, uncertainty: {components: 10}, exclude: &large '-> [2-9]\d'}

pairs:
  consistent:
    problems: 60
    search: {<<: *sampling, method: beam, beam: 2, root_width: 6, width: 3, depth: 2, verifier: value}

embedders:
  steps: {pairs: consistent, model: sentence-transformers/all-MiniLM-L6-v2, batch_size: 16, epochs: 3}

iteration:
  collect:
    problems: 600
    search: &tree {<<: *sampling, method: widening, root_width: 2, width: 1, fading: 0.85,
                   avoid_repeats: true, budget: 600, batch: 64}
  distil: {start: policy, learning_rate: 3.0e-4, replay: 100}
  reverify: {mode: keep}
  evaluate: {cross: false}
rounds:
  r1: {after: .}

baselines:  # with the tokens that the round samples
  rejection: {method: rejection, tokens: 173000, most_problems: 600, sampling: *sampling}

search: {<<: *sampling, verifier: value, aggregate: best}

searches:
  greedy: {method: greedy, batch: 64}
  best-of-n:  # with the tree's mean tokens
    method: sample
    n: 6
    choose: &temperatures {usual: {}, cool: {temperature: 0.6}, cold: {temperature: 0.4},
                           warm: {temperature: 1.0}}
  until-accepted:  # with the tree's limit. It stops at the first solution that the probe believes.
    <<: {method: sample, budget: 600, batch: 64, versus: best-of-n, choose: *temperatures}
    aggregate: weighted
    early_stop: beta
    stop_confidence: 0.7
    wave: 1
  tree: {<<: *tree, versus: best-of-n}
  tree-versus-stopping: {<<: *tree, versus: until-accepted}

  beam: &beam {method: beam, beam: 2, root_width: 6, width: 3, versus: best-of-n}
  unmerged: {<<: *beam, merge: none, versus: beam}
  merged: {<<: *beam, merge: embedding, embedder: steps, versus: beam}
  td: {<<: *beam, verifier: td, versus: beam}
  ensemble: {<<: *beam, verifier: [td, td-2], versus: beam}
  outcome: {<<: *beam, verifier: outcome, versus: beam}
  process: {<<: *beam, verifier: process, versus: beam}
  shifted: &shifted {<<: *beam, verifier: small-targets, only: *large, versus: null}
  shifted-thompson: {<<: *shifted, select: thompson, versus: shifted}

recommended: tree
