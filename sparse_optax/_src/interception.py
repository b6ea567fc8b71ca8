"""The place where `sparsify` meets our transformations."""

import jax

# While `sparsify` traces a step, this holds a function that stands in for the
# outermost stage of ours: `interceptor(update, updates, state, params)`, where
# `update` takes the last three and returns `(updates, state)`.
interceptor = jax.make_user_context(None)
