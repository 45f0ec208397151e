# Fetch on GSM8K: four searches, each with merging, with variance reduction, and with both.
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
    horizon: solution
    search: {method: best-first, width: 10, temperature: 0.8, verifier: value,
             backend: vllm, dtype: bfloat16}

embedders:
  steps: {pairs: consistent, model: princeton-nlp/sup-simcse-roberta-large, batch_size: 128,
          learning_rate: 1.0e-6, pooling: cls}

search: {merge: none, temperature: 0.8, backend: vllm, dtype: bfloat16, batch: 128}

searches:  # Fetch's table 1
  greedy: {method: greedy}
  majority: {method: sample, n: 10}
  best-of-n: {method: sample, n: 10, aggregate: best, verifier: value}
  weighted: {method: sample, n: 10, verifier: value}

  baseline: {<<: &plain {verifier: value}, method: best-first, width: 10}
  merged: {<<: &merged {verifier: value, merge: embedding, embedder: steps},
           method: best-first, width: 10, versus: baseline}
  steadied: {<<: &steadied {verifier: [td-1, td-2]}, method: best-first, width: 10, versus: baseline}
  both: {<<: &both {verifier: [td-1, td-2], merge: embedding, embedder: steps},
         method: best-first, width: 10, versus: baseline}

  beam: &beam {<<: *plain, method: beam, beam: 5, width: 5}
  beam-merged: {<<: [*merged, *beam], versus: beam}
  beam-steadied: {<<: [*steadied, *beam], versus: beam}
  beam-both: {<<: [*both, *beam], versus: beam}

  litesearch: &litesearch {<<: *plain, method: litesearch, width: 10}
  litesearch-merged: {<<: [*merged, *litesearch], versus: litesearch}
  litesearch-steadied: {<<: [*steadied, *litesearch], versus: litesearch}
  litesearch-both: {<<: [*both, *litesearch], versus: litesearch}

  mcts: &mcts {<<: *plain, method: mcts-simulate, root_width: 8, width: 4}
  mcts-merged: {<<: [*merged, *mcts], versus: mcts}
  mcts-steadied: {<<: [*steadied, *mcts], versus: mcts}
  mcts-both: {<<: [*both, *mcts], versus: mcts}

recommended: both
