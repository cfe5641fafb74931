"""`megatrain recipes`."""

from typing import Annotated

import typer


def recipes(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The recipe to print.", show_default=False)
    ] = None,
) -> None:
    """List the bundled recipes, or print one to start your own from."""
    from megatrain_cli.recipe.paths import bundled_recipes, find_bundled, summary

    if name is not None:
        typer.echo(find_bundled(name).read_bytes(), nl=False)
        return
    found = bundled_recipes()
    width = max(map(len, found), default=0)
    for title, path in found.items():
        typer.echo(f"{title:<{width}}  {summary(path)}")
