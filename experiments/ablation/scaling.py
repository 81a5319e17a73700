"""The power law that losses follow as models grow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import InputError

_EXPONENTS = (0.005, 3.0)


@dataclass(frozen=True)
class PowerLaw:
    """metric = floor + scale × size^-exponent. Call it with a size to predict."""

    metric: str
    against: str
    """What a size counts: "flops", "parameters" or "tokens"."""
    floor: float
    scale: float
    exponent: float
    interval: tuple[float, float] | None
    """For the exponent, at 95%, from fitting each seed alone. It does not cover a wrong form of curve."""
    residual: float
    """The root mean square of what the curve misses of the sizes' means."""
    points: dict[float, dict[int, float]]
    """The metric by size and seed."""

    def __call__(self, size: Any) -> Any:
        return self.floor + self.scale * size**-self.exponent

    def __repr__(self) -> str:
        spread = " (95%: {:.3g} to {:.3g})".format(*self.interval) if self.interval else ""
        return (
            f"{self.metric} = {self.floor:.4g} + {self.scale:.4g} × {self.against}^-a, "
            f"a = {self.exponent:.3g}{spread}; {len(self.points)} sizes from {min(self.points):.2g} "
            f"to {max(self.points):.2g}, residual {self.residual:.2g}"
        )

    def plot(self) -> Any:
        """Each run, and the curve."""
        import numpy as np

        from treadle.research.display.figures import Figure, plain_label

        figure = Figure()
        axes = figure.subplots()
        runs = [(size, value) for size, values in self.points.items() for value in values.values()]
        axes.plot(*zip(*runs, strict=True), "o", alpha=0.6, label="runs")
        low, high = min(self.points), max(self.points)
        for sizes, style, label in ((low, high), "-", "fit"), ((high, 10 * high), ":", "extrapolated"):
            axes.plot(x := np.geomspace(*sizes), self(x), style, color="C1", label=label)
        axes.set(xscale="log", xlabel=self.against.replace("flops", "FLOPs"), ylabel=plain_label(self.metric))
        axes.set_title(f"{self.floor:.3g} + {self.scale:.3g} $x^{{-{self.exponent:.3g}}}$")
        axes.grid(alpha=0.3)
        axes.legend()
        return figure

    def _repr_png_(self) -> bytes:
        return self.plot().image("png")


def fit_power_law(points: dict[float, dict[int, float]], metric: str, against: str) -> PowerLaw:
    import numpy as np
    from scipy import stats

    if len(points) < 4:
        raise InputError(
            f"A curve has three unknowns, so it needs finished runs at four values of {against}, "
            f"not {len(points)}. Sweep a ladder, such as --ladder 32,64,96,128, or four --cooldowns."
        )
    sizes = sorted(points)
    floor, scale, exponent, residual = _solve(sizes, [np.mean([*points[size].values()]) for size in sizes])
    if not scale:
        raise InputError(
            f"{metric} does not fall as {against} grow, so no curve fits. Check the learning rate."
        )
    seeds = set.intersection(*(set(values) for values in points.values()))
    exponents = [_solve(sizes, [points[size][seed] for size in sizes])[2] for seed in seeds]
    interval = None
    if len(seeds) > 1:
        half = float(stats.t.ppf(0.975, len(seeds) - 1) * stats.sem(exponents))
        interval = (exponent - half, exponent + half)
    return PowerLaw(metric, against, floor, scale, exponent, interval, residual, points)


def _solve(sizes: Sequence[float], values: Sequence[Any]) -> tuple[float, float, float, float]:
    """Given the exponent, the floor and the scale are linear, so only the exponent is searched for."""
    import numpy as np
    from scipy import optimize

    relative = np.array(sizes, float) / sizes[0]

    def linear(exponent: float) -> tuple[np.ndarray, float]:
        return optimize.nnls(np.stack([np.ones_like(relative), relative**-exponent], 1), np.array(values))

    exponent = optimize.minimize_scalar(lambda exponent: linear(exponent)[1], bounds=_EXPONENTS).x
    (floor, scale), missed = linear(exponent)
    return (
        float(floor),
        float(scale * sizes[0] ** exponent),
        float(exponent),
        float(missed) / len(sizes) ** 0.5,
    )
