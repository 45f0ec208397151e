# Fetch on MATH500, with an ensemble of two process verifiers.
# It needs 25 GB on a GPU, and room for its batches.
extends: math

rollouts:
  samples: 16
  sampling: &sampling {backend: vllm, dtype: bfloat16}

step_labels:  # the paper has Math-Shepherd's own, which `file` imports
  shepherd: {per_problem: 8, completions: 8, rule: hard, sampling: *sampling}

verifiers:
  value: &process {kind: process, step_labels: shepherd, batch_size: 4, accumulation: 32,
                   learning_rate: 2.0e-6, head_learning_rate: 2.0e-4, gradient_checkpointing: true}
  second: {<<: *process, seed: 1}

pairs:
  consistent:
    route: consistency
    per_expansion: 3
    continuations: 2
    horizon: solution
    search: {<<: *sampling, method: best-first, width: 5, temperature: 0.8, verifier: value}

embedders:
  steps: {pairs: consistent, model: princeton-nlp/sup-simcse-roberta-large, batch_size: 128,
          learning_rate: 1.0e-6, pooling: cls}

search: {merge: none, temperature: 0.8, backend: vllm, dtype: bfloat16, batch: 128}

searches:  # Fetch's table 1
  greedy: {method: greedy}
  majority: {method: sample, n: 10}
  best-of-n: {method: sample, n: 10, aggregate: best, verifier: value}
  weighted: {method: sample, n: 10, verifier: value}

  baseline: {<<: &plain {verifier: value}, method: best-first, width: 5}
  merged: {<<: &merged {verifier: value, merge: embedding, embedder: steps},
           method: best-first, width: 5, versus: baseline}
  steadied: {<<: &steadied {verifier: [value, second]}, method: best-first, width: 5, versus: baseline}
  both: {<<: &both {verifier: [value, second], merge: embedding, embedder: steps},
         method: best-first, width: 5, versus: baseline}

  beam: &beam {<<: *plain, method: beam, beam: 5, width: 5}
  beam-merged: {<<: [*merged, *beam], versus: beam}
  beam-steadied: {<<: [*steadied, *beam], versus: beam}
  beam-both: {<<: [*both, *beam], versus: beam}

  litesearch: &litesearch {<<: *plain, method: litesearch, width: 5}
  litesearch-merged: {<<: [*merged, *litesearch], versus: litesearch}
  litesearch-steadied: {<<: [*steadied, *litesearch], versus: litesearch}
  litesearch-both: {<<: [*both, *litesearch], versus: litesearch}

  mcts: &mcts {<<: *plain, method: mcts-simulate, root_width: 8, width: 4}
  mcts-merged: {<<: [*merged, *mcts], versus: mcts}
  mcts-steadied: {<<: [*steadied, *mcts], versus: mcts}
  mcts-both: {<<: [*both, *mcts], versus: mcts}

recommended: both
