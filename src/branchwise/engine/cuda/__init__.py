"""What makes a model fast on a GPU. Each part is compared with a plain one on first use."""
