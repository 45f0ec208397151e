# PrOntoQA on a CPU, with a small model trained from nothing on the worked solutions.
task: {name: prontoqa, shots: 0}

data:
  files:
    train: data/raw/prontoqa/all.jsonl
    test: data/raw/prontoqa/test.jsonl
  columns: {}
  validation_size: 100
  clean: true  # all.jsonl holds the test problems too

base:
  config: {model_type: llama, hidden_size: 96, intermediate_size: 192, num_hidden_layers: 3,
           num_attention_heads: 4, max_position_embeddings: 320}
  epochs: 14  # it learns to deduce in 5, but to tell true from false only near the end
  batch_size: 16
  optimiser: muon
  learning_rate: 4.0e-3
  weight_decay: 0.05
  schedule: trapezoid

sft: {epochs: 0}  # the base model has learned the same solutions

rollouts: {samples: 3, validation_samples: 4}

verifiers:
  value: {batch_size: 16, optimiser: muon, learning_rate: 1.0e-3, schedule: linear}

pairs: {}
embedders: {}
rounds: {}

search: {temperature: 1.0, budget: 400}

searches:
  greedy: {method: greedy}
  majority: {method: sample}
  beam: {method: beam, beam: 2, width: 3, verifier: value, versus: majority}

recommended: beam
