"""Code that a setting names as `module:attribute`: importing it, and telling whether it has changed."""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import reduce
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from cdcls.errors import InputError
from cdcls.storage import digest

REFERENCE = r"^[\w.]+:[\w.]+$"
Reference = Annotated[str, Field(pattern=REFERENCE)]
Options = dict[str, bool | int | float | str]


def use_imports(folders: Iterable[str]) -> None:
    sys.path += [folder for folder in folders if folder not in sys.path]


def import_named(reference: str, where: str, base: type | None = None) -> Any:
    """Import `module:attribute`. `where` is the setting that names it. With `base`, it has to be a subclass of that."""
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
            f"{where} are {options}, which your class or function does not accept ({error}). Make them match its "
            "keyword arguments."
        ) from None


def code_digests(reference: str) -> dict[str, str]:
    """Module → digest, for the named module and all of the user's that it imports. Comments do not count."""
    name = reference.partition(":")[0]
    digests: dict[str, str] = {}
    pending = [name]
    while pending:
        module = pending.pop()
        if module in digests:
            continue
        if "." in module:
            pending.append(module.rpartition(".")[0])  # importing it runs its package too
        path = _source_file(module)
        if path is None or _is_a_library(module, path, own_package=name.partition(".")[0]):
            continue
        try:
            tree = ast.parse(path.read_bytes(), path)
        except SyntaxError as error:
            raise InputError(f"{reference} imports a module that is not valid Python: {error}. Fix it.") from None
        digests[module] = digest(ast.unparse(tree))
        pending += _imports(tree, package=module if path.name == "__init__.py" else module.rpartition(".")[0])
    return digests


def changed_modules(before: dict[str, str], after: dict[str, str]) -> set[str]:
    """The modules that differ between two results of `code_digests`."""
    return {module for module in before.keys() & after.keys() if before[module] != after[module]}


def _source_file(module: str) -> Path | None:
    """Where Python would find the module. Nothing is imported."""
    package, *inner = module.split(".")
    try:
        spec = None if package == "__main__" else find_spec(package)
    except ValueError:  # it was made in memory, as in a notebook
        return None
    if spec is None:
        return None
    candidates = [Path(spec.origin)] if spec.origin and not inner else []
    for folder in spec.submodule_search_locations or ():
        candidates += [Path(folder, *inner, "__init__.py"), Path(f"{Path(folder, *inner)}.py")]
    return next((path for path in candidates if path.suffix == ".py" and path.is_file()), None)


def _is_a_library(module: str, path: Path, own_package: str) -> bool:
    package = module.partition(".")[0]
    installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return package == "cdcls" or (package != own_package and (installed or standard))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Every name that could be an imported module's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
