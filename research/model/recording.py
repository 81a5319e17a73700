"""Records what each module of a model reads and gives, by name, in one forward pass.

The model's code knows nothing of it: a copy of each module gets a subclass that tells the recorder.
B batch, T position, H heads, G key heads.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.attention import dot_product_attention, dot_product_attention_weights
from jax.extend.core import get_opaque_trace_state

from treadle.research.kernels.plain import Kernels
from treadle.research.model.attention import Heads
from treadle.research.model.context import STEP, Context
from treadle.research.model.experts import Experts
from treadle.research.model.options import groups_of
from treadle.research.model.prediction import Prediction
from treadle.research.model.runtime.binding import Bound, name_of, variables
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights

_recorder: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)


def expose(name: str, x: Any) -> Any:
    """Returns `x`, and gives it a name for `look`, under that of the module that is running."""
    if recorder := _recorder.get():
        recorder.note(name, x)
    return x


class _Label(NamedTuple):
    """Where a module is. Inside a stack, its name is `stack`, the layer's number, and then `within`."""

    within: str
    stack: str | None = None
    layers: range | None = None
    """For a block: those that it stands for, in turn."""


class Recorder:
    """Stands in for a network, and keeps what its passes show in `seen`. Make it inside the trace."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.seen: dict[str, jax.Array] = {}
        self._trace = get_opaque_trace_state()
        self._running, self._layer = [""], dict[str, int]()
        self._turns, self._names = Counter[_Label](), Counter[str]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def bind(self, weights: Weights) -> Bound:
        module = self.network.module(weights)
        blocks = {
            name.removesuffix(about[1]): about[0]
            for name, variable in variables(module).items()
            if (about := variable.get_metadata().get("in_stack"))
        }
        modules: Any = list(nnx.iter_modules(module))
        # The experts' own rows are sorted and padded in a way that depends on the mesh.
        mixtures = (inner.experts for _, inner in modules if isinstance(inner, Experts))
        routed = {id(inner) for experts in mixtures for _, inner in nnx.iter_modules(experts)}
        for path, inner in modules:
            if callable(inner) and id(inner) not in routed:
                inner.recorded_as = nnx.static(_label(name_of(path), blocks))
                object.__setattr__(inner, "__class__", _telling(inner.__class__))
        return Bound(*nnx.split(module), self.network.compute, weights.get(STEP))

    def predict(self, bound: Bound, tokens_BxT: jax.Array, context: Context) -> Prediction:
        prediction = self.network.predict(bound, tokens_BxT, context)
        self.note("logits", prediction.logits)
        return prediction

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recorder.set(self)
        try:
            yield
        finally:
            _recorder.reset(token)

    def note(self, name: str, x: Any) -> None:
        """A value inside a loop or a `vmap` of the model's cannot leave it, and so has no name."""
        if isinstance(x, jax.Array) and get_opaque_trace_state() == self._trace:
            name = ".".join(filter(None, (self._running[-1], name))) or "output"
            self._names[name] += 1
            self.seen[name if self._names[name] == 1 else f"{name}~{self._names[name]}"] = x

    @contextmanager
    def inside(self, label: _Label) -> Iterator[None]:
        name = label.within
        if label.stack is not None:
            if label.layers and not self._running[-1].startswith(label.stack):  # Or it calls itself.
                self._layer[label.stack] = label.layers[self._turns[label] % len(label.layers)]
                self._turns[label] += 1
            name = f"{label.stack}{self._layer.get(label.stack, 0)}.{name}".removesuffix(".")
        self._running.append(name)
        try:
            yield
        finally:
            self._running.pop()


def laid_open(network: Network) -> Network:
    """The same model with its layers unrolled, and with no kernel that fuses one module with another."""
    model = network.model
    if groups_of(model):
        plain = {"remat": "none", "attention": "xla"}
        prefix, pattern = (tuple(entry | plain for entry in part) for part in (model.prefix, model.pattern))
        model = replace(model, scan=False, prefix=prefix, pattern=pattern, **plain)
    opened = network.like(model=model, compute=replace(network.compute, kernels=Kernels()))
    opened.step = network.step
    return opened


def _label(name: str, blocks: dict[str, range]) -> _Label:
    """`blocks` has each group's layers, by the start of its weights' names."""
    start = max((start for start in blocks if f"{name}.".startswith(start)), key=len, default=None)
    if start is None:
        return _Label(name)
    within, layers = name[len(start) :], blocks[start]
    return _Label(within, start.removesuffix(f"{layers[0]}."), None if within else layers)


@functools.cache
def _telling(base: Any) -> type:
    """A subclass that computes what `base` does."""

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        for context in (x for x in (*arguments, *options.values()) if isinstance(x, Context)):
            if context.activations is None and context.layer is None:
                context.activations = []  # It keeps the layers out of a pipeline.
        with _inside(self):
            expose("input", arguments[0] if arguments else None)
            if isinstance(self, nnx.MultiHeadAttention) and self.attention_fn is dot_product_attention:
                self = nnx.clone(self)
                self.attention_fn = _flax_attention
            return expose("", base.__call__(self, *arguments, **options))

    def attend(self: Any, q: jax.Array, k: jax.Array, v: jax.Array, *rest: Any) -> jax.Array:
        with _inside(self):
            expose("queries", q), expose("keys", k), expose("values", v)
            # With each key's value a row of the identity, the model's own attention gives its map.
            keys = k.shape[1]
            identity_BxTxGxT = jnp.broadcast_to(jnp.eye(keys, dtype=v.dtype)[:, None], (*k.shape[:3], keys))
            expose("map", base._attend(self, q, k, identity_BxTxGxT, *rest).swapaxes(1, 2))
            return expose("heads", base._attend(self, q, k, v, *rest))

    def route(
        self: Any, x: jax.Array, choices: jax.Array, gates: jax.Array, *rest: Any, **options: Any
    ) -> Any:
        return base._dropless(self, x, expose("choices", choices), expose("gates", gates), *rest, **options)

    members: dict[str, Any] = {"__call__": call}
    if issubclass(base, Heads):
        members["_attend"] = attend
    if issubclass(base, Experts):
        members["_dropless"] = route
    return type(base)(base.__name__, (base,), members)


def _inside(module: Any) -> Any:
    recorder = _recorder.get()
    assert recorder
    return recorder.inside(module.recorded_as)


def _flax_attention(q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
    expose("queries", q), expose("keys", k), expose("values", v)
    masks = {name: options[name] for name in ("mask", "is_causal") if name in options}
    expose("map", dot_product_attention_weights(q, k, **masks))
    return expose("heads", dot_product_attention(q, k, v, **options))
