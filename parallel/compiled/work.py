"""The arithmetic in a compiled step, for one device, with loop trips counted."""

import math

from treadle.parallel.compiled.hlo import Module, Site, numbers


def matmul_flops(hlo: str | Module) -> int:
    """The FLOPs of every matmul, at two a multiply-add. Fused attention is opaque and not counted.

    A conditional counts as the mean of its branches.
    """
    module = Module(hlo) if isinstance(hlo, str) else hlo
    matmuls = module.walk(lambda instruction: instruction.is_matmul)
    return sum(site.runs * _flops(site) // site.alternatives for site in matmuls)


def _flops(site: Site) -> int:
    matmul, left = site.instruction, site.inputs[0].shape
    contracted = matmul.find(r"lhs_contracting_dims=\{([^}]*)\}")
    if matmul.opcode == "custom-call":
        contracted = matmul.find(r'"lhs_contracting_dimensions":\[([^\]]*)\]')
        if contracted is None:
            raise matmul.refuse(f"{matmul.target} does not say what it contracts")
    depth = math.prod(left[axis] for axis in numbers(contracted or ""))
    outputs = math.prod(matmul.arrays[0].shape)
    ragged = matmul.find(r'lhs_ragged_dim\w*"?[=:][\[{]([^}\]]*)')
    if ragged and ragged.strip('"') in (contracted or ""):
        outputs //= matmul.arrays[0].shape[0]  # The groups share the contracted rows out between them.
    return 2 * outputs * depth
