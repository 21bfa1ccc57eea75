"""Code that a setting names as `module:attribute`: importing it, and telling whether it has changed."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import reduce
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from cdcls.digests import digest
from cdcls.errors import InputError

REFERENCE = r"^[\w.]+:[\w.]+$"
Reference = Annotated[str, Field(pattern=REFERENCE)]
Options = dict[str, bool | int | float | str]


def use_imports(folders: Iterable[str]) -> None:
    sys.path += [folder for folder in folders if folder not in sys.path]


def import_named(reference: str, where: str, base: type | None = None) -> Any:
    """`where` is the setting that holds the reference. With `base`, it has to name a subclass of that."""
    module, _, attribute = reference.partition(":")
    try:
        found = reduce(getattr, attribute.split("."), import_module(module))
    except (Exception, SystemExit) as error:  # importing runs the user's module
        raise InputError(
            f"{where}: {reference} cannot be imported ({type(error).__name__}: {error}). "
            "Put its module beside the study file or on PYTHONPATH, or install it."
        ) from None
    if base and not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{where}: {reference} is not a subclass of cdcls.{base.__name__}. Derive it from that.")
    return found


def check_call(function: Any, where: str, /, *arguments: Any, **options: Any) -> None:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{where} are {options}, which do not fit ({error}). Give the options that it takes."
        ) from None


def code_digests(reference: str) -> dict[str, str]:
    """Module → digest, for the named module and all that it imports from beside it. Comments do not count."""
    name = reference.partition(":")[0]
    location = getattr(import_module(name), "__file__", None)
    if location is None:  # built in, or typed into a notebook
        return {}
    file = Path(location)
    root = file.parents[name.count(".") + (file.name == "__init__.py")]
    installed = root.is_relative_to(sysconfig.get_path("purelib"))  # its neighbours are other people's packages
    digests: dict[str, str] = {}
    pending = [name]
    while pending:
        module = pending.pop()
        package, stem = module.partition(".")[0], root.joinpath(*module.split("."))
        if module in digests or package == "cdcls" or (installed and package != name.partition(".")[0]):
            continue
        for path in filter(Path.is_file, [stem.with_suffix(".py"), stem / "__init__.py"]):
            try:
                tree = ast.parse(path.read_bytes(), path)
            except SyntaxError as error:
                raise InputError(f"{reference} imports a module that is not valid Python: {error}. Mend it.") from None
            digests[module] = digest(ast.unparse(tree))
            pending += _imports(tree, ".".join(path.relative_to(root).parent.parts))
    return digests


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Every name that could be an imported module's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
