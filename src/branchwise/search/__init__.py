"""The search tree, the algorithms, and the parts that they are handed."""
