"""The step's tie to autograd.

Whatever traces the call sees `torch.library` ops. A plain call goes round the dispatcher, whose Python would
set the pace of a short batch. Both keep their tensors by `_save` and get their gradients from `_gradients`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.experts import sliced
from moe_kernels.experts.fp8 import fake_cast, find_owners
from moe_kernels.experts.rehearsal import rehearse
from moe_kernels.experts.step import Options, Sinks, Step, Tensors, new_gradient
from moe_kernels.ops.checks import refuse_tangents
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import as_matrix
from moe_kernels.quant.e4m3 import Scaled


def run(tensors: Tensors, options: Options, sinks: Sinks) -> Tensor:
    """The result of the step, with its gradients."""
    if sinks:
        return _run_untraced(tensors, options, sinks)
    if observed(*tensors.values()):
        return forward_op(list(tensors.values()), " ".join(tensors), *flatten(options))[0]
    return _Untraced.apply((tensors, options, sinks), *tensors.values())


@torch.compiler.disable  # a traced backward cannot write into a buffer of its caller's
def _run_untraced(tensors: Tensors, options: Options, sinks: Sinks) -> Tensor:
    return _Untraced.apply((tensors, options, sinks), *tensors.values())


def kept_names(names: Collection[str], options: Options) -> list[str]:
    """What the forward pass of a step with these tensors keeps."""
    found = {"pre": "up.weight" in names and "down.weight" in names}
    found |= {"up.low": "up.a" in names, "down.low": "down.a" in names}
    return [name for name, made in found.items() if made and options.keep]


def _forward(step: Step) -> list[Tensor]:
    """The result, then what is kept."""
    rehearse(step)
    if step.options.low_memory:
        return [sliced.forward(step)]
    out, kept = step.forward()
    return [out, *(kept[name] for name in kept_names(step.tensors, step.options))]


def _save(ctx: Any, tensors: Tensors, options: Options, kept: Sequence[Tensor]) -> None:
    ctx.names, ctx.options = [*tensors, *kept_names(tensors, options)], options
    ctx.save_for_backward(*tensors.values(), *kept)


def _handed_on(names: Collection[str], options: Options) -> list[str]:
    """What the "down" stage hands to the "up" stage, besides the gradient of `pre`."""
    if not options.fp8 or "up.weight" not in names:
        return []
    return ["d_pre_scales"] if "x_data" in names else ["d_pre_scales", "x_data", "x_scales"]


def _backward_stage(stage: str, grad: Tensor, step: Step) -> Tensors:
    """The wanted gradients that this stage gives. "down" gives that of `pre` too, and what it hands on."""
    tensors = step.tensors
    if stage == "sliced":
        sliced.backward(step, grad)
    elif stage == "up":
        scales = tensors.get("d_pre_scales")
        step.backward_up(grad if scales is None else Scaled(grad, scales, tensors["up.weight"].shape[1]))
    else:
        handed, d_pre = _handed_on(tensors, step.options), step.backward_down(grad)
        if isinstance(d_pre, Scaled):
            d_pre, tensors["d_pre_scales"], _ = d_pre
        step.grads |= {"pre": d_pre} | {name: tensors[name] for name in handed}
    return step.grads


def _gradients(ctx: Any, d_out: Tensor, needs: Sequence[bool], stage: Callable[..., Tensors]) -> list:
    """A gradient or None for each of the step's tensors. `stage` runs one stage, directly or as an op."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "expert_ffn has no second derivative: use permute and the grouped matmuls for that"
        )
    refuse_tangents(d_out=d_out)
    tensors, names = dict(zip(ctx.names, ctx.saved_tensors, strict=True)), ctx.names[: len(needs)]
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `pre` now lives in `tensors` alone
    wanted = [name for name, needed in zip(names, needs, strict=True) if needed]
    grad = as_matrix(d_out)
    if grad.stride(1) != 1 or not grad.stride(0):  # such as the expanded gradient of a sum
        grad = grad.contiguous()
    grads: Tensors = {}
    if not ctx.options.keep:  # low memory, or a graph that was traced without gradients
        grads = stage("sliced", grad, tensors, wanted)
    else:
        of_up = [name for name in wanted if name == "x" or name.startswith("up.")]
        if "down.weight" in tensors:
            handed = _handed_on(tensors, ctx.options)
            grads = stage("down", grad, tensors, [name for name in wanted if name not in of_up])
            grad = grads.pop("pre")
            tensors.pop("pre", None)
            tensors |= {name: grads.pop(name) for name in handed}
        if of_up:
            grads |= stage("up", grad, tensors, of_up) if "up.weight" in tensors else {"x": grad}
    return [grads.get(name) for name in names]


