"""Before the first step of its kind, go through a tiny one, so that the kernels compile side by side."""

from moe_kernels.experts import sliced
from moe_kernels.experts.step import Options, Step, Tensors, kernels_for, make_plan
from moe_kernels.ops.permutation import as_matrix

_seen: set[tuple] = set()


def rehearse(tensors: Tensors, options: Options) -> None:
    """It writes nothing, so it skips packed weights, whose steps read their tables."""
    kernels = kernels_for(tensors["x"], options)  # a back end serves one device and dtype
    kind = options, kernels, tensors["x"].shape[-1], len(tensors)
    if kind in _seen or options.up_format or options.down_format:
        return
    _seen.add(kind)
    kernels.compile_ahead(lambda: _both_passes(tensors, options))


def _both_passes(tensors: Tensors, options: Options) -> None:
    wanted = [name for name, tensor in tensors.items() if tensor.requires_grad]
    tensors = tensors | make_plan(tensors, options) | {"x": as_matrix(tensors["x"])}
    step = Step({name: tensor.detach()[:1] for name, tensor in tensors.items()}, options, wanted)
    if options.low_memory:
        out = sliced.forward(step)
        if wanted:
            sliced.backward(step, out)
        return
    out, kept = step.forward()
    if options.keep and step.up is not None and step.down is not None:
        step.tensors |= kept
        step.backward_up(step.backward_down(out))
