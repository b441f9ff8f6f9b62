import pytest

from tests.processes import run


@pytest.mark.parametrize("file", ["stores.py", "stores/__init__.py"])
def test_a_project_with_its_own_stores_is_told_at_import_and_its_code_is_not_run(file, tmp_path):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("print('it ran')")
    result = run("-c", "import recordable", cwd=tmp_path, check=False)
    assert f"{tmp_path.resolve() / file} hides it. Rename" in result.stderr
    assert (result.returncode, result.stdout) == (1, "")


def test_a_data_folder_named_stores_is_no_obstacle(tmp_path):
    (tmp_path / "stores").mkdir()
    run("-m", "recordable", "--help", cwd=tmp_path)