class _Untraced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Tensors, Options, Sinks], *_: Tensor) -> Tensor:
        tensors, options, ctx.sinks = call
        ctx.owners = find_owners(tensors, traced=False) if options.fp8 else None
        step = Step(dict(tensors), options, owners=ctx.owners)  # what the step adds is not saved
        out, *kept = _forward(step)
        _save(ctx, tensors, options, kept)
        ctx.groups = step.groups
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:  # type: ignore[override]
        step = None

        def stage(name: str, grad: Tensor, tensors: Tensors, wanted: list[str]) -> Tensors:
            nonlocal step  # both stages get the same `tensors`
            step = step or Step(tensors, ctx.options, (), ctx.sinks, ctx.groups, ctx.owners)
            step.wanted, step.grads = wanted, {}
            return _backward_stage(name, grad, step)

        if observed(d_out):  # such as a collective's result, which has no memory of its own
            d_out = d_out.clone()
        return None, *_gradients(ctx, d_out, ctx.needs_input_grad[1:], stage)


# An op takes the tensors as a list, their names as one string, and then the options one by one.
_FIELDS = {**Options.__annotations__, **Activation.__annotations__}
_OPTIONS = ", ".join(f"{kind.__name__} {name}" for name, kind in _FIELDS.items() if kind is not Activation)


def flatten(options: Options) -> tuple:
    """The options as an op's arguments."""
    return *options[:-1], *options.activation


def unflatten(values: Sequence[Any], names: str, *flat: Any) -> tuple[dict[str, Any], Options]:
    """An op's arguments as tensors by name, and options."""
    own = len(Options._fields) - 1
    return dict(zip(names.split(), values, strict=True)), Options._make(
        [*flat[:own], Activation(*flat[own:])]
    )


def _op_step(arguments: tuple, wanted: Collection[str] = ()) -> Step:
    tensors, options = unflatten(*arguments)
    return Step(tensors, options, wanted, owners=find_owners(tensors, traced=True) if options.fp8 else None)


@torch.library.custom_op(
    "moe_kernels::expert_ffn",
    mutates_args=(),
    schema=f"(Tensor[] tensors, str names, {_OPTIONS}) -> Tensor[]",
)
def forward_op(*arguments: Any) -> list[Tensor]:
    return _forward(_op_step(arguments))


@forward_op.register_fake
def _(*arguments: Any) -> list[Tensor]:
    tensors, options = unflatten(*arguments)
    x, by_row = tensors["x"], tensors.get("tokens", tensors["x"])

    def rows(matrices: str) -> Tensor:
        return x.new_empty(by_row.shape[0], tensors[matrices].shape[1])

    if "down.weight" not in tensors:
        out = rows("up.weight")
    elif "up.weight" not in tensors:
        out = x.new_empty(tensors.get("inverse", x).shape[0], tensors["down.weight"].shape[1])
    else:
        out = x.new_empty(x.shape)
    sources = {"pre": "up.weight", "up.low": "up.a", "down.low": "down.a"}
    return [out, *(rows(sources[name]) for name in kept_names(tensors, options))]


def _results(stage: str, wanted: str, names: Collection[str], options: Options) -> list[str]:
    return wanted.split() + (["pre", *_handed_on(names, options)] if stage == "down" else [])


@torch.library.custom_op(
    "moe_kernels::expert_ffn_backward",
    mutates_args=(),
    schema=f"(str stage, Tensor grad, str wanted, Tensor[] tensors, str names, {_OPTIONS}) -> Tensor[]",
)
def backward_op(stage: str, grad: Tensor, wanted: str, *arguments: Any) -> list[Tensor]:
    """One op a stage, so that the pre-activations can be freed between the two."""
    step = _op_step(arguments, wanted.split())
    names = _results(stage, wanted, step.tensors, step.options)
    grads = _backward_stage(stage, grad, step)
    return [grads[name] for name in names]


@backward_op.register_fake
def _(stage: str, grad: Tensor, wanted: str, *arguments: Any) -> list[Tensor]:
    tensors, options = unflatten(*arguments)
    names = _results(stage, wanted, tensors, options)
    tensors.setdefault("pre", tensors["x"])
    if "d_pre_scales" in names:
        tensors["pre"], tensors["d_pre_scales"] = fake_cast(tensors["pre"])
        tensors["x_data"], tensors["x_scales"] = fake_cast(as_matrix(tensors["x"]))
    return [
        new_gradient(tensors[name]) if "." in name else tensors[name].new_empty(tensors[name].shape)
        for name in names
    ]


def _save_for_op(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    _save(ctx, *unflatten(*inputs), output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward_of_op(ctx: Any, grads: list[Tensor | None]) -> tuple:
    def stage(name: str, grad: Tensor, tensors: Tensors, wanted: list[str]) -> Tensors:
        words = " ".join(wanted)
        found = backward_op(
            name, grad, words, list(tensors.values()), " ".join(tensors), *flatten(ctx.options)
        )
        return dict(zip(_results(name, words, tensors, ctx.options), found, strict=True))

    needs, *others = ctx.needs_input_grad
    found = [None] * len(needs) if grads[0] is None else _gradients(ctx, grads[0], needs, stage)
    return found, *[None] * len(others)


forward_op.register_autograd(_backward_of_op, setup_context=_save_for_op)
