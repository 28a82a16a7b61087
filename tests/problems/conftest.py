import pytest

from fastgrpo.config import load_config
from fastgrpo.problems.table_task import TableTask


@pytest.fixture
def table(tmp_path):
    """table("a.csv", content, **keys of the task section) gives the task. Without a name, content is rows."""

    def make(name, content, run_seed=0, **keys):
        if name:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = tmp_path / name if name else content
        return TableTask(load_config(task={"data": data, **keys}).task, run_seed)

    return make
