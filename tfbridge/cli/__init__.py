"""The `tfbridge` command. Each command imports its own work, so that `--help` needs no torch."""

import os
import re
from typing import Annotated

import typer

from tfbridge.cli import output
from tfbridge.errors import Error

app = typer.Typer(
    help="Look at, check, convert and time TFRecord, HDF5, video and image files.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Files = Annotated[list[str], typer.Argument(help="Paths, globs, directories, name@N or URLs.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


@app.command()
def inspect(
    files: Files,
    records: Annotated[int, typer.Option(min=1, help="How many records to look into.")] = 1000,
    preview: Annotated[str | None, typer.Option(help="Draw images or clips into this PNG.")] = None,
    json: Json = False,
) -> None:
    """Show what files hold, and the declaration that reads them."""
    from tfbridge.cli import inspecting

    found = inspecting.inspect(files, records)
    if preview:
        from tfbridge.cli.preview import draw

        draw(found.dataset, files, preview)
    output.report(found.summary(), json)


@app.command()
def verify(
    files: Files,
    salvage: Annotated[
        str | None, typer.Option(help="Copy intact TFRecords into this folder.")
    ] = None,
    json: Json = False,
) -> None:
    """Check every record, and list each fault."""
    from tfbridge.cli import verifying

    summary = verifying.verify(files, salvage)
    output.report(summary, json)
    if faults := len(summary["faults"]):
        raise Error(f"found {faults} fault{'s' * (faults > 1)}")


@app.command()
def index(
    files: Files,
    to: Annotated[
        str | None, typer.Option(help="Also store the counts in this .json, for index=.")
    ] = None,
    json: Json = False,
) -> None:
    """Fill the index cache now, so that training starts sooner."""
    from tfbridge.cli import indexing

    output.report(indexing.index(files, to), json)


@app.command()
def cache(
    directory: Annotated[
        str | None, typer.Argument(help="One that was given to cache(), if not the default.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete what is shown.")] = False,
    json: Json = False,
) -> None:
    """Show the indexes and the datasets that are cached, or clear them."""
    from tfbridge.cli.caches import summary

    output.report(summary(directory, clear=clear), json)


@app.command()
def convert(
    files: Files,
    to: Annotated[str, typer.Option(help="The shards to write, such as out/train@16.tfrecord.")],
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Shuffle the records.")] = False,
    seed: Annotated[int | None, typer.Option(help="Shuffle with this seed.")] = None,
    compression: Annotated[str | None, typer.Option(help="gzip or zlib.")] = None,
    key: Annotated[
        list[str] | None, typer.Option(help="An HDF5 dataset to take; repeatable.")
    ] = None,
    json: Json = False,
) -> None:
    """Write HDF5 files, image folders or TFRecords as even TFRecord shards."""
    from tfbridge.cli import converting

    output.report(
        converting.convert(files, to, (seed or 0) if shuffle else seed, compression, key), json
    )


@app.command()
def finish(
    path: Annotated[str, typer.Argument(help="Any file of the set, or name@N.")],
    discard: Annotated[bool, typer.Option("--discard", help="Drop the new files.")] = False,
    json: Json = False,
) -> None:
    """Put in place the files that a stopped or unclosed writer left."""
    from tfbridge.storage import file_set
    from tfbridge.storage.patterns import local_path, shard_names
    from tfbridge.storage.staging import stages_of

    name = local_path(path)
    count = file_set.finish(name if stages_of(name) else shard_names(name)[0], discard=discard)
    output.report({"discarded_files" if discard else "finished_files": count}, json)


@app.command()
def parity(
    files: Files,
    records: Annotated[int, typer.Option(min=1, help="How many records to compare.")] = 2000,
    json: Json = False,
) -> None:
    """Compare our reading of TFRecords with that of TensorFlow's queue runners."""
    from tfbridge.cli import measuring

    summary = measuring.parity(files, records)
    output.report(summary, json)
    if summary["problems"]:
        raise Error(f"TensorFlow reads these files differently: {summary['problems'][0]}")


@app.command()
def bench(
    files: Files,
    batch_size: Annotated[int, typer.Option(min=1)] = 64,
    seconds: Annotated[float, typer.Option(min=0.01, help="For each setting.")] = 2.0,
    json: Json = False,
) -> None:
    """Measure throughput over threads and workers, and name the setting to use."""
    from tfbridge.cli import measuring

    output.report(measuring.bench(files, batch_size, seconds), json)


def main() -> None:
    """Run a command. A failure is one line on stderr, and exit status 1."""
    for name in ("RANK", "WORLD_SIZE"):  # a command reads everything, also inside a torchrun job
        os.environ.pop(name, None)
    try:
        app()
    except (Error, OSError, ValueError, ImportError) as error:
        output.fail(re.sub(r'pass on_error="skip".*', "see `tfbridge verify --help`", str(error)))
        raise SystemExit(1) from None
