"""What a test needs beyond `bench.training.fake` to run a GPU's code without one."""

from contextlib import contextmanager
from graphlib import TopologicalSorter
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.training.fake import fake_autocast, fake_tensors
from bench.training.hardware import Hardware

needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
aten = torch.ops.aten
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def require_one_device(operation, leaves, is_on_gpu):
    """CUDA's rule: only a copy, a single number or an index may come from the host."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if operation.overloadpacket in COPIES or (operation.overloadpacket in INDEXING and is_on_gpu(tensors[0])):
        return
    if len({is_on_gpu(one) for one in tensors if one.ndim or is_on_gpu(one)}) > 1:
        raise RuntimeError(f"{operation} has tensors on two devices")


class Strict(TorchDispatchMode):
    """Fake tensors let some mixed devices pass. It also refuses the copies that make the host wait."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        require_one_device(operation, tree_leaves((arguments, options)), lambda tensor: tensor.is_cuda)
        if operation == aten._to_copy.default and arguments[0].is_cpu and "device" in options:
            assert options["device"].type == "cpu" or options.get("non_blocking")
        if operation == aten.index.Tensor and arguments[0].is_cuda:
            assert all(index is None or index.is_cuda for index in arguments[1])
        return operation(*arguments, **options)


def backward(loss):
    """autograd's engine asks the driver for streams, so its nodes are called here, in order."""
    inputs_of, waiting = {}, [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in inputs_of:
            inputs_of[node] = [earlier for earlier, _ in node.next_functions if earlier]
            waiting += inputs_of[node]
    gradients = {(loss.grad_fn, 0): torch.ones_like(loss)}
    for node in list(TopologicalSorter(inputs_of).static_order())[::-1]:
        given = [gradients.pop((node, place), None) for place in range(len(node._input_metadata))]
        if hasattr(node, "variable"):
            node.variable.grad = given[0]
            continue
        found = getattr(node, "apply", node)(*given)
        found = found if isinstance(found, tuple) else [found]
        for (earlier, place), gradient in zip(node.next_functions, found, strict=False):
            if earlier and gradient is not None:
                wanted = earlier._input_metadata[place]
                gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
                gradients[earlier, place] = gradients.get((earlier, place), 0) + gradient


def step(method, batch):
    """A whole step in bf16 of a fake copy. A fake tensor has no value, so reading one fails by itself."""
    optimiser = method.optimiser()
    with Strict():
        with torch.no_grad():
            views = method.views(batch)
        with fake_autocast(Hardware("cuda", "bf16")):
            loss = torch.stack(list(method(batch, views).values())).sum()
        with torch.no_grad():
            backward(loss)
            assert all(weight.grad.is_cuda for weight in method.parameters() if weight.requires_grad)
            method.before_step(optimiser, 0.5)
            optimiser.step()
            method.after_step(0.5)
    return loss


class OnGpu(torch.Tensor):
    """A CPU's values that pass for a GPU's, for code that branches on them, as a solver does."""

    @staticmethod
    def __new__(cls, values):
        facts = {"strides": values.stride(), "dtype": values.dtype, "device": torch.device("cuda", 0)}
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, **facts)

    def __init__(self, values):
        self.held = values

    def __repr__(self):
        return f"OnGpu({self.held})"

    def tolist(self):
        return self.held.tolist()

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _computed(operation, arguments, options or {})


def _computed(operation, arguments, options):
    leaves = tree_leaves((arguments, options))
    require_one_device(operation, leaves, lambda tensor: isinstance(tensor, OnGpu))
    is_on_gpu = any(isinstance(leaf, OnGpu) for leaf in leaves)
    if options.get("device") is not None:
        is_on_gpu, options = options["device"].type == "cuda", options | {"device": torch.device("cpu")}
    plain, named = tree_map_only(OnGpu, lambda tensor: tensor.held, (arguments, options))
    outputs = operation(*plain, **named)
    if operation._schema.is_mutable and plain and outputs is plain[0]:
        return arguments[0]
    return tree_map_only(torch.Tensor, OnGpu, outputs) if is_on_gpu else outputs


class _Placing(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return _computed(operation, arguments, options or {})


@contextmanager
def simulated_gpu():
    """Within it, whatever is put on the GPU is an `OnGpu`. It has no gradients."""
    with patch("torch.cuda._lazy_init"), fake_tensors(), _Placing():
        yield
