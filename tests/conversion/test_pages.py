"""Pages that were read leave the process, and no value is ever lost with them."""

import re
import sys
from pathlib import Path

import pytest
import torch

from fusewright.conversion.pages import Pages
from fusewright.conversion.spilling import Spill
from fusewright.conversion.streaming import Conversion

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")


@pytest.fixture
def mapped(tmp_path):
    torch.arange(1e6).numpy().tofile(tmp_path / "weights")
    return torch.from_file(str(tmp_path / "weights"), shared=False, size=10**6)


def resident(path):
    return int(re.search(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)[1])


def test_a_conversion_leaves_nothing_resident(mapped, tmp_path):
    assert mapped.max() == 999_999
    assert resident(tmp_path / "weights")
    blocks = list(Conversion(mapped, (), torch.float64, Pages([mapped])).blocks())
    assert not resident(tmp_path / "weights")
    assert torch.equal(torch.cat(blocks), torch.arange(1e6).double())


def test_merged_weights_are_not_resident(mapped, tmp_path):
    with Spill():
        merged = torch.stack([mapped, mapped])
    assert not resident(tmp_path / "weights")
    assert torch.equal(merged, torch.arange(1e6).expand(2, -1))


def test_what_is_in_no_file_is_kept(mapped):
    mapped[7], copied = -1, mapped + 0
    pages = Pages([mapped, copied])
    pages.release(mapped), pages.release(copied)
    assert mapped[7] == -1
    assert torch.equal(copied, torch.arange(1e6))
