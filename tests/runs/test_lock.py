import errno
from unittest.mock import Mock

import pytest

from volcano_ray import InputError
from volcano_ray.runs import folder
from volcano_ray.runs.folder import RunFolder


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_locked_folder_keeps_others_out_and_is_left_empty(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(folder, "lock_descriptor", Mock(side_effect=OSError(errno.ENOLCK, "")))
    for _ in range(2):
        with RunFolder(str(tmp_path)).locked():
            assert (tmp_path / ".lock").exists() != has_locks
            with pytest.raises(InputError, match="another run"), RunFolder(str(tmp_path)).locked():
                pass
        assert list(tmp_path.iterdir()) == []
