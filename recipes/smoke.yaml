# Every kind of stage at toy size. It shows that the pipeline runs; its accuracy means nothing.
data.limit: {train: 24, validation: 6, test: 8}
data.practice: 600

base:
  config: {model_type: llama, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1,
           num_attention_heads: 2, max_position_embeddings: 256}
  steps: 60
  optimiser: muon
  learning_rate: 2.0e-2

sft: {steps: 8, learning_rate: 1.0e-3, checkpoints: 2, lora: {rank: 4}}

rollouts: {samples: 4, validation_samples: 4}

checks: {alike_labels: warn}  # so small a model may solve nothing

step_labels:
  rolled-out: {per_problem: 2, completions: 2}

verifiers:
  value: {steps: 8, learning_rate: 1.0e-3, td_lambda: 0.8, td_warmup: 4}
  outcome: {kind: outcome, steps: 8, learning_rate: 1.0e-3, lora: {rank: 4}}
  process: {kind: process, step_labels: rolled-out, steps: 8, learning_rate: 1.0e-3}

heads:
  uvm: {verifier: value, steps: 8}

pairs:
  consistent: {route: consistency, problems: 8, same_below: 0.03, different_above: 0.03}
  judged: {route: prompting, judge: models/policy, problems: 4, per_expansion: 2}

embedders:
  steps: {pairs: consistent, steps: 8, learning_rate: 1.0e-3}

iteration:
  collect: {search: {n: 2, width: 3, simulations: 2}}
  distil: {}
  reverify: {steps: 4}
  evaluate: {cross: true}

rounds:
  r1: {after: .}
  r2: {after: rounds/r1, mode: continue}

baselines:
  rejection: {method: rejection, tokens: 3000}
  ppo: {method: ppo, tokens: 1500, problems: 4, samples: 4, critic: value, learning_rate: 1.0e-4}
  grpo: {method: grpo, tokens: 1500, problems: 4, samples: 4, learning_rate: 1.0e-4}

search: {beam: 2, width: 3}

searches:
  greedy: {method: greedy}
  beam: {method: beam, verifier: value, outcome_verifier: outcome, merge: embedding,
         embedder: steps, save_trees: true, calibrate: true}
  ensemble: {method: mcts-alpha, verifier: [uvm, process], select: thompson, path_score: min}

recommended: beam

compute: {}
