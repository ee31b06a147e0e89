"""Compiled loops for the function in ``rounded_matrix.py``, one row of the matrix at a time.

Each operand has a leading dimension of members, and ``members[k]`` says which member of each
the result's member ``k`` takes. The columns are transposed, so that they are ``(d, n)``.
"""

from .._elimination.jit import Floats, Ints, routine, subroutine, summing_subroutine
from .._tensors import rounded_hat

_value = subroutine(rounded_hat)

# Places in a parameter, after its lengthscales.
_ROUNDING, _INTERACTION, _HATS, _SLOPE, _SQUARE, _BOWL, _PRODUCT = range(7)

Operands = tuple[Floats, Floats, Floats]


@routine
def fill(
    operands: Operands, members: Ints, places: Ints, hats: Floats, out: Floats, work: Floats
) -> None:
    """Write the rows at ``places``, which count through all members.

    Without a trend, ``out`` is ``hats``. ``work`` is ``(2, n)``.
    """
    rows, all_columns, parameters = operands
    for place in places:
        member, i = divmod(place, out.shape[1])
        a, b, c = members[member]
        x, columns, parameter = rows[a, i], all_columns[b], parameters[c]
        _fill_hats(x, columns, parameter, hats[member, i])
        if len(parameter) > len(x) + _HATS:
            _fill_trend(x, columns, parameter[len(x) :], hats[member, i], out[member, i], work)


@routine
def add_gradients(
    operands: Operands,
    members: Ints,
    places: Ints,
    hats: Floats,
    by_out: Floats,
    work: Floats,
    totals: Operands,
) -> None:
    """Add to the operands' gradients what the rows at ``places`` contribute."""
    rows, all_columns, parameters = operands
    for place in places:
        member, i = divmod(place, hats.shape[1])
        a, b, c = members[member]
        x, columns, parameter = rows[a, i], all_columns[b], parameters[c]
        by_x, by_columns, by_parameter = totals[0][a, i], totals[1][b], totals[2][c]
        d, products, weights = len(x), hats[member, i], by_out[member, i]
        has_trend = len(parameter) > d + _HATS
        variance = parameter[d + _HATS] if has_trend else 1.0

        by_logs = work[0]
        by_variance = _fill_products(weights, products, variance, by_logs)
        _add_hat_gradients(x, columns, parameter, by_logs, by_x, by_columns, by_parameter)
        if has_trend:
            by_parameter[d + _HATS] += by_variance
            found = by_x, by_columns, by_parameter[d:]
            _add_trend_gradients(x, columns, parameter[d:], weights, work, found)


@subroutine
def _fill_hats(x: Floats, columns: Floats, parameter: Floats, out: Floats) -> None:
    d, n = columns.shape
    rounding, interaction = parameter[d + _ROUNDING], parameter[d + _INTERACTION]
    for k in range(n):
        out[k] = 1.0
    for j in range(d):
        own, others, rate = x[j], columns[j], 1 / parameter[j]
        for k in range(n):
            hat = _value(abs(own - others[k]) * rate, rounding)
            out[k] *= (1 - interaction) + interaction * hat


@summing_subroutine
def _fill_products(a: Floats, b: Floats, scale: float, out: Floats) -> float:
    """Write ``scale * a * b``, and return the inner product of ``a`` and ``b``."""
    total = 0.0
    for k in range(len(out)):
        out[k] = scale * a[k] * b[k]
        total += a[k] * b[k]
    return total


@summing_subroutine
def _add_hat_gradients(
    x: Floats,
    columns: Floats,
    parameter: Floats,
    by_logs: Floats,
    by_x: Floats,
    by_columns: Floats,
    by_parameter: Floats,
) -> None:
    """Pass on the gradient by the logarithm of each product."""
    d, n = columns.shape
    rounding, interaction = parameter[d + _ROUNDING], parameter[d + _INTERACTION]
    for j in range(d):
        own, others, by_others, rate = x[j], columns[j], by_columns[j], 1 / parameter[j]
        by_own = by_length = by_rounding = by_interaction = 0.0
        for k in range(n):
            difference = own - others[k]
            apart = abs(difference) * rate
            hat = _value(apart, rounding)
            hat_by_apart, hat_by_rounding = _slopes(apart, rounding, hat)
            # Where a factor vanishes, so do its slopes.
            by_factor = by_logs[k] / max((1 - interaction) + interaction * hat, 1e-300)
            by_distance = by_factor * hat_by_apart * (interaction * rate)
            by_difference = by_distance if difference > 0 else -by_distance
            by_others[k] -= by_difference
            by_own += by_difference
            by_length -= by_distance * apart
            by_rounding += by_factor * hat_by_rounding
            by_interaction += by_factor * (hat - 1)
        by_x[j] += by_own
        by_parameter[j] += by_length
        by_parameter[d + _ROUNDING] += by_rounding * interaction
        by_parameter[d + _INTERACTION] += by_interaction


