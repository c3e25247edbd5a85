"""What `fusewright info --check` runs: named checks against plain torch, each of which raises on a mismatch.

They use few specialisations, since emulators run them too, at sizes that give a second thread work.
"""

from collections.abc import Iterator

import torch

from fusewright.cli.checking import models, operators
from fusewright.cli.checking.agreement import Check


def checks(device: torch.device) -> Iterator[tuple[str, Check]]:
    yield from operators.checks(device)
    if device.type == "cpu":  # elsewhere, models run torch's own kernels
        yield from models.checks()
