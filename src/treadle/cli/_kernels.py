"""`doctor`'s check of the fused kernels. It runs in a process of its own, since a sick GPU can hang one."""

import json
import os
import subprocess
import sys

from treadle.parallel.fabric.system import Check, System, Unanswered

PATIENCE = 180


def kernels(_: System) -> Check:
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            capture_output=True,
            text=True,
            env=environment,
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired:
        raise Unanswered(f"the kernels did not finish in {PATIENCE} s") from None
    if done.returncode:
        raise Unanswered(f"the kernels could not start: {done.stderr.strip().rpartition(chr(10))[2][:200]}")
    return Check(*json.loads(done.stdout.splitlines()[-1]))


def verdict(checks: dict) -> Check:
    faults = {name: fault for name, check in checks.items() if (fault := check.fault())}
    if not faults:
        return Check("pass", f"{len(checks)} fused kernels equal the plain computation, forward and backward")
    keys = " and ".join(sorted({checks[name].off for name in faults}))
    return Check(
        "fail", "; ".join(f"{name} {fault}" for name, fault in faults.items()), f"Train with {keys}."
    )


if __name__ == "__main__":
    import jax

    from treadle.parallel.cluster.gpus import generation_of
    from treadle.research.kernels.gpu import GpuKernels, usual_checks

    found = Check("unknown", "JAX sees no GPU to run them on")
    if jax.default_backend() == "gpu":
        generation = generation_of(jax.devices()[0].compute_capability)
        found = verdict(usual_checks(GpuKernels(generation=generation)))
    print(json.dumps(found))
