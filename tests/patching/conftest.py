from tests.support.layer_fixtures import served  # noqa: F401
from tests.support.plain_models import ours_first  # noqa: F401
