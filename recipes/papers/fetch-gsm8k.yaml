# Fetch's ablation on GSM8K: merging, variance reduction, and both.
# It needs 25 GB on a GPU, and room for its batches.
extends: gsm8k

sft: {epochs: 2, checkpoints: 1, batch_size: 16, accumulation: 8, learning_rate: 5.0e-6,
      schedule: linear}

rollouts:
  samples: 16
  sampling: {backend: vllm, dtype: bfloat16}

verifiers:
  value: &value {batch_size: 16, accumulation: 8, learning_rate: 2.0e-6, head_learning_rate: 2.0e-4}
  td-1: {<<: *value, td_lambda: 0.8}
  td-2: {<<: *value, td_lambda: 0.8, seed: 1}

pairs:
  consistent:
    route: consistency
    per_expansion: 3
    search: {method: best-first, width: 10, temperature: 0.8, verifier: value,
             backend: vllm, dtype: bfloat16}

embedders:
  steps: {pairs: consistent, model: princeton-nlp/sup-simcse-roberta-large, batch_size: 128,
          learning_rate: 1.0e-6}

search: {method: best-first, width: 10, temperature: 0.8, backend: vllm, dtype: bfloat16, batch: 128}

searches:
  baseline: {merge: none, verifier: value}
  merged: {merge: embedding, embedder: steps, verifier: value}
  steadied: {merge: none, verifier: [td-1, td-2]}
  both: {merge: embedding, embedder: steps, verifier: [td-1, td-2]}

recommended: both
