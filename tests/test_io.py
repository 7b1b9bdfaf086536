"""Atomic file writes."""

import pytest

from weedrepro.utils.io import write_atomically


def test_write_atomically_creates_file_only_after_block(tmp_path):
    path = tmp_path / "new" / "data.bin"
    with write_atomically(path) as file:
        file.write(b"content")
        assert not path.exists()
    assert path.read_bytes() == b"content"
    assert list(path.parent.iterdir()) == [path]


def test_write_atomically_keeps_previous_content_on_error(tmp_path):
    path = tmp_path / "data.bin"
    path.write_bytes(b"previous")
    with pytest.raises(RuntimeError), write_atomically(path) as file:
        file.write(b"partial")
        raise RuntimeError
    assert path.read_bytes() == b"previous"
    assert list(tmp_path.iterdir()) == [path]
