"""The command line. Heavy imports wait until a command runs."""

import atexit
import difflib
import gc
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

import onnx_cachefix
from onnx_cachefix.cli.console import end_with_error, running, say, show
from onnx_cachefix.cli.outcome import outcome
from onnx_cachefix.cli.parsing import Command, number, one_of, operand, whole_number
from onnx_cachefix.errors import UsageError
from onnx_cachefix.options import Options, Precision, Provider, Quantization
from onnx_cachefix.verification.summary import finding_of, verdict_of

NAME = "onnx-cachefix"
COMPLETION = "_ONNX_CACHEFIX_COMPLETE"
EPILOG = f"""MODEL is an .onnx file, or a folder with its other graphs, configuration and tokenizer.

\b
Targets:
  onnx             a file of standard operators, for any runtime (the default)
  onnxruntime      a faster file, with onnxruntime's own fused operators
  genai            a folder for onnxruntime-genai
  optimum          a folder for optimum's ORTModel classes
  transformers-js  a folder for transformers.js, under Node or in a browser

\b
Other commands, each with a --help of its own:
  {NAME} inspect MODEL       say what would be fixed
  {NAME} verify MODEL FIXED  check a fixed file on this machine
  {NAME} generate FIXED      chat with a fixed file, or with a folder

\b
Exit status: 0 done, 1 verification failed, 2 bad usage or file,
3 no cache to give, 4 cannot be fixed as asked, 5 cannot verify here.
"""


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"{NAME} {onnx_cachefix.__version__}", sys.stdout)
        raise typer.Exit


Model = Annotated[Path, operand("MODEL")]
Fixed = Annotated[Path, operand("FIXED")]
Where = Annotated[str, one_of(Provider, "Where to run. The default, auto, takes CUDA when it works.")]
Device = Annotated[int | None, whole_number("Which CUDA card to run on. By default 0.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
Pin = Annotated[int | None, whole_number("Pin this size to N. By default it is free.")]
Roles = Annotated[
    list[str] | None,
    typer.Option("--role", metavar="NAME=ROLE", help="Say what an input holds, where the graph does not show it."),
]
Constants = Annotated[
    list[str] | None,
    typer.Option("--assume-constant", metavar="NAME", help="Declare that this tensor never changes between calls."),
]
Reference = Annotated[
    Path | None, typer.Option(metavar="FILE.npz", help="The model's own logits, to verify against too.", readable=False)
]
Complete = Annotated[
    bool, typer.Option("--assume-complete", help="Declare that the export shows all of the model's state.")
]
EncoderFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE.onnx", help="The export of an encoder-decoder's encoder.", readable=False),
]
EmbeddingsFile = Annotated[
    Path | None, typer.Option(metavar="FILE.onnx", help="The export that makes embeddings of tokens.", readable=False)
]
VisionFile = Annotated[
    Path | None, typer.Option(metavar="FILE.onnx", help="The export that makes embeddings of images.", readable=False)
]
Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


def _flags(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a command's parameters that the Python API takes under the same name."""
    return {each.name: parameters[each.name] for each in fields(Options) if parameters.get(each.name) is not None}


def _api() -> ModuleType:
    """Return the Python API, with what it imports set aside from garbage collection: none of that ever ends."""
    gc.disable()
    try:
        return import_module("onnx_cachefix.api")
    finally:
        gc.freeze()
        gc.enable()


def fix(
    model: Model,
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="The file or folder to write.")],
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Write without checking.")] = False,
    provider: Where = Provider.AUTO,
    device: Device = None,
    batch_size: Pin = None,
    sequence_length: Pin = None,
    cache_length: Pin = None,
    prefill_length: Annotated[
        int | None, whole_number("Write a static pair: OUT for one token, and OUT.prefill.onnx for N.")
    ] = None,
    opset: Annotated[int | None, whole_number("Write this opset, from 18, and spell out what came later.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if a size cannot be made free.")] = False,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="What to write: see Targets below.", show_default=False)
    ] = Options.target,
    config: Annotated[
        str | None,
        typer.Option(
            metavar="DIR_OR_ID",
            help="For a target that is a folder: the model's folder, or its Hugging Face id, as ID or ID@REVISION. "
            "By default MODEL, if that is a folder.",
        ),
    ] = None,
    last_token_logits: Annotated[
        bool, typer.Option("--last-token-logits", help="Compute logits for the last token alone.")
    ] = False,
    per_row_positions: Annotated[
        bool, typer.Option("--per-row-positions", help="Give each row of a batch its own positions.")
    ] = False,
    dtype: Annotated[str | None, one_of(Precision, "Convert the weights and the arithmetic.")] = None,
    quantize: Annotated[
        str | None, one_of(Quantization, "Store the weights in 4 or 8 bits. w8a8 is for CPUs alone.")
    ] = None,
    block_size: Annotated[
        int | None, whole_number("For --quantize: how many weights share a scale. 32 (the default), 64 or 128.")
    ] = None,
    tie_weights: Annotated[
        bool,
        typer.Option("--tie-weights", help="Store tied embeddings once. Only the default target needs this."),
    ] = False,
    window_caches: Annotated[
        bool,
        typer.Option(
            "--window-caches",
            help="Give sliding-window layers a cache no longer than their window (onnxruntime, genai).",
        ),
    ] = False,
    split_context: Annotated[
        bool, typer.Option("--split-context", help="Compute cross-attention's keys and values once, in a second file.")
    ] = False,
    role: Roles = None,
    assume_constant: Constants = None,
    encoder: EncoderFile = None,
    embeddings: EmbeddingsFile = None,
    vision: VisionFile = None,
    reference: Reference = None,
    assume_complete: Complete = False,
    as_json: Json = False,
    quiet: Quiet = False,
    version: Version = False,
) -> None:
    """Give MODEL, an ONNX export whose KV cache is frozen, missing or slow, one that works. Writes OUT if verified."""
    flags, started = _flags(locals()), time.monotonic()
    with running(as_json=as_json, quiet=quiet, can_skip_verifying=not no_verify and reference is None):
        report = _api().fix(model, output, verify=not no_verify, **flags)
    homes = (folder for folder in (model, model.parent) if (folder / "tokenizer.json").is_file())
    lead = outcome(report, time.monotonic() - started, next(map(str, homes), None))
    show(report, f"Wrote {output}: {verdict_of(report)}.", as_json=as_json, quiet=quiet, lead=lead)


