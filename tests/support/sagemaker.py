"""What moto's SageMaker lacks: updates, slow states, and inference components."""

import json

import boto3
from moto.sagemaker.exceptions import ValidationError
from moto.sagemaker.models import FakeEndpoint, FakeEndpointConfig, SageMakerModelBackend
from moto.sagemaker.responses import SageMakerResponse

_SPIED = ("create_model", "create_endpoint_config", "create_endpoint", "add_tags")


def _add_components(client, patch):
    """A component is Creating or Updating when it is first described, and then settles."""

    def find(sent):
        if sent["InferenceComponentName"] not in client.components:
            raise ValidationError("Could not find inference component")
        return client.components[sent["InferenceComponentName"]]

    def create(sent):
        client.components[sent["InferenceComponentName"]] = {**sent, "states": ["Creating"]}

    def describe(sent):
        component = find(sent)
        state = component["states"].pop() if component["states"] else "InService"
        if client.component_failure and state == "InService":
            return {**component, "InferenceComponentStatus": "Failed", "FailureReason": "Broken."}
        return {**component, "InferenceComponentStatus": state}

    def delete(sent):
        name = find(sent)["InferenceComponentName"]
        bases = [
            one["Specification"].get("BaseInferenceComponentName")
            for one in client.components.values()
        ]
        if name in bases:
            raise ValidationError("It still has adapters")
        del client.components[name]

    def listing(sent):
        found = [
            one
            for one in client.components.values()
            if one["EndpointName"] == sent["EndpointNameEquals"]
        ]
        return {"InferenceComponents": found}

    patch("create_inference_component", create)
    patch("update_inference_component", lambda sent: find(sent).update(sent, states=["Updating"]))
    patch("delete_inference_component", delete)
    patch("describe_inference_component", describe, changes=False)
    patch("list_inference_components", listing, changes=False)


def stand_in(monkeypatch):
    """Return a client, inside moto. Its `calls` are those that change anything.

    An endpoint's description gains `described`. After a change, it is each of `states` in turn.
    A call whose name is in `stale` fails once, as if its config could not be seen yet.
    """
    client = boto3.client("sagemaker")
    client.calls, client.states, client.stale, client.described = [], [], [], {}
    client.components, client.component_failure = {}, False

    def patch(name, answer, changes=True):
        def method(self):
            if changes:
                client.calls.append((name, json.loads(self.body)))
            return json.dumps(answer(json.loads(self.body)) or {})

        monkeypatch.setattr(SageMakerResponse, name, method, raising=False)

    for name in _SPIED:

        def spy(self, name=name, real=getattr(SageMakerResponse, name)):  # noqa: B008
            if name in client.stale:
                client.stale.remove(name)
                raise ValidationError("Could not find endpoint configuration")
            client.calls.append((name, json.loads(self.body)))
            return real(self)

        monkeypatch.setattr(SageMakerResponse, name, spy)

    def update_endpoint(self):
        client.calls.append(("update_endpoint", sent := json.loads(self.body)))
        if not client.states:
            endpoint = self.sagemaker_backend.endpoints[sent["EndpointName"]]
            endpoint.endpoint_config_name = sent["EndpointConfigName"]
        return "{}"

    def describe_endpoint(self):
        if client.states and client.calls and client.calls[-1][0].endswith("_endpoint"):
            return json.dumps(
                {"EndpointName": "demo", "EndpointConfigName": "old", **client.states.pop(0)}
            )
        name = json.loads(self.body)["EndpointName"]
        if name not in self.sagemaker_backend.endpoints:
            raise ValidationError("Could not find endpoint")
        endpoint = self.sagemaker_backend.endpoints[name]
        about = {"EndpointName": name, "EndpointArn": endpoint.arn, "EndpointStatus": "InService"}
        return json.dumps(
            {**about, "EndpointConfigName": endpoint.endpoint_config_name, **client.described}
        )

    monkeypatch.setattr(SageMakerResponse, "update_endpoint", update_endpoint, raising=False)
    monkeypatch.setattr(SageMakerResponse, "describe_endpoint", describe_endpoint)
    # moto knows only older instance types, and no variant without a model.
    monkeypatch.setattr(FakeEndpointConfig, "validate_production_variants", lambda *_: None)
    monkeypatch.setattr(FakeEndpoint, "_process_production_variants", lambda *_: [])
    monkeypatch.setattr(SageMakerModelBackend, "validate_production_variants", lambda *_: None)
    _add_components(client, patch)
    return client
