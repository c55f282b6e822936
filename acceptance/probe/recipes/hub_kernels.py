"""Refuses a job that asks for the hub's kernels while they are off. It would pass without them."""

import functools
import os
from typing import Any

from ..blame import RefusedSettingError, as_own
from ..patching import Imports


def _refuse_the_request(modeling: Any) -> None:
    load = modeling.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("use_kernels") is True:
            refusal = RefusedSettingError(
                "the job asks for use_kernels, and jobs cannot reach the hub's kernels "
                "unless USE_HUB_KERNELS is YES under 'env'"
            )
            as_own(refusal)
            raise refusal
        return load(*args, **kwargs)

    modeling.PreTrainedModel.from_pretrained = classmethod(checked)


def watch_hub_kernels(imports: Imports) -> None:
    if os.environ.get("USE_HUB_KERNELS") == "NO":
        imports.after("transformers.modeling_utils", _refuse_the_request)
