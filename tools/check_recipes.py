"""Checks the docs' recipes for AWS: templates with cfn-lint, and Python with the SDK's own classes.

Run it in an environment that has both. Every call to AWS is validated and answered here.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import cfnlint.api
from botocore.validate import validate_parameters

DOCS = Path(__file__).resolve().parents[1] / "docs" / "reference"
CONTAINER = {
    "Image": "registry.example/vllm:0.33.0",
    "ModelDataUrl": "s3://my-bucket/model.tar.gz",
    "Environment": {"VLLM_PLUGINS": "slotwise", "PYTHONPATH": "/opt/ml/model"},
}


def recipe(page: str, language: str) -> str:
    (block,) = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return block


def run_sdk_recipe() -> dict[str, dict]:
    calls = {}

    def answer(client, operation, arguments):
        shape = client.meta.service_model.operation_model(operation).input_shape
        validate_parameters(arguments, shape)
        calls[operation] = arguments
        return (
            {**arguments, "EndpointStatus": "InService"}
            if "EndpointName" in arguments
            else arguments
        )

    os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none")
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("botocore.client.BaseClient._make_api_call", answer),
        mock.patch("socket.socket.connect", side_effect=AssertionError("it tried the network")),
    ):
        os.chdir(folder)
        Path("container.json").write_text(json.dumps(CONTAINER))
        exec(recipe("deploy.md", "python"), {})
    return calls


def main() -> None:
    for page in ("deploy.md", "monitoring.md"):
        if problems := cfnlint.api.lint(recipe(page, "yaml")):
            sys.exit(f"{page}: {problems}")
    calls = run_sdk_recipe()
    assert calls["CreateModel"]["PrimaryContainer"] == CONTAINER
    (variant,) = calls["CreateEndpointConfig"]["ProductionVariants"]
    assert variant["ModelName"] == calls["CreateModel"]["ModelName"]
    config = calls["CreateEndpointConfig"]["EndpointConfigName"]
    assert calls["CreateEndpoint"]["EndpointConfigName"] == config
    print("The recipes are sound.")


if __name__ == "__main__":
    main()
