"""Where a model's experts can take adapters, and who holds those that they have: we, or PEFT."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.lora.adapter import Adapter, Factors, from_peft
from moe_kernels.modules.lora.sharding import Sharding, fill_, is_flattened, whole
from moe_kernels.modules.settings import check_model
from moe_kernels.modules.shards import is_sharded, local
from moe_kernels.quant.packed import PackedWeight

# What `torch.compile`, `checkpoint_wrapper` and `FullyShardedDataParallel` call the module that they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_OUR_STEPS = ("moe_kernels", "moe_kernels_fp8")


class Site(NamedTuple):
    """The place of one adapter: one of the two weights of an experts module.

    Attributes:
        prefix: the experts' name in the plain model, with its dot.
        side: "lora_up" or "lora_down", where the step looks for the adapter.
        parameter: the weight's name in the experts module.
        wrapper: PEFT's `ParamWrapper` for this weight, if there is one.
    """

    experts: Any
    prefix: str
    side: str
    parameter: str
    wrapper: Any

    @property
    def name(self) -> str:
        """The adapter's name in our file."""
        return self.prefix + self.side

    @property
    def target(self) -> str:
        """The weight's name, as PEFT's `target_parameters` has it."""
        return self.prefix + self.parameter

    @property
    def stored(self) -> Any:
        """The weight in the experts' own layout."""
        return getattr(self.experts, self.parameter)

    @property
    def weight(self) -> Tensor:
        """The weight as `[E, out, in]`, without autograd."""
        weight = self.stored.detach()
        return weight.mT if getattr(self.experts, "is_transposed", False) else weight

    @property
    def adapter(self) -> Adapter | None:
        """The experts' own child, under any wrapper."""
        child = self.experts._modules.get(self.side)
        return None if child is None else next(m for m in child.modules() if isinstance(m, Adapter))

    @property
    def is_adapted(self) -> bool:
        return self.adapter is not None or (self.wrapper is not None and bool(active_names(self.wrapper)))

    @property
    def is_in_step(self) -> bool:
        """Whether the step looks here: for our adapter, or for PEFT's after `accelerate`."""
        return hasattr(self.experts, self.side)

    @property
    def is_packed(self) -> bool:
        return isinstance(local(self.stored), PackedWeight)

    def parameters(self) -> tuple[Tensor, Tensor]:
        """The two that are trained, in their holder's layout."""
        if (adapter := self.adapter) is not None:
            pair, dims = (adapter.a, adapter.b), 3
        else:
            name = only_active(self.wrapper)
            pair, dims = (self.wrapper.lora_A[name].weight, self.wrapper.lora_B[name].weight), 2
        if any(is_flattened(parameter, dims) for parameter in pair):
            raise ValueError(
                f"{self.name} has been flattened and split over the ranks: gather the parameters first, "
                "as FullyShardedDataParallel.summon_full_params does"
            )
        return pair

    @property
    def rank(self) -> int:
        return self.adapter.rank if self.adapter else self.wrapper.r[only_active(self.wrapper)]

    @property
    def alpha(self) -> float:
        return (
            self.adapter.alpha
            if self.adapter
            else self.wrapper.scaling[only_active(self.wrapper)] * self.rank
        )

    def read(self) -> Factors:
        """The adapter's whole values. If they are sharded, every rank must call this."""
        a, b = map(whole, self.parameters())
        if self.adapter is None:
            a, b = from_peft(a, b, self.wrapper.num_experts)
        return Factors(a, b, self.alpha)

    def write(self, factors: Factors) -> None:
        """Copy whole values of the same shapes into the adapter."""
        parameters = self.parameters()
        if self.adapter is not None:
            self.adapter.write(factors)
            return
        # PEFT's configuration holds the scale, so any difference goes into b.
        values = factors._replace(b=factors.b * (factors.alpha / self.alpha)).for_peft()
        for parameter, value in zip(parameters, values, strict=True):
            fill_(parameter, value)

    def sharding(self, models: list[nn.Module]) -> Sharding | None:
        """What a new adapter must do for itself if the weight is sharded. `models` are those that hold it."""
        weight = self.stored
        if not is_sharded(weight):
            return None
        if any(getattr(placement, "dim", 0) for placement in weight.placements):
            raise ValueError(
                f"{self.target} is split within each expert ({weight.placements}): adapters need whole "
                "experts, as expert parallelism leaves them"
            )
        mesh = weight.device_mesh
        # transformers' expert parallelism leaves the count of this rank's experts in `num_experts`.
        if getattr(self.experts, "num_experts", len(weight)) >= len(weight) or has_dispatcher(self.experts):
            return Sharding(mesh, by_expert=False, batches=mesh.size())
        # The ranks of a tensor-parallel group hold one batch between them.
        group = max((vars(model).get("_tp_size") or 1 for model in models), default=1)
        return Sharding(mesh, by_expert=True, batches=mesh.size() // group)


def find_sites(model: nn.Module) -> list[Site]:
    """Those of our experts modules, and of the ones that transformers' experts interface has marked."""
    check_model(model)
    wrappers: dict = {
        (module.get_base_layer(), module.parameter_name): module  # type: ignore[operator]
        for module in model.modules()
        if "parameter_name" in vars(module) and is_from(module, "peft")
    }
    sites = []
    for path, experts in model.named_modules():
        if isinstance(experts, GroupedExpertFFN) or {"has_gate", "is_transposed"} <= vars(experts).keys():
            prefix = f"{plain_name(model, path)}.".lstrip(".")
            up = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
            for side, parameter in (("lora_up", up), ("lora_down", "down_proj")):
                sites.append(Site(experts, prefix, side, parameter, wrappers.get((experts, parameter))))
    return sites


def adapted_sites(model: nn.Module) -> list[Site]:
    """The sites that hold an adapter. There must be one."""
    if sites := [site for site in find_sites(model) if site.is_adapted]:
        return sites
    raise ValueError("model has no adapters on its experts: call lora.attach or lora.load first")


def add_adapter(site: Site, adapter: Adapter) -> None:
    """Make `adapter` a child of the experts."""
    site.experts.add_module(site.side, adapter)
    if not isinstance(site.experts, GroupedExpertFFN) and not _guards(site.experts):
        site.experts.register_forward_pre_hook(require_our_step)


def remove_adapter(site: Site) -> None:
    """Undo `add_adapter`, if it was done."""
    site.experts._modules.pop(site.side, None)
    for key in _guards(site.experts):
        del site.experts._forward_pre_hooks[key]


def _guards(experts: nn.Module) -> list[int]:
    return [key for key, hook in experts._forward_pre_hooks.items() if hook is require_our_step]


def require_our_step(experts: Any, arguments: tuple) -> None:
    """Any other implementation would run without the adapters, and not say so."""
    if not runs_our_step(experts):
        name = experts.config._experts_implementation
        raise ValueError(f"experts_implementation must be 'moe_kernels' until lora.merge, got {name!r}")


def runs_our_step(experts: Any) -> bool:
    """Whether the experts' forward is ours, in any precision."""
    return isinstance(experts, GroupedExpertFFN) or experts.config._experts_implementation in _OUR_STEPS


def use_our_step(experts: Any) -> None:
    """Switch a transformers model's experts to our forward."""
    if not isinstance(experts, GroupedExpertFFN):
        from moe_kernels.modules.integrations.transformers.experts import register  # an optional library

        register()
        if not runs_our_step(experts):
            experts.config._experts_implementation = _OUR_STEPS[0]


def has_dispatcher(experts: nn.Module) -> bool:
    """Whether `expert_parallel` has spread them."""
    return getattr(experts, "dispatcher", None) is not None


def active_names(layer: Any) -> list[str]:
    """The active adapters that a PEFT layer has."""
    return [name for name in layer.active_adapters if name in layer.r]


def only_active(layer: Any) -> str:
    """The one active adapter of a PEFT layer."""
    if len(names := active_names(layer)) != 1:
        raise ValueError(f"one PEFT adapter must be active, got {names}: call set_adapter")
    return names[0]


def is_from(module: object, package: str) -> bool:
    """Whether its class derives from one of an optional package, which this does not import."""
    return any(base.__module__.startswith(f"{package}.") for base in type(module).__mro__)


def _wraps(parent: nn.Module, child: str) -> bool:
    return (
        child in WRAPPED or isinstance(parent, nn.parallel.DistributedDataParallel) or is_from(parent, "peft")
    )


def plain_model(model: nn.Module) -> Any:
    """The model inside the wrappers of PyTorch and PEFT."""
    for name, child in model.named_children():
        if _wraps(model, name):
            return plain_model(child)
    return model


def plain_name(model: nn.Module, path: str) -> str:
    """A name in `model` without what the wrappers of PyTorch and PEFT add."""
    kept, parent = [], model
    for part in filter(None, path.split(".")):
        if not _wraps(parent, part):
            kept.append(part)
        parent = getattr(parent, part)
    return ".".join(kept)
