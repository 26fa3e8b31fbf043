"""moto's S3 on loopback, for real boto3 in this process and in servers."""

import contextlib
import io
import tarfile

import boto3
import pytest
from moto.server import ThreadedMotoServer

from slotwise.common import s3
from tests.support.servers import free_port


class Bucket:
    name = "tenants"

    def __init__(self):
        self.client = boto3.client("s3")
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def put_folder(self, prefix, folder):
        for file in folder.iterdir():
            self.put(f"{prefix}/{file.name}", file.read_bytes())

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)


def archive(folder, inside="", extra=()):
    """Pack a folder. `extra` has more members, each a TarInfo and its bytes."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as tar:
        for member, content in extra:
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        for file in folder.iterdir():
            tar.add(file, f"{inside}{file.name}")
    return data.getvalue()


@contextlib.contextmanager
def serving_s3():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{port}")
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "testing")
        s3._client.cache_clear()
        try:
            yield Bucket()
        finally:
            s3._client.cache_clear()
            server.stop()
