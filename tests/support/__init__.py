"""What the Python tests share: running the program, made-up checkpoints, and the oracles."""
