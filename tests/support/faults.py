"""Faults of the hardware, made in software."""

import jax
import numpy as np


def flipped(x, device, chance):
    """`x`, with one random bit flipped in what `device` holds of it. The other devices keep theirs."""
    shards = []
    for shard in x.addressable_shards:
        held = np.array(shard.data)
        if shard.device == device:
            held.reshape(-1).view(np.uint8)[chance.randrange(held.nbytes)] ^= 1 << chance.randrange(8)
        shards.append(jax.device_put(held, shard.device))
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)


def flip_a_bit(state, device, chance):
    """In any array of a run's state."""
    part, name = chance.choice([(part, name) for part, arrays in state.items() for name in arrays])
    state[part][name] = flipped(state[part][name], device, chance)
