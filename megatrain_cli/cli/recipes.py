"""`megatrain recipes`."""

from typing import Annotated

import typer

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.paths import bundled_recipes


def recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The recipe to print.")] = None) -> None:
    """List the bundled recipes, or print one to start your own from."""
    found = bundled_recipes()
    if name is None:
        width = max(map(len, found), default=0)
        for title, path in found.items():
            summary = path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")  # its first line is a comment
            typer.echo(f"{title:<{width}}  {summary}")
    elif name in found:
        typer.echo(found[name].read_bytes(), nl=False)
    else:
        raise InputError(f"no bundled recipe is named {name}. The bundled recipes are: {', '.join(found)}.")
