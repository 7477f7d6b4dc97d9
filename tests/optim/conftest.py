from tests.support.training_fixtures import backend, seeded_and_threads_restored  # noqa: F401
