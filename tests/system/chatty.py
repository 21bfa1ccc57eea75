"""A loss term with things to say, for the test of what reaches a worker and what comes back."""

import logging
import os
import warnings


def term(step):
    logging.getLogger(__name__).warning("the greeting is %s", os.environ.get("CDCLS_GREETING"))
    warnings.warn("this term does nothing", stacklevel=1)
    return step.features.sum() * 0
