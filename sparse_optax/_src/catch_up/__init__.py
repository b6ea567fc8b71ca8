"""What the exact optimizers owe the rows that they skip."""
