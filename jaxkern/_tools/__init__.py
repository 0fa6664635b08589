"""Tool calling: the grammar of a model's reply, and the parser that reads one back."""

from jaxkern._tools.api import Tools
from jaxkern._tools.reply_parser import Reply, ToolCall
from jaxkern._tools.styles import ToolStyle

__all__ = ["Reply", "ToolCall", "ToolStyle", "Tools"]
