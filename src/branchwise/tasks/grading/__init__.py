"""Finding the answer in a solution, and judging it."""
