"""The recipes that ship with the program."""

from pathlib import Path

from megatrain_cli.errors import InputError


def bundled_folder() -> Path:
    package = Path(__file__).absolute().parent.parent
    installed = package / "bundled_recipes"
    return installed if installed.is_dir() else package.parent / "recipes"


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled_folder().glob("*.yaml"))}


def find_bundled(name: str) -> Path:
    recipes = bundled_recipes()
    if name not in recipes:
        raise InputError(f"no bundled recipe is named {name}. The bundled recipes are: {', '.join(recipes)}.")
    return recipes[name]


def summary(recipe: Path) -> str:
    """The recipe's first comment line."""
    lines = recipe.read_text(encoding="utf-8").splitlines()
    return next((line.lstrip("#").strip() for line in lines if line.startswith("#")), "")
