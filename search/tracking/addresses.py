"""What MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI name, and whether that can work. Nothing is contacted."""

import errno
import fcntl
import os
import re
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import unquote, urlsplit

from cdcls.errors import InputError

TRACKING, REGISTRY = "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"

_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_SERVERS = {TRACKING: ("databricks",), REGISTRY: ("databricks", "databricks-uc", "uc")}
_PLUGIN_GROUPS = {TRACKING: "mlflow.tracking_store", REGISTRY: "mlflow.model_registry_store"}
_PLUGIN_PACKAGES = {"azureml": "azureml-mlflow", "arn": "sagemaker-mlflow"}
_DRIVER_PACKAGES = {"psycopg": "'psycopg[binary]'", "psycopg2": "psycopg2-binary", "MySQLdb": "mysqlclient"}
_REMEDY = "Give a server (http://HOST:5000) or a database (sqlite:////PATH/mlflow.db), or unset it."


def scheme_of(address: str) -> str:
    """The address's scheme, without a database's driver. A plain path has the scheme `file`."""
    if address in _SERVERS[REGISTRY]:
        return address
    match = re.match(r"([A-Za-z][\w.-]*)(\+\w+)?:", address)
    return match[1].lower() if match else "file"


def is_database(address: str) -> bool:
    return scheme_of(address) in _DATABASES


def sqlite_file(address: str) -> Path | None:
    """The file that an SQLite address names. Any other address has none."""
    if scheme_of(address) != "sqlite":
        return None
    return Path(unquote(address.partition(":///")[2].partition("?")[0])).absolute()


def redacted(text: object, address: str) -> str:
    """The text without the address's password."""
    shown = str(text)
    if secret := re.match(r"(?:[\w+]+://)?([^/]*?:)?(.+)@", address):
        for form in (secret[2], unquote(secret[2])):
            shown = shown.replace(form, "***")
    return shown


def address_in(variable: str) -> str | None:
    """The address in an environment variable. Raises for one that cannot work."""
    address = os.environ.get(variable) or None
    if address and (problem := _problem(address, variable)):
        raise InputError(f"{variable} is {redacted(address, address)}, {problem}")
    return address


def has_locks(folder: Path) -> bool:
    """Whether the folder's file system has the locks that SQLite takes. Some Lustre and NFS mounts do not."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            return False
    return True


def _problem(address: str, variable: str) -> str | None:
    scheme = scheme_of(address)
    if scheme in _SERVERS[variable] or scheme in entry_points(group=_PLUGIN_GROUPS[variable]).names:
        return None
    if scheme in _DATABASES:
        return _database_problem(address)
    if scheme in ("http", "https"):
        return None if _names_a_host(address) else f"whose host or port cannot be read. {_REMEDY}"
    if scheme == "file":
        if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1"):
            return None
        return f"which MLflow takes for a folder, and it no longer keeps runs in folders. {_REMEDY}"
    if scheme in _PLUGIN_PACKAGES:
        return f"which needs that service's plugin for MLflow. Run: pip install {_PLUGIN_PACKAGES[scheme]}"
    if scheme == "postgres":
        return "but MLflow knows that database as postgresql://. Start the address with that."
    return f"which is no kind of address that MLflow knows. {_REMEDY}"


def _names_a_host(address: str) -> bool:
    try:
        parts = urlsplit(address)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _database_problem(address: str) -> str | None:
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(address)
        url.get_dialect().import_dbapi()
    except (ArgumentError, ValueError):
        return "which is not a database's address. Write it as DATABASE[+DRIVER]://USER:PASSWORD@HOST:PORT/NAME."
    except ModuleNotFoundError as error:
        package = _DRIVER_PACKAGES.get(str(error.name), error.name)
        return f"but the driver for that database is not installed. Run: pip install {package}"
    if (file := sqlite_file(address)) is None:
        return None
    if url.database in (None, "", ":memory:") or file.is_dir():
        return f"which names no file. {_REMEDY}"
    folder = next(parent for parent in file.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return f"but nothing can be written in {folder}. Choose another path."
    if not has_locks(folder):
        return "on a file system without the locks that SQLite needs. Give a server, or a file on a local disk."
    return None
