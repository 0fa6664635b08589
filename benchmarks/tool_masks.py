"""Compares masks with XGrammar's, at each step of real tool calls."""

import collections
import itertools
from pathlib import Path

import jax
import numpy as np
import xgrammar

import jaxkern as jk
from benchmarks.grammar_data import tokenizer_at, vocabulary_of
from benchmarks.table import Table
from benchmarks.tool_data import real_tools, written

TOOLS = 20
# XGrammar's name for each style that it has.
MODELS = {
    "hermes": "qwen_3",
    "llama3": "llama",
    "qwen3_coder": "qwen_3_coder",
    "harmony": "harmony",
    "gemma4": "gemma_4",
}


def unpacked(bitmask: np.ndarray, among: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(np.asarray(bitmask).view(np.uint8), count=len(among), bitorder="little")
    return bits.astype(bool) & among


def main(schemas: Path, tokenizer: Path) -> None:
    """Also prints the tokens on which the engines differ most often."""
    encoder = tokenizer_at(tokenizer)
    vocab = vocabulary_of(encoder)
    texts = [text or b"" for text in vocab.tokens]
    # In free text XGrammar also takes bytes that are not UTF-8, which would hide other differences.
    compared = np.array([text.decode(errors="ignore").encode() == text for text in texts])
    info = xgrammar.TokenizerInfo(texts, stop_token_ids=list(vocab.stop_tokens))
    compiler, their_mask = (
        xgrammar.GrammarCompiler(info),
        xgrammar.allocate_token_bitmask(1, len(texts)),
    )
    definitions, calls = zip(*itertools.islice(real_tools(schemas), TOOLS), strict=True)
    step = jax.jit(lambda guide, state, token: (guide.bitmask(state), guide.advance(state, token)))

    title = f"Masks along calls of {TOOLS} real tools"
    table = Table(title, "Style", "Grammar", "Steps", "Equal, %", "Only ours", "Only XGrammar's")
    notes = []
    for style, model in MODELS.items():
        tools = jk.Tools(definitions, style=style)
        tag = xgrammar.get_model_structural_tag(
            model, tools.definitions, reasoning="disabled", max_whitespace_cnt=1
        )
        compiled = compiler.compile_structural_tag(tag)
        sources = {
            "Tools": tools.grammar(whitespace=r"\s?"),
            "XGrammar's tag": jk.Grammar.from_structural_tag(tag),
        }
        for source, grammar in sources.items():
            guide = jk.Guide(vocab, [grammar])
            only_ours, only_theirs = collections.Counter(), collections.Counter()
            steps = equal = 0
            for text in (written(style, jk.Reply("", "", [call])) for call in calls):
                if not (
                    grammar.matches(text) and xgrammar.GrammarMatcher(compiled).accept_string(text)
                ):
                    continue
                matcher, state = xgrammar.GrammarMatcher(compiled), guide.start(0)
                for token in encoder.encode(text, add_special_tokens=False).ids:
                    matcher.fill_next_token_bitmask(their_mask)
                    matcher.accept_token(token)
                    our_mask, state = step(guide, state, token)
                    ours, theirs = unpacked(our_mask, compared), unpacked(their_mask[0], compared)
                    only_ours.update(texts[t] for t in np.flatnonzero(ours & ~theirs))
                    only_theirs.update(texts[t] for t in np.flatnonzero(theirs & ~ours))
                    steps, equal = steps + 1, equal + (ours == theirs).all()
            means = [counts.total() / steps for counts in (only_ours, only_theirs)]
            table.row(style, source, str(steps), 100 * equal / steps, *means)
            for side, counts in {"ours": only_ours, "XGrammar's": only_theirs}.items():
                notes.append(f"{style}, {source}, only {side}: {counts.most_common(8)}")
    print("", *notes, sep="\n")
