"""scikit-learn's estimators, as skops files."""

from recordable.integrations.sklearn import allowlist, estimators  # noqa: F401
from recordable.trust.versions import watch_version

__all__: list[str] = []

watch_version("sklearn", 2)
