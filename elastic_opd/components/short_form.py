"""Makes `torchx run components/opd.py` mean `components/opd.py:train`.

TorchX takes a name without a colon for GROUP.FUNCTION. This module is registered as the group
`components/opd`, so the function has to be called `py`.
"""

import functools
from typing import Any

from torchx.specs import AppDef

from elastic_opd.components import opd


@functools.wraps(opd.train)  # TorchX builds its flags from the signature
def py(*flags: str, **options: Any) -> AppDef:
    return opd.train(*flags, **options)
