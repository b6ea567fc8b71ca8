"""Optax optimizers whose cost follows the batch, not the embedding table."""

import importlib as _importlib

from sparse_optax import exact
from sparse_optax._src import pickles as _pickles
from sparse_optax._src.base.warning import DenseGradientWarning
from sparse_optax._src.grad.gradients import grad, value_and_grad
from sparse_optax._src.grad.lookups import embedding_bag, lookup
from sparse_optax._src.inspection.in_place import assert_in_place, explain
from sparse_optax._src.keys.keyed import Keyed, KeyedVocabulary
from sparse_optax._src.keys.keys import as_keys, from_keys
from sparse_optax._src.keys.vocabulary import Vocabulary
from sparse_optax._src.lazy.lazy import lazy
from sparse_optax._src.optimizers.adagrad import (
    AdagradState,
    RowwiseAdagradState,
    adagrad,
    adagrad_effective_lr,
    rowwise_adagrad,
    scale_by_adagrad,
    scale_by_rowwise_adagrad,
)
from sparse_optax._src.optimizers.adam import (
    AdamState,
    RowwiseAdamState,
    adam,
    rowwise_adam,
    scale_by_adam,
    scale_by_rowwise_adam,
)
from sparse_optax._src.optimizers.adapt_learning_rate import (
    AdaptLearningRateState,
    adapt_learning_rate,
)
from sparse_optax._src.optimizers.ftrl import FtrlState, ftrl
from sparse_optax._src.optimizers.lars import with_lars
from sparse_optax._src.optimizers.max_row_norm import MaxRowNormState, max_row_norm
from sparse_optax._src.optimizers.sgd import SgdState, sgd
from sparse_optax._src.optimizers.smart_decay_adam import (
    SmartDecayAdamState,
    smart_decay_adam,
)
from sparse_optax._src.optimizers.stochastic_round import (
    StochasticRoundState,
    stochastic_round,
)
from sparse_optax._src.optimizers.wngrad import WngradState, wngrad
from sparse_optax._src.pipeline.accumulate import AccumulateState, accumulate
from sparse_optax._src.pipeline.apply_gradients import apply_gradients
from sparse_optax._src.pipeline.combining import chain, masked, partition
from sparse_optax._src.pipeline.gating import apply_if_finite
from sparse_optax._src.pipeline.reductions import global_norm, pmean, psum
from sparse_optax._src.quantized.quantize import quantize
from sparse_optax._src.quantized.table import QuantizedTable
from sparse_optax._src.rows.backends.choice import backend
from sparse_optax._src.sparse.sparse_grad import SparseGrad, to_dense
from sparse_optax._src.sparsify.sparsify import sparsify
from sparse_optax._src.state.flags import FreezeRowsState, TrackChangesState
from sparse_optax._src.tables.editing import read_rows, reset_rows, write_rows
from sparse_optax._src.tables.freezing import freeze_rows
from sparse_optax._src.tables.resizing import resize
from sparse_optax._src.tables.tracking import take_changes, track_changes
from sparse_optax._src.train.jit import jit
from sparse_optax._src.train.state import TrainState

_pickles.register_moved_modules()

__version__ = "0.2.0"

__all__ = [
    "AccumulateState",
    "AdagradState",
    "AdamState",
    "AdaptLearningRateState",
    "DenseGradientWarning",
    "FreezeRowsState",
    "FtrlState",
    "Keyed",
    "KeyedVocabulary",
    "MaxRowNormState",
    "QuantizedTable",
    "RowwiseAdagradState",
    "RowwiseAdamState",
    "SgdState",
    "SmartDecayAdamState",
    "SparseGrad",
    "StochasticRoundState",
    "TrackChangesState",
    "TrainState",
    "Vocabulary",
    "WngradState",
    "accumulate",
    "adagrad",
    "adagrad_effective_lr",
    "adam",
    "adapt_learning_rate",
    "apply_gradients",
    "apply_if_finite",
    "as_keys",
    "assert_in_place",
    "backend",
    "chain",
    "embedding_bag",
    "exact",
    "explain",
    "freeze_rows",
    "from_keys",
    "ftrl",
    "global_norm",
    "grad",
    "jit",
    "lazy",
    "lookup",
    "masked",
    "max_row_norm",
    "partition",
    "pmean",
    "psum",
    "quantize",
    "read_rows",
    "reset_rows",
    "resize",
    "rowwise_adagrad",
    "rowwise_adam",
    "scale_by_adagrad",
    "scale_by_adam",
    "scale_by_rowwise_adagrad",
    "scale_by_rowwise_adam",
    "sgd",
    "smart_decay_adam",
    "sparsify",
    "stochastic_round",
    "take_changes",
    "to_dense",
    "track_changes",
    "value_and_grad",
    "with_lars",
    "wngrad",
    "write_rows",
]


def __getattr__(name: str) -> object:
    """Imports `nnx` at its first use, since it needs Flax."""
    if name == "nnx":
        return _importlib.import_module("sparse_optax.nnx")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
