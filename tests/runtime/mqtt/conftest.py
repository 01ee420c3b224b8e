from tests.runtime.serve.conftest import good_model

__all__ = ["good_model"]
