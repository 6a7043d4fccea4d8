"""Layer norm and RMS norm, as a projection on a sphere."""

import numpy as np

from onnx_verify import ir
from onnx_verify.enclose.maps import RowDot, RowSpread, RowUpdate
from onnx_verify.errors import NoBound
from onnx_verify.sets import PolyZonotope


def enclose_normalise(epsilon: float, x: PolyZonotope) -> PolyZonotope:
    """Encloses `x / sqrt(mean(x²) + epsilon)`.

    Append `sqrt(d * epsilon)` to a row to get `z`; the result is `sqrt(d) z/‖z‖` without that last
    coordinate. With `ρ = ‖z0‖`, `c = z0/ρ`, `a = c·δz/ρ` and `b = δz/ρ - a c`,

        z/‖z‖ = cosθ c + s b,    s = ((1+a)² + ‖b‖²)^-½,    cosθ = (1+a) s

    Bounds on `a` and `‖b‖` give ranges for `s` and `cosθ`. One symbol covers `cosθ`. The middle of
    `s` is the slope, and the rest lies in the ellipsoid of `b` times the radius of `s`. A row whose
    length may come near zero gets the unit ball instead.
    """
    width = x.shape[-1]
    rho = np.sqrt((x.centre**2).sum(-1, keepdims=True) + width * epsilon)
    if not (rho > 0).all():
        raise NoBound("a norm layer with no epsilon divides by zero")
    c = x.centre / rho
    a = PolyZonotope.combination(0 * rho, [(RowDot(c / rho), x)]).deviations()
    b = PolyZonotope.combination(0 * c, [(RowUpdate(c / rho, c, ir.Scale(1 / rho)), x)])
    ellipsoid = b.ellipsoid()
    r_b = np.hypot(ellipsoid.longest()[..., None], a.magnitude * np.sqrt(width * epsilon) / rho)
    fits = (a.low > -1) & (r_b < 2 * (1 + a.low))
    near, far = np.where(fits, 1 + a.low, 1), 1 + a.high
    s_low, s_high, cos_low = 1 / np.hypot(far, r_b), 1 / near, near / np.hypot(near, r_b)
    root = width**0.5
    cosine = PolyZonotope.box(x.table, 0 * rho, fits * (1 - cos_low) / 2)
    factors = np.where(
        fits[..., None], ellipsoid.root * (s_high - s_low)[..., None] / 2, np.eye(width)
    )
    rest = PolyZonotope.row_balls(x.table, 0 * c, root * factors)
    return PolyZonotope.combination(
        root * fits * c * (1 + cos_low) / 2,
        [
            (ir.Scale(root * fits * (s_low + s_high) / 2), b),
            (RowSpread(root * c), cosine),
            (None, rest),
        ],
    )
