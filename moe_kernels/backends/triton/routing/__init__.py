"""The routers' kernels."""

from moe_kernels.backends.triton.routing import gradient, projection, route


class TritonRouting:
    """See `FusedRouting` for what each method computes."""

    logits = staticmethod(projection.logits)
    route = staticmethod(route.route)
    route_gradient = staticmethod(gradient.route_gradient)
