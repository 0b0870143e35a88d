"""Before the first step of its kind, go through a tiny one, so that the kernels compile side by side."""

from moe_kernels.experts import sliced
from moe_kernels.experts.step import Step

_seen: set[tuple] = set()


def rehearse(step: Step) -> None:
    """It writes nothing, so it must cache nothing: it has no `owners`, and skips packed weights' tables."""
    options = step.options
    kind = options, step.kernels, step.x.shape[1], len(step.tensors)  # a back end serves one device and dtype
    if kind in _seen or options.up_format or options.down_format:
        return
    _seen.add(kind)
    wanted = [name for name, tensor in step.tensors.items() if tensor.requires_grad]
    tensors = {name: tensor.detach()[:1] for name, tensor in (step.tensors | {"x": step.x}).items()}
    step.kernels.compile_ahead(lambda: _both_passes(Step(tensors, options, wanted)))


def _both_passes(step: Step) -> None:
    if step.options.low_memory:
        out = sliced.forward(step)
        if step.wanted:
            sliced.backward(step, out)
        return
    out, kept = step.forward()
    if step.options.keep and step.up is not None and step.down is not None:
        step.tensors |= kept
        step.backward_up(step.backward_down(out))
