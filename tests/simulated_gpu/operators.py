"""What happens around each of PyTorch's operators: its operands' devices are checked, and its results get theirs."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.placement import HOST, UNDECIDED, Real, is_on_gpu, place_of, put
from tests.simulated_gpu.runtime import index_of, state, tensors_in, wait_for_device

aten = torch.ops.aten
NEED_A_VALUE = {aten._local_scalar_dense, aten.equal, aten._linalg_check_errors}
SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def check_operands(operator, arguments, options):
    """Raises or waits where CUDA would, for an operator that has an operand on a GPU."""
    family = operator.overloadpacket
    operands = [each for each in tensors_in((arguments, options)) if is_on_gpu(each) or each.dim()]  # a scalar may stay
    if family in INDEXING and is_on_gpu(arguments[0]):  # indices may come from the host, at the price of a wait
        indices = tensors_in(arguments[1])
        operands = [each for each in operands if all(each is not index for index in indices)]
        if any(place_of(index) == HOST or index.dtype == torch.bool for index in indices):
            wait_for_device(operator)
    places = {place_of(each) for each in operands} - {UNDECIDED}
    if len(places) > 1 and family is not aten.copy_:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got them on {places}")
    if options.get("generator") is not None:
        raise RuntimeError(f"Expected a 'cuda' device type for the generator of {operator}")
    if len(places) > 1 or family in NEED_A_VALUE | SIZED_BY_VALUES or operator is aten.repeat_interleave.Tensor:
        wait_for_device(operator)


class CheckedOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        inputs = tensors_in((arguments, options))
        places = {place_of(each) for each in inputs}
        gpu = next((place for place in places if isinstance(place, int)), None)
        if gpu is not None:
            check_operands(operator, arguments, options)

        if state.recording and gpu == state.device and operator._schema.is_mutable:
            state.recording.overwritten += [(Real.detach(each), each.clone()) for each in tensors_in(arguments[0])]
        result = operator(*arguments, **options)
        storages = {each.untyped_storage()._cdata for each in inputs}
        created = [each for each in tensors_in(result) if each.untyped_storage()._cdata not in storages]
        if gpu is None:
            put(created, HOST if HOST in places else UNDECIDED)
        else:
            put(created + [each for each in tensors_in(result) if place_of(each) == UNDECIDED], gpu)

        # A graph holds the kernels of the current device. Views need none, and another device's just run.
        computes = (created or operator._schema.is_mutable) and torch.Tag.inplace_view not in operator.tags
        if state.recording and computes and gpu in (None, state.device):
            call = tree_map_only(torch.Tensor, Real.detach, (arguments, options, result))
            state.recording.calls.append((operator, *call))
        return result


class PlacedFactories(TorchFunctionMode):
    """Gives a place to the tensors that Python code makes from nothing, as `torch.zeros(3, device=…)` does."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*arguments, **options)
        gpu = None if options.get("device") is None else index_of(options["device"])
        if gpu is not None:
            result = function(*arguments, **options | {"device": "cpu"})
            if function in (torch.tensor, torch.as_tensor):
                wait_for_device("a copy from the host")
                result = result.clone()
            return put(result, gpu)
        if tensors_in((arguments, options)):
            return function(*arguments, **options)
        recorded = len(state.recording.calls) if state.recording else None
        result = put(function(*arguments, **options), HOST)
        if state.recording:
            del state.recording.calls[recorded:]  # a graph holds nothing of the host's work
        return result
