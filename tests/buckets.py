"""A real S3 server on loopback. pytest loads this for every test, so that none can reach a cloud."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from cdcls import bucket


@contextmanager
def aimed_at(port):
    """Within it, every S3 client talks to this port of loopback, with made-up credentials."""
    with pytest.MonkeyPatch.context() as environment:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            environment.delenv(name)
        environment.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        environment.setenv("AWS_ACCESS_KEY_ID", "made-up-key")
        environment.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret")
        environment.setenv("AWS_EC2_METADATA_DISABLED", "true")
        bucket._bucket.cache_clear()
        yield
    bucket._bucket.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def no_cloud():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        with aimed_at(refusing.getsockname()[1]):
            yield


class Server:
    """It has the bucket `s3://lab`. The test's own view of that is through boto3."""

    def __init__(self, process):
        import boto3

        self.process = process
        self.tell("start")
        self.client = boto3.client("s3", region_name="us-east-1", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
        self.client.create_bucket(Bucket="lab")

    def tell(self, command):
        print(command, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "ok\n"

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.client.put_object(Bucket="lab", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        return f"s3://lab/{prefix}"

    def names(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="lab", Prefix=f"{prefix}/")
        keys = [each["Key"] for page in pages for each in page.get("Contents", [])]
        return {key.removeprefix(f"{prefix}/") for key in keys if not key.endswith("/")}


@contextmanager
def s3_server(*slowness):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-P", Path(__file__).with_name("s3_server.py"), *map(str, [port, *slowness])]
    with aimed_at(port), subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Server(process)


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@contextmanager
def another_machine():
    """Within it, this process has an empty cache, and has not met the bucket."""
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, CDCLS_CACHE=cache):
        bucket._bucket.cache_clear()
        yield Path(cache)
