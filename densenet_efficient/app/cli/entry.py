"""Choosing a subcommand, and turning failures into messages and exit statuses."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from PIL import Image

from ...errors import InputError, RunError, is_out_of_memory, suggest
from ..data.workers import is_worker_death
from ..text import say, warn

# Each is a module with add_arguments(parser) and run(args) -> exit status, imported lazily.
COMMANDS = {
    "train": "train a DenseNet",
    "evaluate": "score trained runs, and draw a confusion matrix or ROC curves",
    "predict": "predict labels, probabilities and heat maps for image files",
    "export": "write a trained run as ONNX or a torch.export program",
    "plan": "find the largest batch, image size and depth that fit a memory budget",
    "benchmark": "compare memory and time with other DenseNets",
    "check": "test each backend's results, memory and speed on this machine",
}

_MEMORY_ADVICE = {
    "train": "--efficient with --recompute_bottleneck needs the least memory. "
    "--accumulation_steps N runs the same batch in about 1/N of the memory, and works with "
    "--resume. A smaller --batch_size or --image_size, or --precision bfloat16, also helps",
}
_WORKER_DIED = (
    "a process that reads images was killed, most likely for lack of memory or of shared memory "
    "(Docker's --shm-size). A smaller --batch_size needs less; so does training with fewer "
    "--workers, which works with --resume"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 failed, 2 bad input, 128 + N stopped by signal N."""
    parser = argparse.ArgumentParser(prog="densenet-efficient", allow_abbrev=False)
    choices = parser.add_subparsers(dest="command", required=True)
    words = list(sys.argv[1:] if argv is None else argv)
    for name, summary in COMMANDS.items():
        own = choices.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            command = importlib.import_module(f".{name}", __package__)
            command.add_arguments(own)
    # argparse would take the -1000,400 of `--window -1000,400` for a flag.
    if "--window" in words[:-1] and not words[at := words.index("--window") + 1].startswith("--"):
        words[at - 1 : at + 1] = [f"--window={words[at]}"]
    args, unknown = parser.parse_known_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot encode
    try:
        if unknown and not unknown[0].startswith("-"):
            raise InputError(
                f"unknown argument {unknown[0]}; a flag starts with -- and takes one value. Join "
                "numbers with commas, quote a name with spaces, and keep file names together"
            )
        if unknown:
            actions = choices.choices[args.command]._actions
            flags = [action.option_strings[0] for action in actions if action.option_strings]
            word = unknown[0].partition("=")[0]
            raise InputError(f"unknown argument {word}; {suggest(word, flags)}")
        with warnings.catch_warnings():
            # The image reader has a limit of its own.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            return command.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except InputError as error:
        return _fail(str(error), 2)
    except (RunError, OSError) as error:
        return _fail(str(error), 1)
    except (RuntimeError, MemoryError) as error:
        if is_worker_death(error):
            return _fail(_WORKER_DIED, 1)
        if not is_out_of_memory(error):
            raise
        if str(error).startswith("out of memory while"):  # the message already names the cause
            return _fail(str(error), 1)
        advice = _MEMORY_ADVICE.get(args.command, "Try a smaller --batch_size")
        return _fail(f"out of memory. {advice}", 1)


def _fail(message: str, status: int) -> int:
    say(*f"error: {message}".split("\n"), file=sys.stderr)
    return status
