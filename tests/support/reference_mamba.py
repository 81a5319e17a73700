"""Run in the reference environment: saves a random Mamba-2 layer of transformers', and what it computes."""

import sys

import numpy as np
import torch
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Block

torch.manual_seed(0)
sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 6, "n_groups": 1, "chunk_size": 8}
layer = Mamba2Block(Mamba2Config(**sizes), 0).eval()
for weight in layer.parameters():
    torch.nn.init.normal_(weight, std=0.5)
x = torch.randn(2, 21, 16, requires_grad=True)
y = layer(x)
y.sin().sum().backward()
arrays = layer.state_dict() | {"x": x, "y": y, "dx": x.grad}
np.savez(sys.argv[1], **{name: array.detach().numpy() for name, array in arrays.items()})
