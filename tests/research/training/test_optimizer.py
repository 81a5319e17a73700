import jax
import numpy as np
import optax
import pytest
import small

from treadle import InputError
from treadle.research.training.optimizer import OptimConfig, ScheduleConfig

KERNEL = "layers.mlp.up.kernel"


def run(optimizer, network, steps=3):
    def noise(seed):
        random = np.random.default_rng(seed)
        return {name: random.normal(size=each.shape).astype("f") for name, each in network.weights.items()}

    weights = noise(99)
    state, update = optimizer.init(weights), jax.jit(optimizer.update)
    for step in range(steps):
        changes, state = update(noise(step), state, weights)
        weights = jax.tree.map(np.add, weights, changes)
    return changes


def test_adamw_is_optaxs_with_decay_on_matrices_alone():
    network = small.program().network
    decayed = {name: "norm" not in name for name in network.weights}
    expected = run(optax.adamw(0.01, 0.9, 0.95, weight_decay=0.1, mask=decayed), network)
    for name, found in run(OptimConfig(lr=0.01).build(network.weights), network).items():
        assert small.relative_error(found, expected[name]) < 1e-6


def test_groups_are_optaxs_adamw_each_with_its_own_rate_and_decay():
    program = small.program(
        {
            "optim.lr": 0.01,
            "optim.groups.embed.lr_scale": "0.1",
            "optim.groups.mlp": {"match": ["layers.mlp*", "!*.down"], "lr_scale": 3, "weight_decay": 0.5},
        }
    )
    network = program.network
    labels = {name: "spared" if "norm" in name else "rest" for name in network.weights} | {"embed": "embed"}
    labels |= dict.fromkeys([KERNEL, "layers.mlp.gate.kernel", "layers.mlp_norm.scale"], "mlp")
    settings = {"rest": (0.01, 0.1), "spared": (0.01, 0), "embed": (0.001, 0.1), "mlp": (0.03, 0.5)}
    each = {label: optax.adamw(lr, 0.9, 0.95, weight_decay=decay) for label, (lr, decay) in settings.items()}
    expected = run(optax.partition(each, labels), network)
    for name, found in run(program.config.optim.build(network.weights), network).items():
        assert small.relative_error(found, expected[name]) < 1e-6, name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optim.groups.embd.lr_scale": 2}, "embd matches no weight. Did you mean embed"),
        ({"optim.groups.embed.lr_scale": 2, "freeze": ["embed"]}, "frozen weights aside"),
        ({"optim.groups": '{"layers": {}, "layers.mlp.*": {}}'}, "in both optim.groups.layers and"),
        ({"optim.groups.a.match": "embed,!embed"}, "takes out all"),
        ({"optim.groups": '{"embed": {"lr": 2}}'}, "optim.groups"),
        ({"optim.groups.embed.lr": 2}, "Unknown key optim.groups.embed.lr"),
    ],
)
def test_a_group_that_cannot_be_meant_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        small.program(changes)


@pytest.mark.slow
def test_a_groups_rate_reaches_the_step_and_a_sweep_over_it_compiles_once():
    moves, steps = [], []
    for scale in (1, 0.25):
        program = small.program({"optim.groups.head.lr_scale": scale})
        state, batch = (
            program.initialize(),
            jax.device_put(small.batch(program.config), program.batch_sharding),
        )
        before = jax.tree.map(np.array, state["weights"])
        moves.append(jax.tree.map(np.subtract, program.step(state, batch, 0)[0]["weights"], before))
        steps.append(program.compile(batch))
    assert steps[0] is steps[1]
    assert small.relative_error(moves[1]["head"], moves[0]["head"] / 4) < 1e-4
    np.testing.assert_array_equal(moves[1][KERNEL], moves[0][KERNEL])


def test_muon_orthogonalizes_each_layers_matrix_and_leaves_the_tables_to_adam():
    network = small.program().network
    muon, adam = (
        run(OptimConfig(name, lr=1.0, weight_decay=0).build(network.weights), network)
        for name in ("muon", "adamw")
    )
    singular_values = np.linalg.svd(muon[KERNEL] / (0.2 * 48**0.5), compute_uv=False)
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25
    for name in ("embed", "head", "layers.mlp_norm.scale"):
        np.testing.assert_allclose(muon[name], adam[name], rtol=1e-5)


def test_muons_direction_is_optaxs():
    network = small.program({"model.layers": 1}).network
    found = run(OptimConfig("muon", lr=1.0, weight_decay=0).build(network.weights), network, steps=1)[KERNEL][
        0
    ]
    gradient = run(optax.identity(), network, steps=1)[KERNEL][0]
    reference = optax.contrib.muon(1.0, consistent_rms=0.2)
    expected, _ = reference.update({"w": gradient}, reference.init({"w": gradient}), {"w": gradient})
    assert small.relative_error(found, expected["w"]) < 1e-4


def test_the_cosine_schedule_is_optaxs_after_the_warm_up():
    schedule = ScheduleConfig("cosine", warmup=0.1, final=0.1)
    expected = optax.warmup_cosine_decay_schedule(0, 1, 20, 200, 0.1)
    assert [schedule.factor(done, 200) for done in (0, 9, 19)] == [0.05, 0.5, 1]
    assert [schedule.factor(done, 200) for done in range(20, 200)] == pytest.approx(
        expected(np.arange(20, 200)).tolist(), abs=1e-6
    )


def test_warmup_stable_decay_is_flat_and_then_straight_and_never_zero():
    factors = [ScheduleConfig("wsd", warmup=0.2, decay=0.4).factor(done, 10) for done in range(10)]
    assert factors == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert ScheduleConfig("wsd").factor(0, 1) == ScheduleConfig("cosine").factor(0, 1) == 1
