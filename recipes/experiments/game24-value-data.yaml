# TS-LLM's ablation of the verifier's data: rollouts of all checkpoints (mixed), as many of the
# last one alone (pure), and a third of those (pure-less).
sft.checkpoints: 3
rollouts.samples: 51

verifiers:
  value: &mixed {batch_size: 48, optimiser: muon, learning_rate: 2.0e-3, head_learning_rate: 1.0e-3,
                 schedule: linear, per_problem: 48}
  pure: {<<: *mixed, last_checkpoint: true}
  pure-less: {<<: *mixed, last_checkpoint: true, per_problem: 16}

pairs: {}
embedders: {}
rounds: {}

search: {method: mcts-alpha, temperature: 0.6, root_width: 40, width: 8, c_init: 0.3}

searches:
  mixed: {verifier: value}
  pure: {verifier: pure}
  pure-less: {verifier: pure-less}

recommended: mixed
