"""The Triton back end's kernels that order and move data."""

from torch import Tensor

from moe_kernels.backends.protocol import Plan
from moe_kernels.backends.reference import ReferenceBackend
from moe_kernels.backends.triton.cat import cat
from moe_kernels.backends.triton.sort.plan import MAX_EXPERTS, plan
from moe_kernels.backends.triton.sort.rows import sort


class OrderingKernels:
    """`sort`, `cat` and `plan` of the `Backend` protocol."""

    sort = staticmethod(sort)
    cat = staticmethod(cat)

    def plan(self, expert_ids: Tensor, num_experts: int) -> Plan:
        if num_experts <= MAX_EXPERTS:
            return plan(expert_ids, num_experts)
        # The reference's recipe sorts with `self.sort`: the same radix pass, as often as the ids need it.
        return ReferenceBackend.plan(self, expert_ids, num_experts)  # type: ignore[arg-type]
