"""A layout's memory and step time from the model's sizes alone. It only chooses which layouts to compile."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from treadle.experiments.plan import rates
from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.compiled.collectives import Collective
from treadle.parallel.mesh import AXES
from treadle.parallel.schedule import Schedule
from treadle.parallel.sharding import STORAGE
from treadle.research.config.declared import DeclaredModel, DeclaredOptimizer
from treadle.research.config.run import Config
from treadle.research.model.config import vision_of
from treadle.research.model.options import groups_of
from treadle.research.model.weights import Weight
from treadle.research.training.layout import schedule_of

PASSES_OVER_RESULTS = 3  # Norms, activations and sums move about this many times what the matmuls write.
PASSES_OVER_STATE = 3  # The update reads weights and optimizer state, writes them, and reads gradients.
DROPLESS_ROWS = 1.3  # With their room for uneven loads and their padding, for each choice of an expert.


class Guess(NamedTuple):
    seconds: float
    state_bytes: float
    temporary_bytes: float


@dataclass
class Sizes:
    """Counts of numbers. Those of the stack are for all of its layers together."""

    layers: int = 1
    width: int = 1
    tables: float = 0
    """Weights outside the stack."""
    head: float = 0
    dense: float = 0
    experts: float = 0
    slots: float = 0
    """An expert layer's rows for each token."""
    used: float = 0
    """Weights in the stack that a token is multiplied by."""
    used_by_mlp: float = 0
    """The part of them that widens the MLP."""
    outputs: float = 0
    """A token's matmul results in the stack."""
    mlp_outputs: float = 0
    attention: float = 0
    """Heads × head width."""
    learned: float = 1
    """The gradients, as a share of the weights. With LoRA they are the adapters', which count only here."""
    weight_bytes: float = 4
    """For each weight."""

    @classmethod
    def of(cls, config: Config, weights: dict[str, Weight]) -> "Sizes":
        """A model without Treadle's stack counts as one layer."""
        sizes, model, vision = cls(), config.model, vision_of(config.model)
        if config.lora:
            base = {name: weight for name, weight in weights.items() if not weight.trained}
            total = sum(weight.size for weight in base.values())
            sizes.learned = sum(weight.size for weight in weights.values() if weight.trained) / total
            sizes.weight_bytes = (
                sum(weight.size * weight.dtype.itemsize for weight in weights.values()) / total
            )
            weights = base
        for weight in (weight for weight in weights.values() if weight.parameter and weight.matrix):
            named, numbers = dict(zip(weight.axes, weight.shape, strict=True)), math.prod(weight.shape)
            inputs = vision and vision.inputs_of(weight.family)
            if not inputs:
                sizes.layers = max(sizes.layers, weight.layers[-1] + 1 if weight.layers else 1)
                sizes.width = max(sizes.width, named.get("embed", min(weight.shape[-2:])))
            if "vocab" in named:
                sizes.tables, sizes.head = sizes.tables + numbers, numbers
                continue
            share = inputs / config.seq_len if inputs else 1.0
            if "experts" in named:
                factor = DeclaredModel(model).capacity_factor
                share = min(1, (factor or DROPLESS_ROWS) * weight.share)
                sizes.experts, sizes.slots = sizes.experts + numbers, share * named["experts"]
            else:
                sizes.dense += numbers
            used, widens = numbers * share, weight.axes[-1] == "mlp"
            sizes.used += used
            sizes.used_by_mlp += used * widens
            sizes.outputs += used / weight.shape[-2]
            sizes.mlp_outputs += used / weight.shape[-2] * widens
        sizes.attention = sum(
            len(layers) * options.heads * (options.key_size + options.value_size) / 2
            for options, layers in groups_of(model)
            if options.mixer != "delta"
        )
        return sizes


