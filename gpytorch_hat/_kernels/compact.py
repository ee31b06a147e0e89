"""Kernels of compact support whose lengthscale is bounded by the gaps in the training inputs."""

import copy
import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from gpytorch.module import RandomModuleMixin
from numpy.typing import ArrayLike
from torch import Tensor

from .._errors import DeformationWarning
from .._operators.dense import active_columns
from .._operators.pointwise import KernelOperator
from .._upstream import is_loading_samples
from .base import ExactKernel, floating
from .constraints import GapInterval, clears
from .gap_bounds import Rule, as_inputs, check_rule, column_bounds, lengthscale_bound

_LARGEST_POOL = 2**21  # Rows; more are thinned.
_FAR_ABOVE = 10  # An untrained lengthscale this many times a corrected start begins anew.


class InputHistory:
    """Pools inputs that keep changing, as minibatches do, and says when to measure them again.

    That is whenever the new rows outnumber the pool, which keeps the cost linear, and when the
    same new inputs come twice. Inputs that are learned, or of another batch shape, count only if
    they have more rows.
    """

    def __init__(self, x: Tensor) -> None:
        self._are_learned = x.requires_grad
        self._last = self._pool = x.detach().clone()
        self._new: list[Tensor] = []

    def update(self, x: Tensor) -> Tensor | None:
        """Take note of ``(*batch, n, d)`` inputs; return the pool if it is due to be measured."""
        self._are_learned |= x.requires_grad
        is_poolable = not self._are_learned and x.mT.shape[:-1] == self._pool.mT.shape[:-1]
        if not is_poolable and x.size(-2) <= self._pool.size(-2):
            return None
        x, self._last = x.detach(), self._last.to(x.device)
        is_repeat = torch.equal(self._last, x.to(self._last.dtype))
        if (is_repeat and not self._new) or not x.isfinite().all():
            return None

        self._last = x.clone()
        if not is_poolable:
            self._pool, self._new = self._last, []
            return self._pool
        self._new = [*self._new, self._last]
        if not is_repeat and sum(each.size(-2) for each in self._new) < self._pool.size(-2):
            return None
        rows = torch.cat([each.to(x) for each in (self._pool, *self._new)], -2)
        if rows.numel() == rows.size(-2):
            rows = rows.unique().view(*rows.shape[:-2], -1, 1)  # Far quicker than by rows.
        else:
            rows = rows.unique(dim=-2)
        self._pool, self._new = rows[..., :: 1 + rows.size(-2) // _LARGEST_POOL, :], []
        return self._pool

    def __deepcopy__(self, memo: dict[int, Any]) -> "InputHistory":
        copy = InputHistory.__new__(InputHistory)
        vars(copy).update(vars(self))  # Nothing is changed in place.
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A pickled bound, like a loaded one, stays as it is.


class Extent(NamedTuple):
    """What the inputs say about each lengthscale; all have the lengthscale's shape."""

    bound: Tensor
    span: Tensor
    start: Tensor


class CompactKernel(ExactKernel):
    """A kernel that sets its ``GapInterval`` from the inputs that it is trained on."""

    has_lengthscale = True
    _history: InputHistory | None = None  # None unless the kernel has set its own bound.
    _warns = True

    def __init__(self, rule: Rule = "connected", skip_outages: bool = True, **kwargs: Any) -> None:
        check_rule(rule)
        super().__init__(**kwargs)
        self.rule, self.skip_outages = rule, skip_outages
        # While this is a list, training evaluations append their inputs to it and set no bounds.
        self._recorded: list[Tensor] | None = None
        # Whether the lengthscale is a prior's draw that has yet to meet a bound.
        self._is_drawn = False
        if kwargs.get("lengthscale_constraint") is None:
            self.register_constraint("raw_lengthscale", GapInterval(self.raw_lengthscale.shape))

    def initialize_from_data(self, x: Tensor | ArrayLike) -> Self:
        """Set the bounds from inputs as they would be passed to the kernel, and return the kernel.

        A lengthscale that was set or trained is kept if it exceeds the new bound; any other
        starts afresh inside the interval. A user's own constraint is left alone. Later training
        inputs do not change these bounds.

        Raises:
            ValueError: If ``x`` is not finite or has fewer than two distinct points.
        """
        (x,) = active_columns(self, [as_inputs(x)])
        self._place(self._measure(x), keep_if_below=False)
        self._history = None
        return self

    @property
    def _interval(self) -> GapInterval | None:
        constraint = self.raw_lengthscale_constraint
        return constraint if isinstance(constraint, GapInterval) else None

    def _measure(self, x: Tensor) -> Extent:
        """Measure inputs that are in the kernel's own coordinates, or raise."""
        x = self._gap_points(x)
        return self._extent(x, lengthscale_bound(x, self.rule, self.skip_outages))

    def operator(self, inputs: list[Tensor]) -> KernelOperator:
        one = self._one(inputs[0])
        return self._operator(one, self.lengthscale.to(one.dtype), [floating(x) for x in inputs])

    @abstractmethod
    def _operator(self, one: Tensor, lengthscale: Tensor, inputs: list[Tensor]) -> KernelOperator:
        """Build the matrix, with ``one`` for its scale."""

    def _gap_points(self, x: Tensor) -> Tensor:
        """Return the points whose gaps bound the lengthscale."""
        return x

    def observe(self, x: Tensor) -> None:
        """Set the bounds at the first training evaluation, and correct them at later ones."""
        interval = self._interval
        if self._recorded is not None:
            self._recorded.append(x)
        elif interval is None or isinstance(self, RandomModuleMixin) or not x.numel():
            return  # Under Pyro the lengthscale is the prior's draw, wherever that falls.
        elif self._history is None:
            # The operator reports inputs that are not finite.
            if not interval.data_bound.any() and x.isfinite().all():
                self._set_own_bounds(x)
        elif isinstance(self.raw_lengthscale, torch.nn.Parameter):  # Not in `functional_call`.
            pool = self._history.update(x)
            if pool is not None:
                self._correct_own_bounds(x, pool)

    def _set_own_bounds(self, x: Tensor) -> None:
        extent = self._measure_or_warn(x)
        if extent and extent.bound.any():
            self._place(extent, keep_if_below=True)
            self._history = InputHistory(x)

    @torch.no_grad()
    def _correct_own_bounds(self, x: Tensor, pool: Tensor) -> None:
        """Take the lower of the bounds from the latest inputs and from all that were seen."""
        latest, pooled = self._measure_or_warn(x), self._measure_or_warn(pool)
        interval, raw = self.raw_lengthscale_constraint, self.raw_lengthscale
        if not (latest and pooled):
            return
        is_lower = (latest.bound > 0) & (latest.bound <= pooled.bound)
        extent = Extent(*(a.where(is_lower, b) for a, b in zip(latest, pooled, strict=True)))
        if not torch.allclose(extent.bound, interval.data_bound, rtol=1e-9, atol=0):
            current = interval.transform(raw.double())
            # A frozen lengthscale, or one below its old bound, is the user's choice.
            is_chosen = (interval.lower_bound < interval.data_bound) | (not raw.requires_grad)
            is_bad_start = (raw == 0) & (current > _FAR_ABOVE * extent.start)
            is_kept = is_chosen | (clears(current, extent.bound) & ~is_bad_start)
            value = current.where(is_kept | (extent.bound == 0), extent.start)
            interval.place(extent.bound, extent.span, raw, value)

    def _measure_or_warn(self, x: Tensor) -> Extent | None:
        try:
            x = self._gap_points(x)
            return self._extent(x, column_bounds(x.detach(), self.rule, self.skip_outages))
        except ValueError as error:
            if self._warns:
                warnings.warn(str(error), DeformationWarning, stacklevel=2)
            return None

    def _extent(self, x: Tensor, bound: Tensor) -> Extent:
        if self.ard_num_dims not in (None, x.size(-1)):
            raise ValueError(
                f"ard_num_dims is {self.ard_num_dims}, but x has {x.size(-1)} columns."
            )
        span = (x.amax(-2) - x.amin(-2)).detach().double()
        start = torch.maximum(2 * bound, _first_share(x) * span)
        return Extent(*(self._largest(values) for values in (bound, span, start)))

    def _largest(self, values: Tensor) -> Tensor:
        """Reduce ``(*batch, d)`` to the lengthscale's shape: a shared lengthscale must suit all."""
        raw = self.raw_lengthscale
        values = torch.broadcast_tensors(values.to(raw.device).unsqueeze(-2), raw)[0]
        shape = (1,) * (values.dim() - raw.dim()) + raw.shape
        return values.amax([dim for dim, size in enumerate(shape) if size == 1]).reshape(raw.shape)

    @torch.no_grad()
    def _place(self, extent: Extent, keep_if_below: bool) -> None:
        interval = self._interval
        if interval is None or not extent.bound.any():
            return
        raw = self.raw_lengthscale.detach()
        current = interval.transform(raw.double())
        current = _count_from(extent.bound, current) if self._is_drawn else current
        self._is_drawn = False
        chosen = (raw != 0) | (interval.data_bound > 0)
        keep = (chosen if keep_if_below else chosen & clears(current, extent.bound)) | (
            extent.bound == 0
        )
        value = torch.where(keep, current, extent.start)
        self._warn_if_below(value, extent.bound)
        interval.place(extent.bound, extent.span, raw, value)

    def _set_lengthscale(self, value: Tensor | float) -> None:
        interval = self._interval
        if interval is None:
            return super()._set_lengthscale(value)
        raw = self.raw_lengthscale
        value = torch.as_tensor(value, dtype=torch.float64, device=raw.device)
        if not (value.isfinite() & (value > 0)).all():
            raise ValueError(
                f"A lengthscale must be positive and finite, but got {value.tolist()}."
            )
        if not is_loading_samples(self):
            value = value.view_as(raw) if value.numel() == raw.numel() else value.expand_as(raw)
        if not self._takes_samples:
            self._warn_if_below(value, interval.data_bound)
        interval.admit(value.detach())
        self._is_drawn = False
        self.initialize(raw_lengthscale=interval.inverse_transform(value).to(raw.dtype))

    def _lengthscale_closure(self, m: "CompactKernel", v: Tensor) -> None:
        """Set a prior's draw. As a starting point, one below the bound counts from the bound."""
        is_start = m._interval is not None and not m._takes_samples
        if is_start:
            v = _count_from(m.raw_lengthscale_constraint.data_bound, v)
        m._set_lengthscale(v)
        m._is_drawn = is_start

    @property
    def _takes_samples(self) -> bool:
        """Whether Pyro is setting the parameters, whose values must then be taken as they are."""
        return isinstance(self, RandomModuleMixin) or is_loading_samples(self)

    def _warn_if_below(self, value: Tensor, bound: Tensor) -> None:
        below = ~clears(value, bound)
        if self._warns and below.any():
            warnings.warn(
                f"The lengthscale {value[below][0]:g} does not exceed {bound[below][0]:g}, the "
                "bound from the gaps between the inputs. It is kept, but the kernel cannot bridge "
                "those gaps, so the posterior falls back towards the prior there (deformation).",
                DeformationWarning,
                stacklevel=2,
            )

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # A raw value means nothing under another constraint, and GPyTorch would load it silently.
        own, name = self.raw_lengthscale_constraint, f"{prefix}raw_lengthscale_constraint."
        upper = state_dict.get(f"{name}upper_bound", own.upper_bound)
        saved = f"{name}data_bound" in state_dict, bool(upper.isfinite().all())
        expected = self._interval is not None, bool(own.upper_bound.isfinite().all())
        if f"{prefix}raw_lengthscale" in state_dict and saved != expected:
            raise RuntimeError(
                f"{prefix}raw_lengthscale was saved under another constraint than this kernel's "
                f"{self.raw_lengthscale_constraint}. Build the kernel with the same "
                "`lengthscale_constraint` as the saved one, or copy `lengthscale` itself."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._history = None

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        if not self.batch_shape:
            return self
        if len(index) > len(self.batch_shape):
            raise IndexError(f"Too many indices for a kernel of batch shape {self.batch_shape}.")
        return self._map_batch(lambda tensor: tensor[index])

    def expand_batch(self, *sizes: Any) -> Self:
        batch = torch.Size(sizes if isinstance(sizes[0], int) else sizes[0])
        return self._map_batch(lambda tensor: tensor.expand(*batch, -1, -1))

    def _map_batch(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Copy the kernel with ``function`` applied to its parameters and their bounds."""
        kernel = copy.deepcopy(self)
        for tensor in (*kernel.parameters(), *kernel.raw_lengthscale_constraint.buffers()):
            if tensor.dim() > 1 and tensor.shape[:-2] == self.batch_shape:
                tensor.data = function(tensor.data).clone()
        kernel.batch_shape = kernel.raw_lengthscale.shape[:-2]
        return kernel


def _count_from(bound: Tensor, value: Tensor) -> Tensor:
    return torch.where(clears(value, bound), value, value + bound)


def _first_share(x: Tensor) -> float:
    """Return the share of the inputs' span that a lengthscale starts from, if the bound allows."""
    n, d = x.shape[-2:]
    if d > 1:  # A start near the bound would leave most points without neighbours.
        return min(1, 300 / n)
    # A short run of Adam cannot climb far. Learned inducing points are sparser than their data.
    return min(1 / 3 if x.requires_grad else 1 / 4, 20 / n)
