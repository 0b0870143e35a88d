"""The step's tie to autograd.

Whatever traces the call sees `torch.library` ops. A plain call goes round the dispatcher, whose Python would
set the pace of a short batch. Both keep their tensors by `_save`, and run the same `passes`.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Plan
from moe_kernels.experts import passes
from moe_kernels.experts.fp8 import cached_casts, fake_cast, find_owners
from moe_kernels.experts.passes import handed_on, kept_names
from moe_kernels.experts.projection import GradientSink
from moe_kernels.experts.step import Options, Tensors, kernels_for, new_gradient
from moe_kernels.ops.checks import refuse_tangents
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import as_matrix, plan_op

Sinks = dict[str, GradientSink]  # by the name of the weight whose gradient they take


def run(tensors: Tensors, options: Options, sinks: Sinks) -> Tensor:
    """The result of the step, with its gradients."""
    traced = observed(*tensors.values())
    if traced and (ids := tensors.pop("expert_ids", None)) is not None:
        plan = plan_op(ids, tensors["up.weight"].shape[0], options.backend)
        tensors.update(zip(Plan._fields, plan, strict=True))
    if traced and not sinks:
        return forward_op(list(tensors.values()), " ".join(tensors), *flatten(options))[0]
    inputs = [tensor for name, tensor in tensors.items() if name != "expert_ids"]
    return (_apply_untraced if traced else _Untraced.apply)((tensors, options, sinks), *inputs)


@torch.compiler.disable  # a traced backward cannot write into a buffer of its caller's
def _apply_untraced(*arguments: Any) -> Tensor:
    return _Untraced.apply(*arguments)


def _save(ctx: Any, tensors: Tensors, options: Options) -> None:
    """`tensors` are the step's inputs, and then what it has kept."""
    ctx.names, ctx.options = [*tensors], options
    ctx.save_for_backward(*tensors.values())


