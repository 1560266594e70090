"""A real Kubernetes API server on loopback, and the commands that talk to it."""

import os
import ssl
import subprocess
from contextlib import closing

import yaml

from exporter.demo import tree
from tests.support import needs
from tests.support.running import Process, eventually, free_port, get


class Cluster:
    """Calling it runs kubectl or helm. All that it knows is in `folder`."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, name, *arguments, stdin=None, check=True):
        environment = {**os.environ, "KUBECONFIG": str(self.folder / "kubeconfig"), "HOME": str(self.folder)}
        command = [needs.program(name), *map(str, arguments)]
        done = subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def component(self, name, *flags):
        """Starts the scheduler or the controller manager."""
        common = f"--kubeconfig={self.folder}/kubeconfig", "--leader-elect=false", "--secure-port=0"
        return Process([needs.program(name), *common, *flags], self.folder / f"{name}.log")

    def start(self, stack):
        """Starts etcd and the API server, until `stack` closes. Returns the API server's port."""
        folder, api = self.folder, free_port()
        etcd, peers = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        subprocess.run(
            [needs.program("openssl"), "genrsa", "-out", folder / "key"], check=True, capture_output=True
        )
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [
                {
                    "name": "test",
                    "cluster": {
                        "server": f"https://127.0.0.1:{api}",
                        "certificate-authority": "apiserver.crt",
                    },
                }
            ],
            "users": [{"name": "test", "user": {"token": "token"}}],
        }
        tree.write(
            folder, {"tokens": "token,test,1,system:masters", "kubeconfig": yaml.safe_dump(kubeconfig)}
        )
        etcd_flags = {
            "data-dir": folder / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": peers,
        }
        api_flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": api,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens",
            "endpoint-reconciler-type": "none",
            "kubelet-preferred-address-types": "Hostname",
            "allow-privileged": "true",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
            "service-account-issuer": "https://issuer.invalid",
            "service-account-key-file": folder / "key",
            "service-account-signing-key-file": folder / "key",
        }

        for name, flags in (("etcd", etcd_flags), ("kube-apiserver", api_flags)):
            command = [needs.program(name), *(f"--{key}={value}" for key, value in flags.items())]
            stack.enter_context(closing(Process(command, folder / f"{name}.log")))
        eventually(lambda: (folder / "apiserver.key").exists(), 90)
        trust = ssl.create_default_context(cafile=folder / "apiserver.crt")
        eventually(
            lambda: (
                get(f"https://127.0.0.1:{api}/readyz", {"Authorization": "Bearer token"}, trust)[0] == 200
            ),
            90,
        )
        return api
