"""A simulated accelerator, so that the code for a GPU is tested on any machine.

Its tensors compute on the CPU but belong to another device. As with CUDA, they refuse to mix with
CPU tensors. `Traffic` records each wait for the device and each copy to the host.
"""

import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, CPU = torch.ops.aten, torch.device("cpu")
WAITS = {
    aten._local_scalar_dense,
    aten.equal,
    aten.nonzero,
    aten._unique2,
    aten._linalg_check_errors,
}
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
    def __init__(self):
        super().__init__()
        self.waits, self.launches, self.to_host, self._reads = 0, 0, [], _Reads()

    def __enter__(self):
        self._reads.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._reads.__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        remote = [tensor for tensor in tensors if isinstance(tensor, Remote)]
        target = kwargs.get("device") or (device() if remote else CPU)
        if not remote and target == CPU:
            return function(*args, **kwargs)
        if function.overloadpacket is aten.copy_ and not isinstance(args[0], Remote):
            self.to_host.append((args[1].dtype, args[1].numel()))
            return function(args[0], args[1].local)
        if function.overloadpacket in CROSSINGS:
            assert isinstance(args[0], Remote), f"{function} on the host got a remote tensor"
        elif remote:
            stray = [t for t in tensors if not isinstance(t, Remote) and t.dim()]
            assert not stray, f"{function} got tensors on two devices"
        self.launches += not function.is_view
        self.waits += function.overloadpacket in WAITS or target == CPU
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
        out = tree_map(lambda leaf: Remote(leaf) if torch.is_tensor(leaf) else leaf, out)
        return return_and_correct_aliasing(function, args, kwargs, out) if remote else out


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
