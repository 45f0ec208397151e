# Fetch's embedder on real text, on a CPU: SmolLM2's sibling steps on GSM8K, labelled by both routes.
extends: gsm8k-cpu

task: {name: gsm8k, shots: 1}

data.limit: {train: 32, validation: 2, test: 24}

rollouts: {samples: 1, validation_samples: 1, sampling: {max_tokens: 8}}  # no verifier needs them

verifiers: {}

pairs:
  consistent:
    route: consistency
    per_expansion: 8
    search: &siblings {method: tree-sample, n: 1, depth: 1, width: 5, step_tokens: 32,
                       temperature: 0.7}
  judged:
    route: prompting
    judge: HuggingFaceTB/SmolLM2-135M-Instruct
    per_expansion: 8
    search: *siblings

embedders:
  consistent: &encoder {pairs: consistent, model: sentence-transformers/all-MiniLM-L6-v2, epochs: 2}
  judged: {<<: *encoder, pairs: judged}

searches:
  merged: {method: tree-sample, n: 1, split: validation, max_tokens: 64, merge: embedding,
           embedder: consistent}

recommended: merged
