"""The command line. Heavy imports wait until a command runs."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import onnx_cachefix
from onnx_cachefix.cli.console import running, say, show
from onnx_cachefix.errors import UsageError
from onnx_cachefix.options import Precision, Provider, Quantization, Target
from onnx_cachefix.report.text import printable, verdict_of

NAME = "onnx-cachefix"
EPILOG = f"""\b
Other commands, each with a --help of its own:
  {NAME} inspect MODEL       say what was found and would be freed
  {NAME} verify MODEL FIXED  verify on this machine
  {NAME} generate FIXED      stream text from a fixed file

\b
Exit status: 0 done, 1 verification failed, 2 bad usage or file,
3 no frozen cache, 4 cannot be fixed as asked, 5 cannot verify here.
"""


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"{NAME} {onnx_cachefix.__version__}", sys.stdout)
        raise typer.Exit


Model = Annotated[Path, typer.Argument(metavar="MODEL", help="The exported .onnx file.", readable=False)]
Fixed = Annotated[Path, typer.Argument(metavar="FIXED", help="The fixed file or folder.", readable=False)]
Where = Annotated[Provider, typer.Option(help="Where to run. auto takes CUDA when it works.")]
Device = Annotated[int | None, typer.Option(metavar="N", help="Which CUDA card to run on. By default the first.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
Pin = Annotated[int | None, typer.Option(metavar="N", help="Pin this dimension.")]
Roles = Annotated[
    list[str] | None,
    typer.Option("--role", metavar="NAME=ROLE", help="Say what an input holds, where the graph does not show it."),
]
Constants = Annotated[
    list[str] | None,
    typer.Option("--assume-constant", metavar="NAME", help="Vouch that a buffer or a constant is no state."),
]
Reference = Annotated[
    Path | None, typer.Option(metavar="FILE.npz", help="The model's own logits, to verify against too.", readable=False)
]
Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


def fix(
    model: Model,
    output: Annotated[str, typer.Option("--output", "-o", metavar="OUT", help="The file or folder to write.")],
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Write without checking.")] = False,
    provider: Where = Provider.AUTO,
    device: Device = None,
    batch_size: Pin = None,
    sequence_length: Pin = None,
    cache_length: Pin = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if a dimension is neither freed nor pinned.")] = False,
    target: Annotated[Target, typer.Option(help="The operators and the interface to write.")] = Target.ONNX,
    config: Annotated[
        str | None, typer.Option(metavar="DIR_OR_ID", help="The configuration and tokenizer, for a folder target.")
    ] = None,
    last_token_logits: Annotated[
        bool, typer.Option("--last-token-logits", help="Compute logits for the last token alone.")
    ] = False,
    per_row_positions: Annotated[
        bool, typer.Option("--per-row-positions", help="Give each row of a batch its own positions.")
    ] = False,
    dtype: Annotated[Precision | None, typer.Option(help="Convert the weights and the arithmetic.")] = None,
    quantize: Annotated[Quantization | None, typer.Option(help="Store the weights in 4 or 8 bits.")] = None,
    tie_weights: Annotated[
        bool,
        typer.Option("--tie-weights", help="Store tied weights once, as the other targets always do."),
    ] = False,
    window_caches: Annotated[
        bool, typer.Option("--window-caches", help="In a fused target, keep only the window of a windowed layer.")
    ] = False,
    split_context: Annotated[
        bool, typer.Option("--split-context", help="Compute what the context alone decides once, in a second file.")
    ] = False,
    role: Roles = None,
    assume_constant: Constants = None,
    reference: Reference = None,
    as_json: Json = False,
    quiet: Quiet = False,
    version: Version = False,
) -> None:
    """Repair an ONNX export whose KV cache was frozen into constants: fix it, verify it, then put it in place."""
    with running(as_json=as_json, quiet=quiet):
        report = onnx_cachefix.fix(
            model,
            output,
            verify=not no_verify,
            provider=provider,
            device=device,
            batch_size=batch_size,
            sequence_length=sequence_length,
            cache_length=cache_length,
            strict=strict,
            target=target,
            config=config,
            last_token_logits=last_token_logits,
            per_row_positions=per_row_positions,
            dtype=dtype,
            quantize=quantize,
            tie_weights=tie_weights,
            window_caches=window_caches,
            split_context=split_context,
            role=role or (),
            assume_constant=assume_constant or (),
            reference=reference,
        )
    show(report, f"Wrote {output}: {verdict_of(report)}.", as_json=as_json, quiet=quiet)


def inspect(
    model: Model, role: Roles = None, assume_constant: Constants = None, as_json: Json = False, quiet: Quiet = False
) -> None:
    """Say what was found and what would be freed, or what a fixed file offers. Writes nothing."""
    with running(as_json=as_json, quiet=quiet):
        report = onnx_cachefix.inspect(model, role=role or (), assume_constant=assume_constant or ())
    free = ", ".join(name for name, size in report["dimensions"].items() if size is None) or "no dimension"
    state = "can be fixed" if report["before"] else f"is fixed already, for {report['target']}"
    show(report, f"{model} {state}, with {free} free.", as_json=as_json, quiet=quiet)


def verify(
    model: Model,
    fixed: Fixed,
    provider: Where = Provider.AUTO,
    device: Device = None,
    role: Roles = None,
    assume_constant: Constants = None,
    reference: Reference = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Check a fixed file against the export that it was made from, on this machine."""
    with running(as_json=as_json, quiet=quiet):
        report = onnx_cachefix.verify(
            model,
            fixed,
            provider=provider,
            device=device,
            role=role or (),
            assume_constant=assume_constant or (),
            reference=reference,
        )
    show(report, f"{fixed} is {verdict_of(report)}.", as_json=as_json, quiet=quiet)


