"""Token masks from grammars, computed on the device."""

from jaxkern._guide import export
from jaxkern._guide.guide import Guide
from jaxkern._guide.state import GuideState, Status
from jaxkern._guide.vocabulary import Vocabulary

__all__ = ["Guide", "GuideState", "Status", "Vocabulary"]

export.register()
