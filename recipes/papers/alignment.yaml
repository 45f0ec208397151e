# TS-LLM's RLHF task, with its models and settings.
# It needs 5 GB on a GPU, and room for its batches.
extends: custom

task: {name: alignment, chat: false}

data:
  files: {}
  hub:
    train: {id: Dahoas/synthetic-instruct-gptj-pairwise, split: train}
  columns: {solution: chosen}
  validation_size: 100
  test_size: 3000
  clean: true

base: {model: vicgalle/gpt2-open-instruct-v1}

sft: {epochs: 0, checkpoints: 1, batch_size: 32, learning_rate: 2.0e-5}

reward: {model: OpenAssistant/reward-model-deberta-v3-large-v2, range: [-8, 8]}

rollouts:
  samples: 50
  sampling: &sampling {top_k: 50, backend: vllm, dtype: bfloat16}

verifiers:
  value: {kind: token, epochs: 2, batch_size: 128, learning_rate: 2.0e-5}

iteration:
  collect:
    search: {node: token, width: 50, n: 10, simulations: 5, trees: cleared, dtype: bfloat16}
    paths: returned
  distil: {keep: 5, epochs: 3}
  reverify: {}
  evaluate: {}

rounds:
  r1: {after: .}

# 30,000 prompts, 64 tokens an answer, and the paper's number of answers a prompt.
baselines:
  rejection: {method: rejection, tokens: 19200000, keep: 5, sampling: *sampling}
  ppo: {method: ppo, tokens: 38400000, critic: value, learning_rate: 1.0e-5, sampling: {top_k: 50}}

search: {top_k: 50, dtype: bfloat16, verifier: value, aggregate: best}

searches:
  greedy: {method: greedy}
  best-of-n: {method: sample, n: 50, reward_candidates: true}
  samples-10: {method: sample, n: 10, reward_candidates: true}
  majority: {method: sample, n: 10, aggregate: majority}
  beam: {method: beam, beam: 1, node: token, width: 50}
  dfs: {method: dfs, node: token, width: 50}
  mcts: {method: mcts, node: token, width: 50}
  mcts-alpha: {method: mcts-alpha, node: token, width: 50, simulations: 10}
  # The paper allows 5,000 forward passes, and each of those gives 50 children.
  mcts-rollout: &rollout {method: mcts-rollout, node: token, width: 50, budget: 250000}
  mcts-rollout-10: {<<: *rollout, n: 10, reward_candidates: true}

recommended: mcts-alpha

flows: {gpus: {label: 1}}  # for the reward model
