"""What torch's own operators can and cannot do on an NPU, enforced on the CPU."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ascend.models import ND, get_npu_format, require

aten = torch.ops.aten

WAITING = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten.bincount,
    aten._unique2,
}


def has_kernel(operator, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


@cache
def runs_on_npu(operator):
    """torch_npu has a kernel for it, or torch has one for every device. Others go through the host."""
    if "_for_cpu" in operator.name():  # attention, for which torch picks another operator on each device
        return True
    if (
        operator.is_view
        or has_kernel(operator, "PrivateUse1")
        or has_kernel(operator, "CompositeExplicitAutograd")
    ):
        return True
    if not has_kernel(operator, "CompositeExplicitAutogradNonFunctional"):
        return False
    # Such a kernel serves every device, unless it only calls an `out=` form that each must supply.
    family = getattr(aten, operator.overloadpacket.__name__.removesuffix("_"))
    forms = [getattr(family, name) for name in family]
    forms = [form for form in forms if torch.Tag.out in form.tags and has_kernel(form, "CPU")]
    return not forms or any(has_kernel(form, "PrivateUse1") for form in forms)


class NpuRules(TorchDispatchMode):
    """Fail on an operator that an NPU lacks and, unless `may_wait`, on one that waits for the device."""

    def __init__(self, may_wait=False):
        super().__init__()
        self.may_wait = may_wait

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, family = kwargs or {}, operator.overloadpacket
        if operator.namespace != "aten":
            return operator(*args, **kwargs)
        if has_kernel(operator, "CompositeImplicitAutograd"):
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        require(runs_on_npu(operator), f"torch_npu has no kernel for {operator}")
        require(self.may_wait or family not in WAITING, f"{operator} waits for the device")
        if family in (aten.gelu, aten.gelu_backward):
            kwargs = kwargs | {"approximate": "tanh"}
        if family is aten.sort:
            keys, dim = args[0], kwargs.get("dim", -1)
            require(get_npu_format(keys) == ND, "the sort needs ND format")
            require(keys.dtype != torch.bfloat16 or keys.shape[dim] != 1, "the sort refuses one bfloat16 key")
        return operator(*args, **kwargs)