def _restore(ctx: Any, d_out: Tensor, needs: Sequence[bool]) -> tuple[Tensors, tuple[str, ...]]:
    """The tensors of the backward pass, and the names of those whose gradients are wanted."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "expert_ffn has no second derivative: use permute and the grouped matmuls for that"
        )
    refuse_tangents(d_out=d_out)
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `pre` now lives in `tensors` alone
    grad = as_matrix(d_out)
    spaced = grad.stride(1) != 1 or not grad.stride(0)  # such as the expanded gradient of a sum
    tensors["grad"] = grad.contiguous() if spaced else grad
    return tensors, tuple([name for name, needed in zip(ctx.names, needs, strict=False) if needed])


@torch.no_grad()
def _hand_over(gradient: Tensor, buffer: Tensor, add: bool) -> None:
    (buffer.add_ if add else buffer.copy_)(gradient)


class _Untraced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Tensors, Options, Sinks], *_: Tensor) -> Tensor:
        tensors, options, ctx.sinks = call
        kernels, given = kernels_for(tensors["x"], options), dict(tensors)
        if options.fp8:
            ctx.owners = find_owners(tensors, traced=False)
            given |= cached_casts(kernels, tensors, ctx.owners, "forward")
        out, kept, ctx.table = kernels.replay(passes.forward, given, options)
        tensors.pop("expert_ids", None)
        _save(ctx, tensors | kept, options)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:  # type: ignore[override]
        if observed(d_out):  # such as a collective's result, which has no memory of its own
            d_out = d_out.clone()
        options, needs, deliveries = ctx.options, ctx.needs_input_grad[1:], []
        tensors, wanted = _restore(ctx, d_out, needs)
        kernels, tensors["table"] = kernels_for(tensors["x"], options), ctx.table
        if options.fp8:
            tensors |= cached_casts(
                kernels, tensors, ctx.owners, "both" if options.keep else "sliced", wanted
            )
        for name, sink in ctx.sinks.items():
            deliveries.append((name, "defer" if sink.buffer is None else "add" if sink.add else "write"))
            if sink.buffer is not None:
                tensors[f"{name}.buffer"] = sink.buffer
        grads = kernels.replay(passes.backward, tensors, options, wanted, tuple(deliveries))
        for name, sink in reversed(ctx.sinks.items()):  # down's first
            if (job := grads.pop(name, None)) is not None:
                sink.defer(partial(_hand_over, job) if isinstance(job, Tensor) else job.deliver)
        return None, *map(grads.get, ctx.names[: len(needs)])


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


def _with_casts(tensors: Tensors, options: Options, stage: str, wanted: Collection[str] = ()) -> Tensors:
    if not options.fp8:
        return tensors
    kernels, owners = kernels_for(tensors["x"], options), find_owners(tensors, traced=True)
    return tensors | cached_casts(kernels, tensors, owners, stage, wanted)


@torch.library.custom_op(
    "moe_kernels::expert_ffn",
    mutates_args=(),
    schema=f"(Tensor[] tensors, str names, {_OPTIONS}) -> Tensor[]",
)
def forward_op(*arguments: Any) -> list[Tensor]:
    tensors, options = unflatten(*arguments)
    replay = kernels_for(tensors["x"], options).replay
    out, kept, _ = replay(passes.forward, _with_casts(tensors, options, "forward"), options)
    return [out, *kept.values()]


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
    return wanted.split() + (handed_on(names, options) if stage == "down" else [])


@torch.library.custom_op(
    "moe_kernels::expert_ffn_backward",
    mutates_args=(),
    schema=f"(str stage, Tensor grad, str wanted, Tensor[] tensors, str names, {_OPTIONS}) -> Tensor[]",
)
def backward_op(stage: str, grad: Tensor, wanted: str, *arguments: Any) -> list[Tensor]:
    """One op a stage, so that the pre-activations can be freed between the two."""
    (tensors, options), words = unflatten(*arguments), tuple(wanted.split())
    names, replay = _results(stage, wanted, tensors, options), kernels_for(tensors["x"], options).replay
    tensors = _with_casts(tensors | {"grad": grad}, options, stage, words)
    grads = replay(passes.run_stage, stage, tensors, words, options)
    return [grads[name] for name in names]


@backward_op.register_fake
def _(stage: str, grad: Tensor, wanted: str, *arguments: Any) -> list[Tensor]:
    tensors, options = unflatten(*arguments)
    names = _results(stage, wanted, tensors, options)
    tensors["grad"] = tensors.get("pre", tensors["x"])
    if "d_pre_scales" in names:
        tensors["grad"], tensors["d_pre_scales"] = fake_cast(tensors["grad"])
        tensors["x_data"], tensors["x_scales"] = fake_cast(as_matrix(tensors["x"]))
    return [
        new_gradient(tensors[name]) if "." in name else tensors[name].new_empty(tensors[name].shape)
        for name in names
    ]


def _save_for_op(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    tensors, options = unflatten(*inputs)
    _save(ctx, tensors | dict(zip(kept_names(tensors, options), output[1:], strict=True)), options)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward_of_op(ctx: Any, grads: list[Tensor | None]) -> tuple:
    def stage(name: str, tensors: Tensors, wanted: list[str]) -> Tensors:
        words, grad = " ".join(wanted), tensors.pop("grad")
        found = backward_op(
            name, grad, words, list(tensors.values()), " ".join(tensors), *flatten(ctx.options)
        )
        return dict(zip(_results(name, words, tensors, ctx.options), found, strict=True))

    needs, *others = ctx.needs_input_grad
    found = {}
    if grads[0] is not None:
        tensors, wanted = _restore(ctx, grads[0], needs)
        found = passes.in_stages(tensors, ctx.options, wanted, stage)
    return [found.get(name) for name in ctx.names[: len(needs)]], *[None] * len(others)


forward_op.register_autograd(_backward_of_op, setup_context=_save_for_op)
