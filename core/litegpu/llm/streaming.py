"""Turns ids into text as they come."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from .tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def as_text(tokenizer: Tokenizer, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
    """Whole characters only. A token's text depends on those before it, so some are decoded along with it."""
    context, pending = list(before), []
    shown = tokenizer.decode(context)
    for token in ids:
        pending.append(token)
        text = tokenizer.decode(context + pending)
        if text.endswith(_UNFINISHED):
            continue
        if len(text) > len(shown):
            yield text[len(shown) :]
        # Spaces at the start of a text may be dropped, so spaces alone make no context.
        alone = tokenizer.decode(pending)
        context, shown, pending = (pending, alone, []) if alone.strip() else (context + pending, text, [])
    if rest := tokenizer.decode(context + pending)[len(shown) :]:
        yield rest


def until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """Ends before the first of `stops`, and holds back what may be the start of one."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        clear = next(
            at for at in range(len(held) + 1) if at == len(held) or any(s.startswith(held[at:]) for s in stops)
        )
        if clear:
            yield held[:clear]
        held = held[clear:]
    if held:
        yield held
