"""`litegpu chat`"""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ... import llm
from ...bundles.sections import from_extra
from ...errors import InputError
from ...llm.language_model import decoder_of
from ...llm.sampler import Sampling
from ...verify.subject import device_text
from .. import arguments, terminal

# All but tabs and line feeds. A model's text must not steer the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HELP = "Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D or /exit ends."

Send = Callable[[str], Iterator[str]]


def chat(
    model: Annotated[Path, Argument(metavar="MODEL", help="A .litertlm, .task or .tflite file.", show_default=False)],
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Answer this and end. A pipe can give it too.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    max_tokens: Annotated[int | None, Option(min=1, metavar="N", help="End an answer after this many tokens.")] = None,
    temperature: Annotated[float, Option(metavar="T", help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(metavar="K", help="Draw among the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="Draw among the likeliest that add up to P.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Draw the same way each time.")] = None,
    tokenizer: Annotated[
        Path | None, Option(metavar="PATH", help="For a bare .tflite: the checkpoint's folder, or its tokenizer.")
    ] = None,
    backend: arguments.Backend = None,
    device: arguments.Device = None,
    fp16: arguments.Half = False,
) -> None:
    """Talk to a language model."""
    drawing: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    # Refused before the wait for the model.
    Sampling(**drawing)
    if raw and system is not None:
        raise InputError("--raw uses no chat template, so it has no place for --system")
    if prompt is None and not sys.stdin.isatty():
        prompt = _piped()
    if prompt is not None and not prompt.strip():
        raise InputError("the prompt is empty; give it as an argument or through a pipe, or run in a terminal")
    with terminal.progress() as steps:
        steps.begin(f"loading {model}")
        loaded = llm.load(model, tokenizer=tokenizer, backend=backend, device=device, precision_loss_allowed=fp16)

    def start() -> Send:
        return partial(loaded.generate if raw else loaded.chat(system).send, max_tokens=max_tokens, **drawing)

    with loaded:
        for note in loaded.report.notes:
            terminal.warn(note)
        if prompt is None:
            _converse(loaded, start)
        else:
            _show(loaded, start()(prompt))


def _piped() -> str:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    try:
        return sys.stdin.read().rstrip("\n")
    except UnicodeError as error:
        raise InputError(f"the prompt in the pipe is not UTF-8 text: {error}") from error


def _converse(model: llm.LanguageModel, start: Callable[[], Send]) -> None:
    send, decoder = start(), decoder_of(model)
    # Python's own line editing needs descriptor 1, which is silenced for the drivers' sake.
    editor = from_extra("prompt_toolkit").PromptSession("> ")
    with terminal.progress(len(decoder.layout.prefills)) as steps:
        for step in decoder.layout.prefills:
            steps.begin(f"compiling {step.key}")
            decoder.function(step)
    terminal.remark(f"On {device_text(model.report.device)}, with room for {model.context_length:,} tokens. {_HELP}")
    while True:
        try:
            line = editor.prompt()
            if line.strip() == "/exit":
                return
            if line.strip() == "/reset":
                send = start()
                terminal.remark("The conversation starts afresh.")
            elif line.strip():
                _show(model, send(line))
        except EOFError:
            return
        except KeyboardInterrupt:
            continue
        except InputError as error:
            terminal.complain(f"{error}\nThe conversation so far is kept; /reset starts afresh.")


def _show(model: llm.LanguageModel, pieces: Iterator[str]) -> None:
    try:
        for piece in pieces:
            print(_CONTROLS.sub(lambda found: terminal.printable(found[0]), piece), end="", flush=True)
    finally:
        print(flush=True)
        usage = model.usage
        rate = f" at {(usage.tokens - 1) / usage.decode_seconds:,.1f} tokens a second" if usage.tokens > 1 else ""
        terminal.remark(
            f"{terminal.counted(usage.tokens, 'token')}{rate}. The prompt of {usage.prompt_tokens:,}, "
            f"{usage.cached_tokens:,} of them cached, took {usage.prefill_seconds:.2f} s."
        )
