"""Multiple choice: how to ask, and how the model writes what it chose."""

from collections.abc import Sequence


def with_options(question: str, choices: Sequence[str]) -> str:
    """The question as the model sees it.

    Without the options it starts a sentence, and the grammar would turn "A cat" into "Astronaut".
    """
    return f"{question}\nOptions: {', '.join(choices)}\nGive a very brief answer."


def spellings(choices: Sequence[str]) -> dict[str, str]:
    """Each text that the model may reply with, and the choice that it means.

    The model writes "cat" as " Cat.", and at times leaves out the capital or the full stop.
    """
    if not choices:
        raise ValueError("no choices: list them as in --choices cat dog bird")
    if not all(choice.strip() for choice in choices):
        raise ValueError("a choice is empty")

    meanings: dict[str, str] = {}
    for recase in (str, lambda text: text[0].upper() + text[1:], str.capitalize, str.lower):
        for ending in ("", "."):
            for choice in choices:
                # The closest spelling comes first and stays, so "US" never means "us".
                meanings.setdefault(f" {recase(choice)}{ending}", choice)
    return meanings
