"""The packages that frames and estimators need, when they are missing or have changed."""

import sys
import warnings
from importlib.metadata import version

import pytest

import recordable
from recordable.format.manifest import Package
from recordable.trust import versions
from tests.integrations.absence import errors_without

pd, pa, _ = map(pytest.importorskip, ("pandas", "pyarrow", "skops"))

from scipy import sparse  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402

NEEDING = {
    "pandas": pd.DataFrame({"a": [1]}),
    "pyarrow": pa.table({"a": [1]}),
    "scipy": sparse.eye_array(2),
    "scikit-learn": StandardScaler(),
}


def names_what_to_install(error, distribution):
    return distribution in error and version(distribution) in error


def test_without_the_extras_only_loading_fails_and_it_names_what_to_install(local_place):
    for name, obj in NEEDING.items():
        recordable.save(obj, f"{local_place.url}/{name}")
    errors = errors_without(["pandas", "pyarrow", "scipy", "sklearn", "skops"], local_place, *NEEDING)
    for name, error in zip(NEEDING, errors, strict=True):
        assert names_what_to_install(error, name), error


@pytest.mark.parametrize(("name", "module"), [("pandas", "pyarrow.parquet"), ("scikit-learn", "skops.io")])
def test_a_missing_file_format_is_named_on_saving_and_on_loading(name, module, monkeypatch):
    data, needed = recordable.dumps(NEEDING[name]), module.partition(".")[0]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(recordable.UnsupportedError, match=f"needs {needed}"):
        recordable.dumps(NEEDING[name])
    with pytest.raises(recordable.RebuildError) as caught:
        recordable.loads(data)
    assert names_what_to_install(str(caught.value), needed)


@pytest.mark.parametrize(
    ("name", "part", "is_risky"),
    [
        ("scikit-learn", 1, True),
        ("scikit-learn", 2, False),
        ("pandas", 0, True),
        ("pandas", 1, False),
        ("pyarrow", 0, False),
    ],
)
def test_only_a_risky_change_of_version_warns(name, part, is_risky, monkeypatch):
    data, really_installed = recordable.dumps(NEEDING[name]), versions.installed
    numbers = version(name).split(".")
    numbers[part] = "99"

    def installed(package):
        found = really_installed(package)
        return Package(name, ".".join(numbers)) if found and found.distribution == name else found

    monkeypatch.setattr(versions, "installed", installed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        recordable.loads(data)
    assert [f"{name} {version(name)}" in str(each.message) for each in caught] == [True] * is_risky
