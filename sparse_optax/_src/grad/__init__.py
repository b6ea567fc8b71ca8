"""`grad`, `value_and_grad`, `lookup` and `embedding_bag`."""
