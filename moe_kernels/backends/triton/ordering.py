"""The Triton back end's kernels that order and move data."""

from moe_kernels.backends.reference import ReferenceBackend


class OrderingKernels:
    """`sort`, `cat` and `plan` of the `Backend` protocol."""

    sort = ReferenceBackend.sort
    cat = ReferenceBackend.cat
    plan = ReferenceBackend.plan
