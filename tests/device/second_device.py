"""A second device that computes on the CPU, and is as strict as CUDA about mixing.

torch keeps a backend until the process ends, so only ``device_cases.py`` imports this.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

MAY_MIX = {"copy_", "_to_copy", "_foreach_copy_"}
TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Backend(_DummyBackendModule):
    """Draws come from the CPU's generator, so both devices give the same results."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


_setup_privateuseone_for_python_backend("second", Backend())
torch.__future__.set_swap_module_params_on_conversion(True)  # to() keeps identities
DEVICE = torch.device("second", 0)


class Remote(torch.Tensor):
    """A tensor that claims to be on the device, around one that is on the CPU."""

    @staticmethod
    def __new__(cls, local):
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        return cls._make_wrapper_subclass(
            cls, local.size(), dtype=local.dtype, device=DEVICE, **layout
        )

    def __init__(self, local):
        self.local = local

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, *args, **(kwargs or {}))

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __reduce_ex__(self, protocol):
        """Save as ``map_location="cpu"`` would load."""
        return self.local.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __repr__(self):
        return f"Remote({self.local})"

    def tolist(self):
        return self.local.tolist()

    def numpy(self):
        raise TypeError("a tensor on the second device cannot become an array")


def check_devices(operation, args, kwargs):
    """Allow CPU tensors only as scalars that are read, as indices, and in copies."""
    name = operation.overloadpacket.__name__
    if name in MAY_MIX:
        return
    if name in TAKE_CPU_INDICES and isinstance(args[0], Remote):
        args = args[0], *args[2:]
    target = kwargs.get("out", args[0] if name.endswith("_") else None)
    for tensor in filter(torch.is_tensor, tree_leaves([args, kwargs])):
        if tensor.is_cpu and (tensor.ndim > 0 or tensor is target):
            raise RuntimeError(f"{operation} mixes the second device with the CPU")


def compute(operation, *args, **kwargs):
    check_devices(operation, args, kwargs)
    local_args, local_kwargs = tree_map_only(Remote, lambda t: t.local, (args, kwargs))
    destination = kwargs.get("device") or DEVICE
    if "device" in kwargs and destination.type == DEVICE.type:
        local_kwargs["device"] = torch.device("cpu")
    result = operation(*local_args, **local_kwargs)
    if destination.type != DEVICE.type:
        return result
    remote = tree_map_only(torch.Tensor, Remote, result)
    return return_and_correct_aliasing(operation, args, kwargs, remote)


def upload(source, destination, non_blocking=False):
    """Serve ``torch.tensor(values, device=DEVICE)``, which goes past the subclass."""
    destination.local.copy_(source)
    return destination


FACTORIES, UPLOADS = torch.library.Library("_", "IMPL"), torch.library.Library(
    "aten", "IMPL"
)
FACTORIES.fallback(compute, "PrivateUse1")
UPLOADS.impl("_copy_from", upload, "PrivateUse1")
