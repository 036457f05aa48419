"""deploy/kubernetes, against a real API server. There is no node, so no pod runs."""

import contextlib
import json
import secrets
import socket
import subprocess

import pytest
from containers import STAGES, TOOLS, command
from harness import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16), free_port()
    store, peer, key = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", folder / "accounts.key"
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    command("openssl", "genrsa", "-out", key, 2048)
    etcd = f"etcd --data-dir={folder}/etcd --listen-client-urls={store} --advertise-client-urls={store} "
    etcd += f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
    server = f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} --cert-dir={folder} "
    server += "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 "
    server += f"--token-auth-file={folder}/tokens --service-account-issuer=test --service-account-key-file={key} "
    server += f"--service-account-signing-key-file={key} --disable-admission-plugins=ServiceAccount"
    client = [TOOLS / "bin/kubectl", f"--server=https://127.0.0.1:{port}", f"--token={token}", "--kubeconfig=/dev/null"]
    client += [f"--certificate-authority={folder}/apiserver.crt", f"--cache-dir={folder}/cache", "--warnings-as-errors"]
    with contextlib.ExitStack() as stack:
        for name, *flags in (etcd.split(), server.split()):
            stack.callback(stack.enter_context(subprocess.Popen([TOOLS / "bin" / name, *flags])).kill)
        wait_for(lambda: not subprocess.run([*client, "get", "--raw=/readyz"], capture_output=True).returncode, 180)
        yield lambda *arguments, **options: command(*client, *arguments, **options)


def test_the_manifests_pass_the_restricted_policy_and_refer_to_each_other(kubectl):
    def every(kind):
        return {item["metadata"]["name"]: item["spec"] for item in json.loads(kubectl("get", kind, "-ojson"))["items"]}

    def selected(labels):
        return {name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()}

    # A deployment whose pods would break the policy gets a warning, which is an error here.
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    assert "restricted" in kubectl("create", "deployment", "plain", "--image=none", "--dry-run=server", fails=True)
    kubectl("apply", "--validate=strict", "--kustomize=deploy/kubernetes")

    pods, services = {name: spec["template"] for name, spec in every("deployments").items()}, every("services")
    assert set(pods) == {f"omnistage-{name}" for name in [*STAGES, "gateway"]}
    assert selected(services["omnistage"]["selector"]) == {"omnistage-gateway"}
    assert selected(services["omnistage-gateways"]["selector"]) == {"omnistage-gateway"}
    assert selected(every("networkpolicies")["omnistage-links"]["podSelector"]["matchLabels"]) == set(pods)
    scalers = every("horizontalpodautoscalers")
    for stage in STAGES:
        scaler = scalers[f"omnistage-{stage}"]
        labels = scaler["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]
        assert selected(labels) == {scaler["scaleTargetRef"]["name"]} == {f"omnistage-{stage}"}
