"""What makes a model fast on a CPU. Each part agrees with a plain one, which a test shows."""
