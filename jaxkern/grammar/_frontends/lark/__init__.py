"""The Lark front end. A grammar means what Lark's Earley parser accepts with `dynamic_complete`.

`loading` has the `lark` package read the text. `terminals` finds the texts of each terminal,
`scanner` puts the ignored text before them, and `contexts` joins them into rules.
"""

import importlib.util

from jaxkern.grammar import _ir as ir
from jaxkern.grammar._frontends.lark import contexts
from jaxkern.grammar._frontends.lark.scanner import Scanner
from jaxkern.grammar._frontends.notation import Source
from jaxkern.grammar._limits import located, shown


def translate(text: str, start: str) -> ir.RuleSet:
    """The rules of a Lark grammar."""
    if importlib.util.find_spec("lark") is None:
        message = "from_lark needs the lark package: pip install 'jaxkern[lark]'"
        raise ModuleNotFoundError(message, name="lark")
    from jaxkern.grammar._frontends.lark import loading

    rules, terminals, ignored = loading.load(Source(text), start)
    with located(f"rule {shown(start)}"):
        return contexts.join(rules, Scanner(terminals, ignored), start)