def inspect(
    model: Model,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="Describe this target, or say why not.")] = None,
    role: Roles = None,
    assume_constant: Constants = None,
    encoder: EncoderFile = None,
    embeddings: EmbeddingsFile = None,
    vision: VisionFile = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Say what would be fixed in the file or folder MODEL, or describe a file that is fixed. Writes nothing."""
    flags = _flags(locals())
    with running(as_json=as_json, quiet=quiet):
        report = _api().inspect(model, **flags)
    show(report, f"{model} {finding_of(report)}.", as_json=as_json, quiet=quiet)


def verify(
    model: Model,
    fixed: Fixed,
    provider: Where = Provider.AUTO,
    device: Device = None,
    role: Roles = None,
    assume_constant: Constants = None,
    encoder: EncoderFile = None,
    embeddings: EmbeddingsFile = None,
    vision: VisionFile = None,
    reference: Reference = None,
    assume_complete: Complete = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Check the file or folder FIXED against the export MODEL that it was made from, on this machine."""
    flags = _flags(locals())
    with running(as_json=as_json, quiet=quiet):
        report = _api().verify(model, fixed, **flags)
    show(report, f"{fixed} is {verdict_of(report)}.", as_json=as_json, quiet=quiet)


def generate(
    fixed: Fixed,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text to answer or to go on from. - reads standard input.")
    ] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read the prompt from this UTF-8 file.", readable=False)
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="DIR_OR_ID", help="The model's folder, or its Hugging Face id. By default FIXED, if a folder."
        ),
    ] = None,
    max_new_tokens: Annotated[int | None, whole_number("End an answer after N tokens. By default 128.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End an answer before this text. May be repeated.")
    ] = None,
    chat: Annotated[
        bool | None, typer.Option("--chat/--no-chat", help="Use the chat template. By default, if there is one.")
    ] = None,
    temperature: Annotated[float | None, number("T", "Sample at this temperature. The default, 0, is greedy.")] = None,
    top_k: Annotated[int | None, whole_number("Sample among the N likeliest tokens.")] = None,
    top_p: Annotated[float | None, number("P", "Sample among the likeliest tokens that add up to P.")] = None,
    min_p: Annotated[float | None, number("P", "Sample among tokens at least P times as likely as the first.")] = None,
    repetition_penalty: Annotated[
        float | None, number("R", "Above 1, make the tokens of the text so far less likely.")
    ] = None,
    sample: Annotated[bool, typer.Option("--sample", help="Sample with the checkpoint's own settings.")] = False,
    seed: Annotated[int | None, whole_number("Make sampling repeatable.")] = None,
    speculate: Annotated[
        bool | None,
        typer.Option(
            "--speculate/--no-speculate",
            help="Draft tokens from the text so far. By default, where that cannot change the answer.",
        ),
    ] = None,
    cache_length: Annotated[
        int | None, whole_number("Hold at most N tokens. By default, what the model was trained for.")
    ] = None,
    provider: Where = Provider.AUTO,
    device: Device = None,
    threads: Annotated[int | None, whole_number("Use N CPU threads. By default one for each core.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each answer as JSON, with its token ids.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the text.")] = False,
) -> None:
    """Generate text with the file or folder FIXED. Given no prompt, it chats on a terminal, or reads standard input."""
    with running(as_json=as_json, quiet=True):
        if tokenizer is None and fixed.is_file():
            raise UsageError("A fixed file has no tokenizer. Pass --tokenizer DIR_OR_ID.")
        if tokenizer is None and not fixed.is_dir():
            raise UsageError(f"There is no file or folder '{fixed}'. Check the path.")
        from onnx_cachefix.cli.chat import chat_with, converse, read_prompt, typed_prompts, uses_template
        from onnx_cachefix.run.contents import contents_of
        from onnx_cachefix.run.sampling import Sampling, Settings
        from onnx_cachefix.run.text import checked_limits
        from onnx_cachefix.run.tokenizer import Tokenizer

        settings = Settings(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            sample=sample,
            seed=seed,
        )
        given = read_prompt(prompt, prompt_file)
        checked_limits(max_new_tokens, stop or ())
        words = Tokenizer(tokenizer or str(contents_of(fixed).home))
        Sampling.of(settings, lambda: words.config)  # refused before the model is loaded
        templated = uses_template(words, chat=chat, has_system=system is not None, is_typed=given is None)
        load = partial(
            onnx_cachefix.Chat,
            tokenizer=words,
            system=system,
            template=templated,
            cache_length=cache_length,
            threads=threads,
        )
        with chat_with(fixed, load, provider=provider, device=device, quiet=quiet or as_json) as model:
            prompts = typed_prompts(quiet=quiet) if given is None else [given]
            ask = partial(model.ask, max_new_tokens=max_new_tokens, stop=stop, speculate=speculate, **settings)
            converse(ask, prompts, seed, as_json=as_json, quiet=quiet)