def generate(
    fixed: Fixed,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to answer or to go on from.")],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="DIR_OR_ID", help="The model's tokenizer. A fixed folder has its own.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after this many. By default 128, or as many as fit.")
    ] = None,
    chat: Annotated[
        bool | None, typer.Option("--chat/--no-chat", help="Use the chat template. By default, if there is one.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    cache_length: Annotated[int | None, typer.Option(metavar="N", min=1, help="By default, what is needed.")] = None,
    provider: Where = Provider.AUTO,
    device: Device = None,
    as_json: Json = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the text.")] = False,
) -> None:
    """Stream text from a fixed file, to see that it works."""

    def stream(text: str) -> None:
        plain = "".join(char if char in "\n\t" else printable(char) for char in text)
        if not as_json and not say(plain, sys.stdout, end=""):
            sys.exit(0)

    with running(as_json=as_json, quiet=True):
        if tokenizer is None and not fixed.is_dir():
            raise UsageError("A fixed file has no tokenizer. Pass --tokenizer DIR_OR_ID.")
        from onnx_cachefix.run.text import Sampling, Tokenizer, generate_text

        words, sampling = Tokenizer(tokenizer or str(fixed)), Sampling(max_new_tokens, temperature, seed)
        ids = words.encode(prompt, chat=chat)
        result = generate_text(fixed, words, ids, sampling, cache_length, stream, provider=provider, device=device)
    say(json.dumps(result, indent=2) if as_json else "", sys.stdout)
    if result["stopped"] == "cache_full":
        say("warning: stopped because there is no room for more positions", sys.stderr)
    if not quiet and not as_json:
        if result["note"]:
            say(f"note: {printable(result['note'])}", sys.stderr)
        speed = "" if result["tokens_per_second"] is None else f", {result['tokens_per_second']:.1f} tokens/s"
        start = f"prompt of {len(result['prompt_tokens'])} in {result['prompt_seconds']:.2f} s"
        say(f"{len(result['tokens'])} tokens{speed} on {result['provider']} ({start})", sys.stderr)


def main() -> None:
    """Fixing needs no command word, so the first word decides which command parses the rest."""
    arguments = sys.argv[1:]
    word = next((each for each in arguments if each not in ("--json", "--quiet", "-q")), "")
    commands: dict[str, Callable[..., None]] = {"inspect": inspect, "verify": verify, "generate": generate}
    command = commands.get(word)
    if command is not None:
        arguments.remove(word)
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    settings = {"help_option_names": ["-h", "--help"]}
    app.command(epilog=None if command else EPILOG, context_settings=settings)(command or fix)
    app(arguments, prog_name=f"{NAME} {word}" if command else NAME)
