"""A simulated accelerator, so that the code for a GPU is tested on any machine.

Its tensors compute on the CPU but belong to another device. As with CUDA, they refuse to mix with
CPU tensors. `Traffic` counts launches and waits, and records each copy to the host.
"""

import functools
import time

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, CPU = torch.ops.aten, torch.device("cpu")
# CUDA waits in these, for their result, for its size or for an error code.
WAITS = {
    getattr(aten, name)
    for name in """_local_scalar_dense equal allclose is_nonzero nonzero masked_select bincount
    _unique2 unique_dim unique_consecutive _linalg_check_errors cholesky_inverse cholesky_solve
    _linalg_eigh""".split()  # noqa: SIM905
}
FREE = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
SCANS = {aten.cumsum, aten.cumsum_, aten.cummax, aten.cummin}
CROSSINGS = {aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_}


@functools.cache
def device():
    _setup_privateuseone_for_python_backend("remote")
    return torch.device("remote:0")


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, local.shape, dtype=local.dtype, device=device(), **layout
        )
        self.local = local
        return self

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise AssertionError("use remote tensors inside `with Traffic()`")

    def __repr__(self):
        return f"Remote({self.local})"


class Traffic(TorchDispatchMode):
    """Without `has_float64`, the device refuses that dtype as MPS does."""

    def __init__(self, has_float64=True):
        super().__init__()
        self._has_float64, self._reads = has_float64, _Reads()
        self.reset()

    def reset(self):
        self.waits, self.launches, self.to_host = 0, 0, []
        # The host's own time from each wait to the next launch, while a card has nothing to do.
        self.idle, self._drained = 0.0, None

    def __enter__(self):
        self._reads.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._reads.__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self._drained:
            self.idle += time.perf_counter() - self._drained
        waits, launches = self.waits, self.launches
        out = self._run(function, args, kwargs or {})
        is_drained = self.waits > waits or (self._drained and self.launches == launches)
        self._drained = time.perf_counter() if is_drained else None
        return out

    def _run(self, function, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        remote = [tensor for tensor in tensors if isinstance(tensor, Remote)]
        target = kwargs.get("device") or (device() if remote else CPU)
        if not remote and target == CPU:
            return function(*args, **kwargs)
        if function.overloadpacket is aten.copy_ and not isinstance(args[0], Remote):
            self.waits += 1
            self.to_host.append((args[1].dtype, args[1].numel()))
            return function(args[0], args[1].local)
        if function.overloadpacket in CROSSINGS:
            assert isinstance(args[0], Remote), f"{function} on the host got a remote tensor"
        elif remote:
            stray = [t for t in tensors if not isinstance(t, Remote) and t.dim()]
            assert not stray, f"{function} got tensors on two devices"
        if function.overloadpacket in SCANS:
            length, columns = args[0].size(args[1]), args[0].shape[args[1] % args[0].dim() + 1 :]
            assert length < 1000 or not columns, f"{function} would take one thread a column"
        self.launches += not function.is_view and function.overloadpacket not in FREE
        self.waits += target == CPU or _waits(function, tensors, kwargs)
        if target == CPU:
            self.to_host.append((remote[0].dtype, remote[0].numel()))

        def unwrap(leaf):
            return (
                leaf.local
                if isinstance(leaf, Remote)
                else CPU
                if isinstance(leaf, torch.device)
                else leaf
            )

        out = function(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
        if target == CPU:
            return out.clone()
        if not self._has_float64 and getattr(out, "dtype", None) == torch.float64:
            raise TypeError("This device does not support float64.")
        out = tree_map(lambda leaf: Remote(leaf) if torch.is_tensor(leaf) else leaf, out)
        return return_and_correct_aliasing(function, args, kwargs, out) if remote else out


def _waits(function, tensors, kwargs):
    """Whether CUDA waits in an operation whose result stays on the device."""
    kind, on_host = function.overloadpacket, [t for t in tensors if not isinstance(t, Remote)]
    is_upload = on_host and (kind in (aten._to_copy, aten.copy_) or any(t.dim() for t in on_host))
    indices = tensors[1:] if kind is aten.index else tensors[1:-1]
    has_mask = kind in CROSSINGS and any(t.dtype == torch.bool for t in indices)
    has_unknown_size = function is aten.repeat_interleave.Tensor and not kwargs.get("output_size")
    return bool(kind in WAITS or is_upload or has_mask or has_unknown_size)


class _Reads(TorchFunctionMode):
    """Stands in for the methods that bypass torch's dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("tensor", "as_tensor", "new_tensor"):
            target = kwargs.get("device") or getattr(args[0], "device", None)
            if target not in (None, CPU, "cpu") and not torch.is_tensor(args[-1]):
                return function(*args, **kwargs | {"device": CPU}).to(target)
        if args and isinstance(args[0], Remote):
            if name == "tolist" or (name == "numpy" and kwargs.get("force")):
                return function(args[0].detach().cpu())
            if name == "__format__":
                return function(args[0].cpu(), *args[1:])
            if name == "__deepcopy__":
                copy = args[0].detach().clone().requires_grad_(args[0].requires_grad)
                copy._is_param = isinstance(args[0], torch.nn.Parameter)
                return copy
        return function(*args, **kwargs)
