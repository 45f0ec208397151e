# The default recipe: the Game of 24, from nothing, on a CPU. docs/settings.md lists every key.
seed: 0

task:
  name: game24

trials: {}

data:
  files: {}
  columns: {}
  test_size: 362
  validation_size: 100
  practice: 96000  # random legal games, none from a validation or test puzzle

base:
  config:
    model_type: gpt2
    n_embd: 96
    n_layer: 3
    n_head: 3
    n_inner: 288
    n_positions: 96
    activation_function: relu
    tie_word_embeddings: false
    attn_pdrop: 0.0
    embd_pdrop: 0.0
    resid_pdrop: 0.0
  epochs: 1
  batch_size: 48
  optimiser: muon
  learning_rate: 6.0e-3
  weight_decay: 0.05
  schedule: trapezoid

adapting: {}
rungs: {}

sft:
  per_problem: 12
  replay: 9000  # practice games, so that the policy stays honest about games that miss
  epochs: 1
  batch_size: 48
  optimiser: muon
  learning_rate: 1.5e-3
  schedule: linear
  checkpoints: 2

rollouts:
  samples: 40
  validation_samples: 32
  sampling: {batch: 48}

pools: {}

step_labels: {}

verifiers:
  value:
    batch_size: 48
    optimiser: muon
    learning_rate: 2.0e-3
    head_learning_rate: 1.0e-3
    schedule: linear
    td_lambda: 0.5
    td_warmup: 300
    uncertainty: {components: 10}

heads: {}

pairs:
  consistent:
    route: consistency
    problems: 400
    per_expansion: 40
    continuations: 2
    search: {method: beam, beam: 2, root_width: 30, width: 10, depth: 2, verifier: value}

embedders:
  steps:
    pairs: consistent
    steps: 400
    batch_size: 128
    optimiser: muon
    learning_rate: 3.0e-3
    schedule: linear

reward: {}
reward_models: {}

iteration:
  collect:
    search: {method: mcts-alpha, n: 4, c_init: 0.3, temperature: 0.7, root_width: 24, width: 6,
             budget: 1000}
  distil: {keep: 12, replay: 3000, epochs: 3}
  reverify: {}
  evaluate: {}

rounds:
  r1: {after: .}  # a second would be `r2: {after: rounds/r1}`

baselines: {}

search: {temperature: 0.6, budget: 1500}

searches:
  greedy: {method: greedy}
  best-of-n: {method: sample, temperature: 0.45, verifier: value, aggregate: best}
  beam: {method: beam, beam: 8, root_width: 40, width: 4, verifier: value, aggregate: best}
  thompson: {method: beam, beam: 8, root_width: 40, width: 4, verifier: value, aggregate: best,
             select: thompson}
  best-first: {method: best-first, n: 8, root_width: 60, width: 12, verifier: value,
               aggregate: best, merge: embedding, embedder: steps}
  widening: {method: widening, root_width: 6, width: 2, verifier: value, aggregate: best}

recommended: best-first

compute: {processes: 2}  # a model this small gains more from processes than from threads
