"""Training data: rollouts, their labels, pairs of steps, and the checks on them."""
