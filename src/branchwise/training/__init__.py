"""Training of the policy, the verifiers and the embedder."""
