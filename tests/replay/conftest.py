from tests.support.replaying import never_too_slow  # noqa: F401
