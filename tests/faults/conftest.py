from tests.gateway.conftest import cluster, gateway, make_gateway, make_world, state, upstream  # noqa: F401
