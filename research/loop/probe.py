"""Before training, looks for a part of the user's own that lets a token see what it must not.

It changes some tokens, and watches the others. It runs in fp32, where a leak is no rounding.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.corpus import BatchSource, Corpus
from treadle.data.sampling.batches import Batches, Training
from treadle.data.source import Read
from treadle.errors import InputError
from treadle.parallel.sharding import RULES
from treadle.research.config.declared import DeclaredModel, DeclaredPart
from treadle.research.kernels.plain import ExactKernels
from treadle.research.loop.changes import under
from treadle.research.model.context import Compute
from treadle.research.model.options import groups_of, masks_of
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights
from treadle.research.objectives.config import BuiltIn, source_of
from treadle.research.objectives.next_token import next_token
from treadle.research.objectives.objective import Batch, Model, Objective, Occasion, Terms
from treadle.research.training.program import Program
from treadle.terminal import warn

CUTS = 8  # The places in a row at which it parts earlier tokens from later ones.
TOLERANCE = 1e-4
_ROWS = (
    "mixes the rows of a batch, so results would depend on the mesh and on microbatches. For a mean over the "
    "batch, use treadle.Statistic or treadle.mean (docs/guides/layers.md)."
)


def refuse_leaks(program: Program, weights: Weights, corpus: Corpus | None = None) -> None:
    """`corpus` is needed if the user's code makes the rows, or the model takes no tokens."""
    config = program.config
    parts = [part for key, part in config.own_parts().items() if under(key, "model", "objective", "loss")]
    name = " or ".join(dict.fromkeys(type(part).__name__ for part in parts))
    if not name:
        return
    network = program.network.like(compute=Compute(kernels=ExactKernels()))
    objective = replace(program.objective, network=network)
    is_plain = type(source_of(config.objective)) is BatchSource
    if corpus and is_plain and not isinstance(config.objective, BuiltIn | None):
        _try_validation(program, corpus)
        if program.arrays or not DeclaredModel(config.model).takes_tokens:
            if not _sums_add_up_on_real_rows(program, objective, weights, corpus.readable):
                _refuse_if_split(program, name)
            if not _predicts(program):
                return
    if program.arrays or not is_plain:  # It cannot read rows of tokens alone, so only the model is tried.
        objective = replace(objective, function=next_token(), frozen={}, bases=())
    if config.seq_len > 1:
        may_see_later = any(DeclaredPart(part).bidirectional for part in parts)
        _try_on_tokens(program, objective, weights, name, may_see_later or "full" in masks_of(config.model))


