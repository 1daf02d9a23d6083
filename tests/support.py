"""Shared by the tests. With a GPU they all run real nvFuser, and without one they simulate."""

import functools
import itertools
import traceback

import thunder
import torch
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map_only, tree_structure

from thunder_ext import explain
from thunder_ext.testing import kernel_names as kernel_names
from thunder_ext.testing import simulate
from thunder_ext.testing.kernels import why_no_gpu

ON_GPU = why_no_gpu() is None
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
jit = thunder.jit if ON_GPU else simulate

_numbers = itertools.count()


def compiled(fn, *, fullgraph=False, dynamic=None, **options):
    options["simulate"] = not ON_GPU
    return torch.compile(fn, backend="thunder_ext", fullgraph=fullgraph, dynamic=dynamic, options=options)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)


def unique_name(stem="op"):
    return f"scratch::{stem}{next(_numbers)}"


def regions(jitted):
    """The names inside each nvFusion of the last call's forward."""
    return [list(region.ops) for region in explain(jitted).regions]


_library = torch.library.Library("scratch", "FRAGMENT")
_launches = {}


def define(schema, kernel, *, fake=None, backward=None, setup_context=None, tags=(), name=None):
    """An op defined as a C++ extension does it. Unless `fake` is given, `kernel` serves as that too."""
    name = name or unique_name()
    _library.define(name.removeprefix("scratch::") + schema, tags=tags)
    op = functools.reduce(
        getattr, (name if "." in name else f"{name}.default").split("::")[1].split("."), torch.ops.scratch
    )
    _launches[op] = 0

    def counted(*args, **kwargs):
        _launches[op] += 0 if is_being_compared() else 1
        with torch.no_grad():
            return kernel(*args, **kwargs)

    for key in ("CPU", "CUDA") if "Tensor" in schema.split("->")[0] else ("CompositeExplicitAutograd",):
        _library.impl(op, counted, key)
    if fake is not False:
        torch.library.register_fake(op, fake or kernel, lib=_library)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
    return op


def is_being_compared():
    """Inside an op: whether it runs only to be compared with what is fused in its place."""
    return any(frame.f_code.co_name in ("rehearse", "_fails_unfused") for frame, _ in traceback.walk_stack(None))


def launches(op):
    """How often the kernel of an op from `define` has run for a result since this was last asked."""
    count, _launches[op] = _launches[op], 0
    return count


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*(x for x in inputs if isinstance(x, torch.Tensor)))


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copies(tree):
    """`tree` in new memory, with the same layouts, aliasing and need for gradients."""
    storages, made = {}, {}

    def copy(tensor):
        if id(tensor) not in made:
            old = tensor.untyped_storage()
            storage = storages.setdefault(old._cdata, old.clone())
            twin = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            made[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
        return made[id(tensor)]

    return tree_map_only(torch.Tensor, copy, tree)


def observe(fn, args, kwargs):
    """All that a caller can see of a call: its result, the whole memory of its inputs, and their gradients."""
    args, kwargs = copies((args, kwargs))
    inputs = tensors_in((args, kwargs))
    wanted = [x for x in inputs if x.requires_grad]
    torch.manual_seed(1)
    result = fn(*args, **kwargs)
    memory = [t.detach().new_empty(0).set_(t.untyped_storage()).clone() for t in inputs]
    outputs = [(position, y) for position, y in enumerate(tensors_in(result)) if y.requires_grad]
    grads = [None] * len(wanted)
    if outputs and wanted:
        weights = [torch.randn(y.shape, generator=torch.Generator().manual_seed(i)).to(y) for i, y in outputs]
        grads = torch.autograd.grad([y for _, y in outputs], wanted, weights, allow_unused=True)
    differentiable = [position for position, _ in outputs]
    return {"result": result, "memory": memory, "gradients": list(grads), "differentiable": differentiable}


def assert_like_eager(jitted, fn, *args, **kwargs):
    """Eager runs first, so afterwards `launches` counts the compiled call alone."""
    expected = observe(fn, args, kwargs)
    for op in _launches:
        launches(op)
    got = observe(jitted, args, kwargs)
    halves = any(t.is_floating_point() and t.element_size() == 2 for t in tensors_in(expected))
    tolerance = 2e-2 if halves else 2e-5
    assert tree_structure(got) == tree_structure(expected)
    for (path, ours), theirs in zip(tree_leaves_with_path(got), tree_leaves(expected)):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(
                ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m, p=path: f"{keystr(p)}: {m}"
            )
        else:
            assert (type(ours), ours) == (type(theirs), theirs)
    return got["result"]


def top_level(trace):
    """The names of a trace's lines, without those that only unpack, delete or return."""
    plumbing = ("unpack_", "python_", "clear_mutable")
    return [line.sym.name for line in trace.bound_symbols if not line.sym.name.startswith(plumbing)]
