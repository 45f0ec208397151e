"""From rollouts to training data."""
