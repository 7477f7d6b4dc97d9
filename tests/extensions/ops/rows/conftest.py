from tests.support.layer_fixtures import served  # noqa: F401
