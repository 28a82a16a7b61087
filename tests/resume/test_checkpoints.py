from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastgrpo.runs import RunFolder
from fastgrpo.training.checkpoints import Checkpoints


def writing(text):
    return lambda folder: (folder / "weights").write_text(str(text))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("weights", b"2"),
        ("weights", None),
        ("checksums.json", None),
        *(("checksums.json", text) for text in (b"", b"{}", b"[]", b"\0\xff")),
    ],
)
def test_damage_is_noticed(tmp_path, name, content):
    checkpoints = Checkpoints(RunFolder(tmp_path))
    checkpoints.add(1, writing(1))
    [checkpoint] = checkpoints.newest_first()
    assert checkpoint.damage() is None
    file = checkpoint.path / name
    file.unlink() if content is None else file.write_bytes(content)
    assert name in checkpoint.damage()


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=12), st.integers(1, 3), st.data())
def test_the_best_follows_the_run_back_to_any_checkpoint(events, keep, data):
    with TemporaryDirectory() as scratch:
        run, bests = RunFolder(Path(scratch)), []
        checkpoints = Checkpoints(run)
        for step, (is_best, is_saved) in enumerate(events, 1):
            if is_best:
                checkpoints.add_best(step, writing(step))
                bests.append(step)
            if is_saved:
                checkpoints.add(step, writing(step))
                checkpoints.rotate(keep)
            assert len(list(run.checkpoints.glob("*"))) <= 2 * keep + 1

        step = data.draw(st.sampled_from([0, *(checkpoint.step for checkpoint in checkpoints.newest_first())]))
        checkpoints.rewind(step)
        found = int((run.best / "weights").read_text()) if run.best.exists() else None
        assert found == max((best for best in bests if best <= step), default=None)
        assert all(checkpoint.step <= step for checkpoint in checkpoints.newest_first())
