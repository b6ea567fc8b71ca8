"""`SparseGrad`, and the flat arrays that we compute with."""
