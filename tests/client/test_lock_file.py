"""The lock file."""

import pytest

from ardor.client.lock_file import LockFile, Pin
from ardor.errors import InvalidArgument

PIN = Pin(
    version="1",
    digest="sha256:1",
    type="a/b",
    scopes=("read",),
    keys=("k",),
    attestations=("SOC2",),
)


@pytest.mark.parametrize(
    "text", ["// note\n{}", "[]", '{"a": 1, "a": 2}', '{"mcpServers": [], "lockVersion": 2}']
)
def test_file_that_cannot_be_rewritten_losslessly_is_rejected(tmp_path, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InvalidArgument, match=str(tmp_path)):
        LockFile(tmp_path / "file")


def test_failed_write_leaves_the_lock_file_unchanged(tmp_path, monkeypatch):
    path = tmp_path / "ardor.lock"
    LockFile(path).save_pin("b", PIN)

    def raise_disk_full(_):
        raise OSError("the disk is full")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="full"):
        LockFile(path).save_pin("a", PIN)
    assert (LockFile(path).pins, list(tmp_path.iterdir())) == ({"b": PIN}, [path])


def test_pin_reports_only_changes_that_require_approval():
    compatible_pin = Pin(
        version="1", digest="sha256:1", type="a/b", keys=("new",), attestations=("SOC2", "ISO")
    )
    assert list(PIN.iter_changes(compatible_pin)) == []
    changes = PIN.iter_changes(Pin(version="1", digest="sha256:2", type="a/b", scopes=("write",)))
    for change, fragment in zip(
        changes, ["digest", "write", "no longer signed", "SOC2"], strict=True
    ):
        assert fragment in change
