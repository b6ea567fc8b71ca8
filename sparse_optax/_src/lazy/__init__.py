"""Running a stock optax transformation on the rows that a gradient lists."""