@subroutine
def _slopes(apart: float, rounding: float, value: float) -> tuple[float, float]:
    """Differentiate ``rounded_hat`` by its two arguments."""
    foot = max(0.0, 1 - abs(1 - apart) * (1 / rounding))
    peak = max(0.0, 1 - apart * (1 / rounding))
    by_apart = peak * peak + (foot * foot / 2 - 1 if apart < 1 else -foot * foot / 2)
    by_rounding = (foot * foot * (3 - 2 * foot) - 2 * peak * peak * (3 - 2 * peak)) * (1 / 6)
    scale = 1 / (1 - rounding / 3)
    return by_apart * scale, (by_rounding + value * (1 / 3)) * scale


@subroutine
def _fill_sums(x: Floats, columns: Floats, inner: Floats, bowls: Floats) -> float:
    """Write each column's inner product with ``x`` and its bowl, and return the bowl of ``x``."""
    d, n = columns.shape
    bowl = 0.0
    for k in range(n):
        inner[k] = bowls[k] = 0.0
    for j in range(d):
        own, others = x[j], columns[j]
        bowl += own * own - 1
        for k in range(n):
            inner[k] += own * others[k]
            bowls[k] += others[k] * others[k] - 1
    return bowl


@subroutine
def _fill_trend(
    x: Floats, columns: Floats, scales: Floats, hats: Floats, out: Floats, work: Floats
) -> None:
    d, n = columns.shape
    inner, bowls = work[0], work[1]
    bowl = scales[_BOWL] * _fill_sums(x, columns, inner, bowls)
    variance, slope, product = scales[_HATS], scales[_SLOPE], scales[_PRODUCT]
    for k in range(n):
        out[k] = variance * hats[k] + bowl * bowls[k] + inner[k] * (slope + product * inner[k])
    for j in range(d):
        square, others = scales[_SQUARE] * (x[j] * x[j] - 1), columns[j]
        for k in range(n):
            out[k] += square * (others[k] * others[k] - 1)


@summing_subroutine
def _add_trend_gradients(
    x: Floats, columns: Floats, scales: Floats, weights: Floats, work: Floats, totals: Operands
) -> None:
    d, n = columns.shape
    by_x, by_columns, by_scales = totals
    inner, bowls = work[0], work[1]
    bowl = _fill_sums(x, columns, inner, bowls)
    slope, product = scales[_SLOPE], scales[_PRODUCT]
    by_slope = by_product = by_bowl = 0.0
    by_inner = inner  # Each entry is read before it is written.
    for k in range(n):
        by_slope += weights[k] * inner[k]
        by_product += weights[k] * inner[k] * inner[k]
        by_bowl += weights[k] * bowls[k]
        by_inner[k] = weights[k] * (slope + 2 * product * inner[k])
    by_scales[_SLOPE] += by_slope
    by_scales[_PRODUCT] += by_product
    by_scales[_BOWL] += by_bowl * bowl
    for j in range(d):
        own, others, by_others = x[j], columns[j], by_columns[j]
        curvature = 2 * (scales[_SQUARE] * (own * own - 1) + scales[_BOWL] * bowl)
        by_own = by_square = 0.0
        for k in range(n):
            by_own += by_inner[k] * others[k]
            by_square += weights[k] * (others[k] * others[k] - 1)
            by_others[k] += by_inner[k] * own + curvature * weights[k] * others[k]
        by_scales[_SQUARE] += by_square * (own * own - 1)
        by_x[j] += by_own + 2 * own * (scales[_SQUARE] * by_square + scales[_BOWL] * by_bowl)
