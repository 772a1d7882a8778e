"""Run model-written Python where it can harm nothing."""

from groupwise.sandbox.records import Limits, Outcome
from groupwise.sandbox.sandbox import Sandbox

__all__ = ["Limits", "Outcome", "Sandbox"]