def _try_on_tokens(
    program: Program, objective: Objective, weights: Weights, name: str, may_see_later: bool
) -> None:
    config, network = program.config, objective.network
    # In training, full experts rightly let one document crowd out the next.
    crowds = config.data.pack and any(group.options.capacity_factor for group in groups_of(config.model))

    @network.tracing()
    def results(weights: Weights, frozen: Any, tokens_BxT: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's cross-entropy, in training and in evaluation, and the sums of what is minimized."""
        weights, rows_B, key = _stirred(weights, network), jnp.arange(len(tokens_BxT)), jax.random.PRNGKey(0)
        separator, keys = jnp.int32(program.separator), [None] if crowds else [key, None]
        models = [Model(network, weights, rows_B, separator, config.data.pack, given) for given in keys]
        batch = {"inputs": tokens_BxT, "targets": jnp.roll(tokens_BxT, -1, 1)}
        sums = _sums(objective(weights, frozen, batch, rows_B, separator, key))
        losses = [model(tokens_BxT, jnp.zeros_like(tokens_BxT)).cross_entropy for model in models]
        return jnp.stack(losses, -1), sums

    rows = _fewest_rows(program)
    ids = np.setdiff1d(np.arange(min(config.model.vocab_size or 0, 256)), program.separator)
    tokens, others = np.random.default_rng(0).choice(ids.astype(np.int32), (2, rows, config.seq_len))
    lowered = program.lowered(results, (weights, program.frozen, tokens), program.replicated)
    compiled = program.compiled("probe", {}, lambda: lowered)
    probe = _Probe(lambda given: jax.device_get(compiled(weights, program.frozen, given)), tokens, others)

    if probe.mixes_rows():
        raise InputError(f"{name} {_ROWS}")
    if not probe.sums_add_up():
        _refuse_if_split(program, name)
    if not may_see_later and probe.sees_later():
        raise InputError(
            f"{name} lets a token see later ones, so its loss would flatter. Make its mixing causal. If it "
            "is meant to, give its class the attribute `bidirectional = True`."
        )
    if config.data.pack and probe.sees_other_documents(program.separator):
        raise InputError(
            f"{name} lets a token see earlier documents, though data.pack is on. Start what mixes tokens "
            "anew where context.positions is 0, or set data.pack=false."
        )


def _refuse_if_split(program: Program, name: str) -> None:
    if program.mesh.shape["data"] > 1 or program.microbatches > 1:
        raise InputError(f"{name} {_ROWS}")
    warn(f"{name} {_ROWS} Here the batch is taken whole, so the result is right.")


def _fewest_rows(program: Program) -> int:
    return max(2, math.prod(program.mesh.shape[axis] for axis in RULES["batch"]))


def _sums(terms: Terms) -> jax.Array:
    return jnp.array([(mean.total, mean.number) for mean in terms.losses + terms.auxiliary])


def _add_up(sums_of: Callable[[np.ndarray], np.ndarray], upper: np.ndarray) -> bool:
    """If rows do not mix, sums over them do, however unlike the rows are. `sums_of` replaces some rows."""
    sums = np.array([sums_of(changed) for changed in (upper & False, upper, ~upper, upper | True)])
    (neither, one, other, both), scale = sums, np.abs(sums).max(0)
    return not (np.abs(neither + both - one - other) > TOLERANCE * (scale + 0.01 * scale[:, 1:])).any()


def _sums_add_up_on_real_rows(
    program: Program, objective: Objective, weights: Weights, train: Training
) -> bool:
    rows = _fewest_rows(program)
    read = []
    for index in range(2 * rows):
        try:
            read.append(train.read_arrays(index, range(1)))
        except InputError:  # The step that has the row refuses it.
            read.append(train.staged(Read(train.padding(1))))
    both = {name: np.concatenate([row[name] for row in read]) for name in read[0]}

    @objective.network.tracing()
    def sums(weights: Weights, frozen: Any, batch: Batch) -> jax.Array:
        weights, separator = _stirred(weights, objective.network), jnp.int32(program.separator)
        return _sums(objective(weights, frozen, batch, jnp.arange(rows), separator, jax.random.PRNGKey(0)))

    def batch(changed_B: Any) -> dict[str, np.ndarray]:
        return {name: x[np.arange(rows) + rows * changed_B] for name, x in both.items()}

    lowered = program.lowered(sums, (weights, program.frozen, batch(False)), program.replicated)
    compiled = program.compiled("probe of rows", {}, lambda: lowered)
    return _add_up(
        lambda changed: jax.device_get(compiled(weights, program.frozen, batch(changed))),
        np.arange(rows) < rows // 2,
    )


def _trace(program: Program, objective: Objective, batch: Batch, key: Any, occasion: Occasion) -> None:
    def terms(weights: Weights, frozen: Any, batch: Batch) -> Terms:
        rows_B = jnp.arange(len(next(iter(batch.values()))))
        return objective(weights, frozen, batch, rows_B, jnp.int32(program.separator), key, occasion)

    with program.network.tracing():
        jax.eval_shape(terms, program.network.abstract, program.frozen, batch)


def _try_validation(program: Program, corpus: Corpus) -> None:
    """What fails in evaluation would otherwise fail only after all the training."""
    sets = {str(data.arrays): data.arrays for data in corpus.validation.values() if isinstance(data, Batches)}
    for arrays in sets.values():
        # With twice the rows, no axis that happens to be as long as the batch can pass for the batch's.
        batch: Any = {
            name: jax.ShapeDtypeStruct((2 * len(x), *x.shape[1:]), x.dtype)
            for name, x in program.abstract_batch(arrays).items()
        }
        try:
            _trace(program, program.objective, batch, None, Occasion(count=1))
        except KeyError as error:
            if error.args[0] not in corpus.train.arrays.keys() - arrays.keys():
                raise
            raise InputError(
                f"The objective reads batch[{error}], which validation rows lack, since data.transform "
                "leaves them alone. Read it only if model.training, or put it in the source's rows."
            ) from None


def _predicts(program: Program) -> bool:
    """Whether the objective calls the model on tokens."""
    if not DeclaredModel(program.config.model).takes_tokens:
        return False
    network: Any = copy.copy(program.network)
    calls = []

    def predict(*arguments: Any) -> Any:
        calls.append(arguments)
        return program.network.predict(*arguments)

    network.predict = predict
    _trace(
        program,
        replace(program.objective, network=network),
        program.abstract_batch(),
        jax.random.PRNGKey(0),
        Occasion(),
    )
    return bool(calls)


class _Probe:
    def __init__(self, run: Callable[[np.ndarray], Any], tokens: np.ndarray, others: np.ndarray):
        """`run` gives each token's loss, and the objective's sums."""
        self._run, self._tokens, self._others = run, tokens, others
        rows, length = tokens.shape
        self._upper = np.broadcast_to(np.arange(rows)[:, None] < rows // 2, tokens.shape)
        # One token over and over moves a mean of many, as other random tokens would not.
        self._repeated = np.full_like(tokens, tokens[0, -1])
        places = np.arange(-(-CUTS // rows) * rows) % CUTS + 1
        cuts = np.clip(length * places // (CUTS + 1), 1, length - 1)
        self._early = [np.arange(length) < some[:, None] for some in cuts.reshape(-1, rows)]

    def mixes_rows(self) -> bool:
        return self._moves(self._upper, self._tokens, self._repeated)

    def sums_add_up(self) -> bool:
        return _add_up(lambda rows: self._run(np.where(rows, self._repeated, self._tokens))[1], self._upper)

    def sees_later(self) -> bool:
        return any(self._moves(~early, self._tokens, self._others, self._repeated) for early in self._early)

    def sees_other_documents(self, separator: int) -> bool:
        for early in self._early:
            last = early & ~np.roll(early, -1, 1)
            if self._moves(early, *(np.where(last, separator, x) for x in (self._tokens, self._others))):
                return True
        return False

    def _moves(self, changed: np.ndarray, tokens: np.ndarray, *replacements: np.ndarray) -> bool:
        """Whether any loss moves where the tokens are not `changed`."""
        first = self._run(tokens)[0]
        later = (self._run(np.where(changed, new, tokens))[0] for new in replacements)
        return any(np.abs(x - first)[~changed].max() > TOLERANCE * np.abs(first).max() for x in later)


def _stirred(weights: Weights, network: Network) -> Weights:
    """Output layers and gates often start at zero, which would hide a leak until they have trained."""
    stirred = dict(weights)
    for number, (name, weight) in enumerate(network.weights.items(), 1):
        # Quicker to compile than a generator of random numbers, and as good for this.
        index = sum(
            along * (axis + 1.37) for axis, along in enumerate(jnp.indices(weight.shape, float, sparse=True))
        )
        size = 0.5 * min(weight.shape[-2:]) ** -0.5 if weight.matrix else 0.1
        if weight.parameter:
            stirred[name] += size * jnp.sin((index % 97 + number) ** 2)
    return stirred
