"""Dtypes, ids, trees and checks, and the parts of JAX that may change."""
