# Fetch on real text: four ways to merge a search's steps, and its ways to steady the verifier.
# Runs that differ on a tenth of the 300 test problems can be told apart from about 3.5 points.
extends: mawps

rollouts.sampling: {temperature: 0.7, max_tokens: 128, batch: 16, cache_mb: 2400, dtype: int8}

pools: {}

verifiers:
  probe: {backbone: policy}
  td: &td {backbone: policy, td_lambda: 0.8}
  td-upper: {<<: *td, layers: [28]}  # a probe's fit has no randomness, so members differ by layer

pairs:
  consistent:
    problems: 120
    per_expansion: 6
    search: {method: tree-sample, n: 1, depth: 1, width: 4, temperature: 0.7, max_tokens: 128,
             step_tokens: 64, dtype: int8, batch: 30, cache_mb: 1600}

embedders:
  tuned: {pairs: consistent, model: &stock sentence-transformers/all-MiniLM-L6-v2, epochs: 2}

search: {method: beam, beam: 4, width: 4, verifier: probe, temperature: 0.7, max_tokens: 128,
         step_tokens: 64, dtype: int8, batch: 32, cache_mb: 1600, keep_draws: .progress/draws,
         save_trees: true}

searches:
  exact: {merge: exact}
  stock: &merged
    merge: embedding
    embedder: *stock
    choose:  # of equals the first wins, so the cheapest comes first
      far: {merge_distance: 0.3}
      near: {merge_distance: 0.15}
  tuned: {<<: *merged, embedder: tuned}
  policy-states:
    merge: embedding
    embedder: policy-states
    choose:
      far: {merge_distance: 0.04}
      near: {merge_distance: 0.02}

  best-first: {method: best-first}
  best-first-tuned:
    method: best-first
    merge: embedding
    embedder: tuned
    versus: best-first
    choose:
      farthest: {merge_distance: 0.6}
      farther: {merge_distance: 0.45}
      far: {merge_distance: 0.3}

  narrow: &narrow {beam: 2, root_width: 4, width: 3}  # saves tokens without an embedder
  td: {<<: *narrow, verifier: td, versus: narrow}
  ensemble: {<<: *narrow, verifier: [td, td-upper], versus: narrow}

recommended: narrow
