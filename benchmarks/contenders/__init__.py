"""What is timed. Each module runs in a process and an environment of its own."""
