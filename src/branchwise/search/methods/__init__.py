"""One file an algorithm: a generator that takes a Tree and returns the solutions found."""
