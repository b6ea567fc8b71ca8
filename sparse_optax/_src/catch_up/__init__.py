"""The closed form of the steps that a skipped row has missed."""