def guess(sizes: Sizes, config: Config, cluster: Cluster) -> Guess:
    """For a config whose mesh, microbatches and precision are filled in."""
    mesh, remat = config.mesh, DeclaredModel(config.model).remat or "none"
    number = 2 if config.precision == "bf16" else 4  # Bytes.
    data, microbatches = mesh.data or 1, config.microbatches or 1
    schedule = schedule_of(config)
    ticks = schedule.passes * _turns(schedule)
    if schedule.laps > 1 and remat == "none":
        remat = "light"
    tokens = (
        config.largest_batch * config.seq_len / math.prod(mesh.sizes().values()) * mesh.stage / microbatches
    )
    passed = tokens * ticks / mesh.stage  # Tokens through the whole stack that one device's work amounts to.
    scored = tokens * microbatches / mesh.stage
    gathered = ((sizes.dense + sizes.experts / mesh.expert) / mesh.stage + sizes.head) / mesh.tensor
    stored = ((sizes.dense + sizes.experts) / mesh.stage + sizes.tables) / (
        mesh.tensor * mesh.fsdp * mesh.expert * mesh.context
    )

    moments = 1 if DeclaredOptimizer(config.optim).name == "muon" else 2
    moments += bool(DeclaredOptimizer(config.optim).ema)
    workers = config.diloco.workers if config.diloco else 1
    islands = math.gcd(workers, data)
    copies = moments / (data // islands if mesh.shard_optimizer else 1)
    if config.diloco:  # Each of a device's workers has its own weights too, and there is the outer momentum.
        copies = (copies + 1) * workers / islands + 1
    state = stored * (sizes.weight_bytes + 4 * sizes.learned * copies)
    light = sizes.outputs + sizes.attention
    saved = {"none": 3.5 * light, "light": light, "mlp": light - sizes.mlp_outputs, "offload": 0}
    held = number * tokens * saved.get(remat, sizes.layers * sizes.width)
    if mesh.stage > 1:  # The pipeline keeps every tick of a pass, and what enters and leaves it.
        held = _turns(schedule) * held / mesh.stage + 8 * schedule.in_flight * number * tokens * sizes.width
    one_layer = number * (3 * tokens * light + 4 * gathered * mesh.stage) / sizes.layers
    logits = 8 * min(2**28, tokens * sizes.head / sizes.width) + 8 * sizes.head / mesh.tensor
    # An interleaved pipeline sums gradients in place, but holds a second copy of the weights.
    gradients = stored * (4 * sizes.learned * (1 if schedule.laps > 1 or ticks == 1 else 2))
    gradients += stored * number if schedule.laps > 1 else 0
    is_kept = remat == "none" or keeps_gathered(config)
    temporaries = held + max(one_layer, logits) + gradients + (number * gathered if is_kept else 0)

    again = {"mlp": sizes.used_by_mlp, "full": sizes.used}.get(remat, 0)
    forward_attention = 2 * passed * sizes.attention * config.seq_len
    flops = passed * (4 * sizes.used + 2 * again) + 6 * scored * sizes.head
    flops += 2 * sizes.learned * (passed * sizes.used + scored * sizes.head)
    results = number * (passed * sizes.outputs * (2 + again / max(1, sizes.used)) + ticks * gathered)
    results += 8 * scored * sizes.head / sizes.width
    matmul_runs = 20 * ticks * sizes.layers / mesh.stage
    overlapped, exposed = ({"nvlink": 0.0, "network": 0.0} for _ in range(2))
    for collective in _traffic(sizes, config, cluster, number * tokens * sizes.width, stored):
        seconds = rates.collective_seconds(collective, cluster)
        (overlapped if collective.overlapped else exposed)[collective.link] += seconds
    estimate = rates.Estimate(
        rates.matmul_seconds(flops, "bf16" if number == 2 else "f32", matmul_runs, cluster),
        rates.attention_seconds(forward_attention * (3.5 + (remat == "full")), cluster),
        rates.memory_seconds(PASSES_OVER_RESULTS * results + PASSES_OVER_STATE * state, cluster),
        overlapped,
        exposed,
    )
    return Guess(estimate.seconds, state, temporaries)


def _traffic(
    sizes: Sizes, config: Config, cluster: Cluster, stream: float, stored: float
) -> list[Collective]:
    """`stream` is the bytes of one microbatch's residual stream on a device, and `stored` its weights."""
    mesh, ways, remat = config.mesh, config.mesh.sizes(), DeclaredModel(config.model).remat or "none"
    if config.diloco:  # Only a worker's own replicas meet at each step.
        ways["data"] //= math.gcd(config.diloco.workers, ways["data"])
    number = 2 if config.precision == "bf16" else 4
    sent = sizes.learned * (number if config.reduce_precision == "bf16" else 4)
    schedule = schedule_of(config)
    ticks = schedule.passes * _turns(schedule)
    layer_runs = ticks * sizes.layers / mesh.stage
    # XLA keeps one collective in flight, so those inside a layer leave little room to hide the weights'.
    # Compiled steps with experts hide as little, even where no token leaves its device.
    plain = mesh.tensor == mesh.context == schedule.laps == 1 and not sizes.experts
    hidden = 1.0 if plain else 0.4
    paired = 0.5 if schedule.lanes > 1 else 0
    joined = cluster.gpus_per_node * cluster.joined_nodes(
        math.prod(mesh.sizes().values()) // cluster.gpus_per_node
    )
    traffic = []

    def send(op: str, axes: tuple[str, ...], size: float, count: float, hidden: float = 0) -> None:
        devices, nodes = 1, 1
        for axis in axes:
            stride = math.prod(ways[inner] for inner in AXES[AXES.index(axis) + 1 :])
            devices *= ways[axis]
            nodes *= min(ways[axis], math.ceil(stride * ways[axis] / joined))
        if devices > 1 and size:
            link = "network" if nodes > 1 else "nvlink"
            for overlapped, runs in ((True, round(count * hidden)), (False, round(count * (1 - hidden)))):
                traffic.append(Collective(op, axes, int(size), runs, link, overlapped, "", devices, nodes))

    for axes, numbers, runs in (
        (STORAGE, sizes.dense / sizes.layers, layer_runs),
        (("fsdp", "context"), sizes.experts / mesh.expert / sizes.layers, layer_runs),
    ):
        if keeps_gathered(config):
            send("all-gather", axes, number * numbers / mesh.tensor, sizes.layers)
        else:
            send("all-gather", axes, number * numbers / mesh.tensor, runs * (1 + (remat != "none")), hidden)
        send("reduce-scatter", axes, sent * numbers / mesh.tensor, runs, hidden)
    send("all-reduce", STORAGE, sent * sizes.head / mesh.tensor, schedule.passes)
    send("all-reduce", ("data",), sent * stored, 1, mesh.stage == 1)
    send("all-gather", ("data",), 4 * sizes.learned * stored * mesh.shard_optimizer, 1)
    send(
        "all-gather",
        ("tensor",),
        stream * mesh.tensor,
        layer_runs * (12 if remat == "full" else 10),
        paired or 0.2,
    )
    send("all-to-all", ("expert",), stream * sizes.slots, layer_runs * (6 if remat != "none" else 4), paired)
    send("all-gather", ("context",), stream * (mesh.context + 1), layer_runs * 3)
    send("collective-permute", ("stage",), stream, 2 * ticks * schedule.laps, 1.5 * paired)
    send("all-to-all", ("stage",), number * stored if schedule.laps > 1 else 0, 2)
    return traffic


def keeps_gathered(config: Config) -> bool:
    """Whether `mesh.keep_gathered` is set, and changes anything."""
    mesh = config.mesh
    is_split = mesh.fsdp * mesh.expert * mesh.context > 1
    return mesh.keep_gathered and is_split and mesh.stage == 1


def _turns(schedule: Schedule) -> float:
    """How often a stage runs all of its layers in a pass, idle ticks included."""
    return schedule.ticks * schedule.lanes / schedule.laps