# Each command by its word, with its operands.
COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "fix": (fix, "MODEL -o OUT"),
    "inspect": (inspect, "MODEL"),
    "verify": (verify, "MODEL FIXED"),
    "generate": (generate, "FIXED"),
}


def main() -> None:
    """Fixing needs no command word, so the first word decides which command parses the rest."""
    # A graph is many small objects that live on, and each collection would walk them all again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # or Python would take each graph apart on its way out
    arguments = sys.argv[1:]
    # A shell that asks for completions passes the line so far in one of these.
    line = os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")
    typed = line.split()[1:] if COMPLETION in os.environ else []
    word, *rest = [each for each in arguments or typed if each not in ("--json", "--quiet", "-q")] or [""]
    command, operands = COMMANDS.get(word, COMMANDS["fix"])
    # A model may be called `fix`.
    if word in COMMANDS and arguments and not (command is fix and Path(word).is_file()):
        arguments.remove(word)
    app = typer.Typer(
        add_completion=command is fix or COMPLETION in os.environ, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    usage, epilog = f"{operands} [OPTIONS]", EPILOG if command is fix else None
    settings = {"help_option_names": ["-h", "--help"]}
    app.command(cls=Command, options_metavar=usage, epilog=epilog, context_settings=settings)(command)
    try:
        app(arguments, prog_name=NAME if command is fix else f"{NAME} {word}", complete_var=COMPLETION)
    except UsageError as error:
        end_with_error(error.status, _wrong_command(word, rest) or str(error), as_json="--json" in arguments)


def _wrong_command(word: str, rest: Sequence[str]) -> str | None:
    """Return what to say if the first word of a line that does not parse was meant as a command."""
    if word in COMMANDS or not word.isalpha() or os.path.lexists(word):
        return None
    if near := difflib.get_close_matches(word.lower(), COMMANDS, 1):
        return f"There is no command '{word}'. Did you mean '{near[0]}'?"
    has_operand = not rest or not rest[0].startswith("-")
    return f"There is no command '{word}'. Use one of: {', '.join(COMMANDS)}." if has_operand else None
