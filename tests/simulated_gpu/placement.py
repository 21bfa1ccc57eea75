"""Where a tensor counts as being, and the methods of a tensor that show or change that."""

import torch

from tests.simulated_gpu.runtime import index_of, tensors_in, wait_for_device

Real = torch._C.TensorBase
HOST = "host"
UNDECIDED = "undecided"  # made inside PyTorch from another tensor's options, so it is wherever it is first used


def place_of(tensor):
    """A GPU's number, `HOST` or `UNDECIDED`."""
    return getattr(tensor.untyped_storage(), "simulated_place", HOST)


def is_on_gpu(tensor):
    return isinstance(place_of(tensor), int)


def put(tree, place):
    for tensor in tensors_in(tree):
        tensor.untyped_storage().simulated_place = place
    return tree


def device(tensor):
    return torch.device("cuda", place_of(tensor)) if is_on_gpu(tensor) else Real.device.__get__(tensor)


def to(tensor, *arguments, copy=False, **options):
    if arguments and isinstance(arguments[0], torch.Tensor):
        arguments = arguments[0].device, arguments[0].dtype
    target, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    dtype = dtype or tensor.dtype
    here = place_of(tensor) if is_on_gpu(tensor) else None
    if target is None or target.type == "meta" or index_of(target) == here:
        return Real.to(tensor, dtype, copy=copy)
    if not non_blocking or target.type == "cpu":
        wait_for_device("a copy between devices")
    return put(Real.to(tensor, dtype, copy=True), HOST if target.type == "cpu" else index_of(target))


def numpy(tensor, **options):
    if is_on_gpu(tensor):
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    with torch._C._DisableTorchDispatch():
        return Real.numpy(tensor, **options)


def tolist(tensor):
    if is_on_gpu(tensor):
        wait_for_device("tolist")
    with torch._C._DisableTorchDispatch():
        return Real.tolist(tensor)


def deep_copy(tensor, memo):
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


TENSOR_METHODS = {
    "device": property(device),
    "is_cpu": property(lambda tensor: device(tensor).type == "cpu"),
    "to": to,
    "cpu": lambda tensor: to(tensor, "cpu"),
    "pin_memory": lambda tensor: tensor,
    "numpy": numpy,
    "tolist": tolist,
    "__deepcopy__": deep_copy,
}
