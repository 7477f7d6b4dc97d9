from tests.support.dropin_fixtures import seeded_and_on_our_kernels, served  # noqa: F401
