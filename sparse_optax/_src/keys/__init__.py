"""Raw keys, and the vocabulary that gives them rows."""
