"""A small language model, which the tests of calls, adapters and later changes share, and a count of reads."""

import copy
from unittest import mock

import pytest
import torch

from fusewright.precision.checksums import Checksum
from tests.precision.models import (
    language_model,
    token_ids,
    with_original,
)


@pytest.fixture(scope="module")
def rescaled_llama():
    torch.manual_seed(0)
    return with_original(language_model(), {"input_ids": token_ids()})


@pytest.fixture
def llama(rescaled_llama):
    """A rescaled model and its original."""
    return copy.deepcopy(rescaled_llama[:2])


@pytest.fixture
def reads():
    """Counts the tensors that are read whole."""
    with mock.patch.object(Checksum, "matches", autospec=True, side_effect=Checksum.matches) as matches:
        yield matches
