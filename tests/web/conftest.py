from tests.analysis.conftest import site  # noqa: F401
