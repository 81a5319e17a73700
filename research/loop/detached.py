"""A training step outside a run, for tools that train a little and keep nothing."""

import socket

import jax

from treadle.data.corpus import Corpus
from treadle.parallel.cluster import group
from treadle.research.config import Config
from treadle.research.inference.frozen import open_frozen
from treadle.research.loop.opening import fit_vocabulary
from treadle.research.training.program import Program


def program_for(config: Config, corpus: Corpus) -> Program:
    """On all the devices, with the objective's frozen models read."""
    frozen = open_frozen(config, corpus.tokenizer)
    program = Program(
        fit_vocabulary(config, corpus.tokenizer),
        jax.devices(),
        hosts=group.gather(socket.gethostname()),
        separator=corpus.tokenizer.eos_id,
        frozen={name: source.config.model for name, source in frozen.items()},
    )
    program.frozen = {name: each.read(program.objective.frozen[name]) for name, each in frozen.items()}
    return program
