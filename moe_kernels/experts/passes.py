"""The step's forward and backward pass as functions of tensors alone, so that a back end can replay them."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor

from moe_kernels.experts import sliced
from moe_kernels.experts.rehearsal import rehearse
from moe_kernels.experts.step import Deliveries, Options, Step, Tensors, make_plan
from moe_kernels.quant.e4m3 import Scaled

# Runs one stage of backward: (its name, the tensors, the gradients wanted of it) -> what `run_stage` gives.
Stage = Callable[[str, Tensors, list[str]], Tensors]


def kept_names(names: Collection[str], options: Options) -> list[str]:
    """What the forward pass of a step with these tensors keeps, besides a plan that it has made."""
    found = {"pre": "up.weight" in names and "down.weight" in names}
    found |= {"up.low": "up.a" in names, "down.low": "down.a" in names}
    return [name for name, made in found.items() if made and options.keep]


def forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensors, Tensor]:
    """The result, what is kept, and the groups' table. `expert_ids` may stand in the place of the plan."""
    rehearse(tensors, options)
    plan = make_plan(tensors, options)
    step = Step(tensors | plan, options)
    out, kept = (sliced.forward(step), {}) if options.low_memory else step.forward()
    return out, plan | {name: kept[name] for name in kept_names(tensors, options)}, step.groups.table


def backward(tensors: Tensors, options: Options, wanted: tuple[str, ...], deliveries: Deliveries) -> dict:
    """All stages. The result's gradient is the tensor named "grad"."""
    return in_stages(tensors, options, wanted, partial(run_stage, options=options, deliveries=deliveries))


def in_stages(tensors: Tensors, options: Options, wanted: Collection[str], stage: Stage) -> dict[str, Any]:
    """The wanted gradients, by two stages. Between them `pre` is freed, and "grad" becomes its gradient."""
    if not options.keep:  # low memory, or a graph that was traced without gradients
        return stage("sliced", tensors, [*wanted])
    grads: Tensors = {}
    of_up = [name for name in wanted if name == "x" or name.startswith("up.")]
    if "down.weight" in tensors:
        handed = handed_on(tensors, options)
        grads = stage("down", tensors, [name for name in wanted if name not in of_up])
        tensors.pop("pre", None)
        tensors |= {name: grads.pop(name) for name in handed}
    if of_up:
        grads |= stage("up", tensors, of_up) if "up.weight" in tensors else {"x": tensors["grad"]}
    return grads


def handed_on(names: Collection[str], options: Options) -> list[str]:
    """What the "down" stage hands to the "up" stage."""
    if not options.fp8 or "up.weight" not in names:
        return ["grad"]
    return ["grad", "d_pre_scales"] + ([] if "x_data" in names else ["x_data", "x_scales"])


def run_stage(
    stage: str, tensors: Tensors, wanted: Collection[str], options: Options, deliveries: Deliveries = ()
) -> Tensors:
    """The wanted gradients that this stage gives, and what it hands on."""
    step, grad = Step(tensors, options, wanted, deliveries), tensors["grad"]
    if stage == "sliced":
        sliced.backward(step, grad)
    elif stage == "up":
        scales = tensors.get("d_pre_scales")
        step.backward_up(grad if scales is None else Scaled(grad, scales, tensors["up.weight"].shape[1]))
    else:
        handed = handed_on(tensors, options)  # before the step has added its cast of x
        d_pre = step.backward_down(grad)
        if isinstance(d_pre, Scaled):
            d_pre, tensors["d_pre_scales"], _ = d_pre
        tensors["grad"] = d_pre
        step.grads |= {name: tensors[name] for name in handed}
    return step.grads
